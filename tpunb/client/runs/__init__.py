"""The records of runs: finding them, reading their curves, and exporting them."""
