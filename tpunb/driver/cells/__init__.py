"""Running one cell."""
