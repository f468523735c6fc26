"""Capture the operator calls of a model, turn them into Calls, and check the model as it runs."""
