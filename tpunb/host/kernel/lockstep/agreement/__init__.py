"""Hosts agree on each program that communicates, before any of them launches it."""
