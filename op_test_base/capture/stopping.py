"""End a script before its time, whichever thread asks for that, and whatever the script catches."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

from op_test_base.capture.position import model_file

_WAKE = signal.SIGURG  # ignored by default, so a late one is harmless


class StopModel(BaseException):
    """The model has run as far as it should."""

    def __init__(self, stopper: Stopper) -> None:
        self._stopper = stopper

    def __del__(self) -> None:
        # A bare `except` has swallowed it.
        self._stopper.insist(sys._getframe().f_back)


class Stopper:
    def __init__(self) -> None:
        self.has_stopped = self.has_ended = self._is_running = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the script, in the main thread. It takes the StopModel."""
        tracer, handler = sys.gettrace(), signal.signal(_WAKE, self._woken)
        self._is_running = True
        try:
            yield
        except StopModel:
            self._is_running = False
        finally:
            self._is_running, self.has_ended = False, True
            signal.signal(_WAKE, handler)
            sys.settrace(tracer)

    def stop(self) -> NoReturn:
        is_first, self.has_stopped = not self.has_stopped, True
        if is_first and self._is_running and not in_main_thread():  # that may be waiting for this one
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)
        raise StopModel(self)

    def insist(self, frame: FrameType | None) -> None:
        """Raise again at the next line of the model's own code."""
        if self._is_running and in_main_thread():
            while frame:
                if model_file(frame.f_code.co_filename):
                    frame.f_trace = self._at_line
                frame = frame.f_back
            sys.settrace(lambda *_: None)

    def _at_line(self, _: FrameType, event: str, __: Any) -> Any:
        return self.stop() if event == "line" and self._is_running else None

    def _woken(self, *_: object) -> None:
        if self.has_stopped and self._is_running:
            self.stop()


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
