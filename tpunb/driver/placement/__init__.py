"""Choosing and holding slices, and placing an actor on each host. Only this needs Ray."""
