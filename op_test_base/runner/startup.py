"""What has to happen before Paddle starts: it loads its plugins on import."""

from __future__ import annotations

import os

from op_test_base import settings


def prepare() -> None:
    """If the device is `sim`, build the simulated NPU and point Paddle at it. Safe to call again."""
    device = settings.device()
    if device is None or device.name != "sim":
        return
    from op_test_base.sim import build
    from op_test_base.sim import settings as sim_settings

    sim_settings.export()
    os.environ["CUSTOM_DEVICE_ROOT"] = str(build.library().parent)
