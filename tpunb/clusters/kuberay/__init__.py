"""A RayCluster on Kubernetes: reaching it, scaling its TPU groups, and making one."""
