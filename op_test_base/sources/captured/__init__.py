"""Turn the calls of a capture into Calls."""
