"""Comparing the hosts' ledgers, and stopping them at one step."""
