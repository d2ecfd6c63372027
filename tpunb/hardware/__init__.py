"""Chips, topologies and which chip sits on which host. Pure: no I/O."""
