"""Seeing launches, and stopping between steps."""
