"""Samples and references that several test files share."""
