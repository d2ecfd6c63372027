"""Applying edits of synced code."""
