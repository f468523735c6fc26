"""Draw the arguments of calls."""
