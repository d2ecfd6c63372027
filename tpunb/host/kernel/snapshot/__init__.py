"""Carrying variables over a restart."""
