"""Choose the place, list a plugin's kernels, and trace where a kernel ran."""

from op_test_base.device.places import CPUPlace, Device, NPUPlace, cpu, current

__all__ = ["CPUPlace", "Device", "NPUPlace", "cpu", "current"]
