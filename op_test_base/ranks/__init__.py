"""Run a test's body in one process for each card."""
