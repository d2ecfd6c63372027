"""The records that cells leave, with their curves."""
