"""Reaching Kubernetes, and through it the head."""
