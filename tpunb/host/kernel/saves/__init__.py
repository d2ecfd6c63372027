"""Saving the variables to a store, and loading them on any slice."""
