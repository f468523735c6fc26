"""Under plain pytest, say which device was tested: pytest hides what the tests print."""

from typing import Any

from op_test_base import current_device


def pytest_terminal_summary(terminalreporter: Any) -> None:
    device = current_device()
    terminalreporter.write_line(device.notice or f"Tested on the device {device.name}.")
