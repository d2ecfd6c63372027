"""Reads the hosts' traces of one cell, and says where the time went."""
