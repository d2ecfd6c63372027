"""Runs on each TPU host: a Ray actor, and the kernel that it supervises."""
