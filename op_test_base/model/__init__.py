"""Check a whole model on a device."""
