"""Shows what comes from the slice in the notebook."""
