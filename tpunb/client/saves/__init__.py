"""Sessions that outlive their slices."""
