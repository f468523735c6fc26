"""Judge arrays: outputs, gradients and distributions."""
