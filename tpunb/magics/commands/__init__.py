"""Each magic parses its line and calls the client."""
