"""Starting JAX, or Ray, in a new kernel."""
