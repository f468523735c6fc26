"""The expected result and the allowed error, as pure functions over arrays."""
