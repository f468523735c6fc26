"""Watch a running model, and record its calls."""
