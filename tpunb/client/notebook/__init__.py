"""What one notebook is using, and how its magics' lines are read."""
