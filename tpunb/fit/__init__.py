"""Finds the smallest slice that a step fits on, with no TPU."""
