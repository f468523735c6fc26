"""Kernel speed: check each call, time it, and say which kernels to tune and which got slower."""
