"""Making the session outlive its slice: saves, loads, and when they happen."""
