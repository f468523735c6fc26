"""The simulated NPU: a real Paddle plugin over host memory, in which faults can be planted."""
