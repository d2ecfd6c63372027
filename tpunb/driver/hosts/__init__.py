"""Talking to the hosts, and their kernels' lives."""
