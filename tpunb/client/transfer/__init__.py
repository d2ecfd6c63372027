"""Push, pull, sync, fetch and packages, at the notebook's end."""
