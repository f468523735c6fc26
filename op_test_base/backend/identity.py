"""Say exactly what is being tested: the plugin's libraries, its driver, Paddle and its flags."""

from __future__ import annotations

import os
import platform

import numpy as np

from op_test_base.backend import internals, variables
from op_test_base.backend.places import Device, plugins
from op_test_base.formats import device_file, files
from op_test_base.formats.header import Environment

import paddle


def describe(device: Device) -> Environment:
    driver, runtime = (0, 0) if device.is_cpu else internals.native.plugin_versions(device.place)
    named = (*device_file.current().variables, *["NPU_SIM_*"] * (device.name == "sim"))
    # The simulator derives the first three, and the others only name files.
    unsaid = [f"NPU_SIM_{name}" for name in ("SELECTION", "PLANTED", "DROPPED", "CACHE", "TRACE", "LOCKS")]
    return Environment(
        device=device.name,
        device_type=device.device_type,
        cards=list(device.cards),
        notice=device.notice,
        paddle=paddle.__version__,
        paddle_commit=paddle.version.commit,
        missing_internals=internals.names.missing(),
        plugins=plugins(),
        plugin_root=os.environ.get("CUSTOM_DEVICE_ROOT", ""),
        plugin_libraries={path.name: files.sha256(path) for path in device.libraries},
        driver_version=str(driver or ""),
        runtime_version=str(runtime or ""),
        flags={
            name: value
            for name, value in variables.recorded(device.device_type, named).items()
            if name not in unsaid
        },
        python=platform.python_version(),
        numpy=np.__version__,
        host=platform.node(),
        platform=platform.platform(),
        kernels={name: sorted(dtypes) for name, dtypes in sorted(device.kernels.items())},
        kernels_from_paddle={name: sorted(each) for name, each in sorted(device.kernels_from_paddle.items())},
        custom_operators=device.custom_operators(),
    )
