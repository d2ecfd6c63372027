"""Adding and removing a RayCluster's slices."""
