"""All that touches Paddle and the card: places, modes, the dispatch trace and private names."""

from op_test_base.backend.places import CPUPlace, Device, NPUPlace, cpu, current

__all__ = ["CPUPlace", "Device", "NPUPlace", "cpu", "current"]
