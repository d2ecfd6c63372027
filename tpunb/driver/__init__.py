"""Runs on the Ray head as one job per slice: reserve, fan out, merge output, keep the lease."""
