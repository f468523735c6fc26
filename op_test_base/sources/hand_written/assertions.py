"""Notice whether a test judges results with assertions of its own: unittest's, NumPy's, or the statement."""

from __future__ import annotations

import dis
import sys
import sysconfig
from collections.abc import Callable
from functools import cache
from types import CodeType, FrameType
from typing import Any

_NOT_JUDGING = ("assert_close", "assertRaises", "assertRaisesRegex")  # the first counts for itself
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<")


class AssertionWatch:
    """Until the first assertion, or `stop`, it is told of every Python call."""

    def __init__(self, on_assertion: Callable[[], None]) -> None:
        self._on_assertion = on_assertion
        if sys.getprofile() is None:
            sys.setprofile(self._notice)
        else:  # a profiler has the hook, and the test gets the benefit of the doubt
            on_assertion()

    def stop(self) -> None:
        if sys.getprofile() == self._notice:
            sys.setprofile(None)

    def _notice(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and asserts(frame.f_code):
            self.stop()
            self._on_assertion()


@cache
def asserts(code: CodeType) -> bool:
    is_library = code.co_filename.startswith(_LIBRARIES)
    if is_library and "/paddle/" in code.co_filename:
        return False
    if code.co_name.startswith("assert"):
        return code.co_name not in _NOT_JUDGING
    if "/op_test_base/" in code.co_filename or (is_library and "/npu_tests/" not in code.co_filename):
        return False
    # pytest rewrites the statement as a `raise`.
    return bool({"AssertionError", "fail"}.intersection(code.co_names)) or any(
        "ASSERTION_ERROR" in step.opname or step.argrepr == "AssertionError"
        for step in dis.get_instructions(code)
    )
