"""What a cell shows, on its way to the actor."""
