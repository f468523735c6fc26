"""Under plain pytest, say which device was tested: pytest hides what the tests print."""

from typing import Any

from op_test_base import OpTest  # noqa: F401  (points Paddle at the simulated NPU, if that is asked for)
from op_test_base.device import current


def pytest_terminal_summary(terminalreporter: Any) -> None:
    device = current()
    terminalreporter.write_line(device.notice or f"Tested on the device {device.name}.")
