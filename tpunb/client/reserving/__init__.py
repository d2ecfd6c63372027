"""Getting and keeping a slice: its Ray job, its name and its record."""
