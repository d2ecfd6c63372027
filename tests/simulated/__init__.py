"""Hosts and time that are simulated, behind the driver's real logic."""
