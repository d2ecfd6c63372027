"""A real local Ray cluster whose CPU nodes are labelled as TPU hosts are on GKE."""
