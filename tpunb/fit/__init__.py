"""Finds the smallest slice that a step fits on, by compiling it with no TPU."""
