"""Plant faults in the simulated NPU, and count those that the tests catch."""
