"""Judging the hosts' waits and ledgers, and stopping them at one step."""
