"""The RayClusters and RayJobs that tpunb writes."""
