"""From a Call to its Outcome. It knows no kernel by name."""
