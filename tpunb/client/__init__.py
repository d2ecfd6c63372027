"""Cluster and Slice: the Python API."""
