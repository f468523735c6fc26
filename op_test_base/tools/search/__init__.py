"""`search`: random calls from the argument spaces, for a given time."""
