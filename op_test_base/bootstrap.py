"""What has to happen before Paddle starts: it loads its plugins on import."""

from __future__ import annotations

import os
import sys

from op_test_base.records import settings
from op_test_base.records.errors import SetupError

_PLUGIN_FOLDER = "CUSTOM_DEVICE_ROOT"


def prepare() -> None:
    """If the device is `sim`, build the simulated NPU and point Paddle at it. Safe to call again."""
    device = settings.device()
    if device is None or device.name != "sim":
        return
    from op_test_base.sim import build, control
    from op_test_base.sim import settings as sim_settings

    if control.is_loaded():
        return
    sim_settings.export()
    before, folder = os.environ.get(_PLUGIN_FOLDER), str(build.library().parent)
    os.environ[_PLUGIN_FOLDER] = folder
    if "paddle" not in sys.modules:
        return
    if before == folder or not _can_start_again():
        raise SetupError(
            "Paddle was imported before the simulated NPU was set up, and it loads plugins only then. "
            "Use npu-qualify run, or put `from op_test_base import OpTest` before `import paddle`."
        )
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def pytest_load_initial_conftests() -> None:
    """This module is also a pytest plugin, which runs before any conftest or test file can import Paddle."""
    import pytest

    try:
        prepare()
    except SetupError as error:
        raise pytest.UsageError(str(error)) from None


def _can_start_again() -> bool:
    """Only while unittest or a script is still importing: nothing else has happened yet that would repeat."""
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    if spec:
        return spec.name == "unittest.__main__" and _called_only_by("importlib", "unittest", "runpy")
    return os.path.isfile(getattr(main, "__file__", "")) and _called_only_by("importlib")


def _called_only_by(*packages: str) -> bool:
    """Whether every function on the stack, as opposed to a module's top level, is theirs or ours."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name != "<module>" and package not in (*packages, "op_test_base"):
            return False
    return True
