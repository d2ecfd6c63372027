"""Merging the hosts' output, within limits."""
