"""The chips' history, and what stands out in it."""
