"""From a Call to its Outcome: variants, the true gradient, probes and blame."""
