"""Stands in for what GKE runs: the KubeRay operator, its TPU webhook and the kubelet."""
