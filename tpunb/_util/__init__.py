"""Small helpers that know nothing of slices."""
