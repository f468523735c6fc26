"""Tests whose own code makes the calls, and says what is right."""
