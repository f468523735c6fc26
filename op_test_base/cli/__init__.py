"""A module for each command of `npu-qualify`."""
