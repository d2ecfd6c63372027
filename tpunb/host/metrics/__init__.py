"""Reads a host's chips from several sources. None of them can delay another, or the actor."""
