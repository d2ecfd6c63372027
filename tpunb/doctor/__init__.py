"""Checks a set-up from end to end, and says how to mend each fault."""
