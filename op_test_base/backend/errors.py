"""What an error from Paddle says about its cause."""

from __future__ import annotations

import re
import traceback
from types import TracebackType

_MISSING_KERNEL = re.compile(
    r"kernel `(\w+)` is not registered|not found kernel for \[(\w+)\]|\((\w+)\) does not have kernel for"
    r"|no kernels which are registered in the (\w+) operator"
    # Registered for the CPU, but only to refuse.
    r"|Do not support (\w+) for cpu kernel|float16 can only be used on [\s\S]*\[operator < (\w+)"
    r"|(?:op for cpu kernel now|is not supported on CPU|only supports GPU now)[\s\S]*?/cpu/(\w+)_kernel\.cc"
    r"|CPU kernel of (\w+) needs AVX-512"
    # As a program is built or lowered.
    r"|Check data type error for op: (\w+)|op \[pd_op\.(\w+?)_?\] kernel output args \(0\) defs"
)
_MISSING_DTYPE = re.compile(
    r"kernel with key \(.*, (\w+)\) of kernel"
    r"|data_type\[(?:::phi::dtype::)?(\w+?)(?:_t)?\]|(float16) can only"
)
_MISSING_CALLBACK = re.compile(
    r"\((?:Unimplemented|Unavailable)\).*?(\w+) is not (?:implemented|supported) on"
)
_NO_GRADIENT = re.compile(r"The Op (\w+) doesn't have any grad op")
_MISREGISTERED = re.compile(r"op \[pd_op\.(\w+?)_?\] kernel (?:in|out)put args")
NO_VIEW_WITH_GAPS = "Paddle allows no view with gaps while it runs the plugin's own kernel"
# Native code has no frame, so its errors seem to come from its caller. It raises none of these.
_NEVER_NATIVE = (NameError, AttributeError, KeyError, ImportError, AssertionError, ZeroDivisionError)
_OF_PYTHON = (NameError, TypeError, AttributeError, KeyError, ImportError, SyntaxError)


class Caught:
    """Around code of Paddle's, a plugin's or the user's that may raise: keeps its error, and goes on.

    A slip in our own code is not caught, lest it pass for a call that Paddle refuses.
    """

    error: Exception | None = None

    def __enter__(self) -> Caught:
        return self

    def __exit__(self, _: object, error: BaseException | None, frames: TracebackType | None) -> bool:
        if isinstance(error, Exception) and not _is_ours(error, frames):
            self.error = error
        return self.error is not None


def _is_ours(error: Exception, frames: TracebackType | None) -> bool:
    innermost, _ = list(traceback.walk_tb(frames))[-1]
    is_in_our_code = innermost.f_globals.get("__name__", "").startswith("op_test_base.")
    return is_in_our_code and isinstance(error, _NEVER_NATIVE)


def is_native(message: str) -> bool:
    """Whether the text of an error names a place in C++ code."""
    return ".cc:" in message or ".h:" in message


def missing_kernel(error: BaseException) -> str | None:
    """The kernel that neither the device nor the CPU has."""
    match = _MISSING_KERNEL.search(str(error))
    return match[match.lastindex or 0] if match else None


def missing_dtype(error: BaseException) -> str | None:
    """That of the missing kernel, where the error says it."""
    match = _MISSING_DTYPE.search(str(error))
    return match[match.lastindex or 0] if match else None


def misregistered(error: BaseException) -> list[str]:
    """The kernel whose registered arguments do not fit its operator, so that no program can be lowered."""
    return _MISREGISTERED.findall(str(error))[:1]


def missing_callback(error: BaseException) -> str | None:
    match = _MISSING_CALLBACK.search(str(error))
    return match[1] if match else None


def undifferentiable(error: BaseException) -> str | None:
    match = _NO_GRADIENT.search(str(error))
    return match[1] if match else None


def needs_stride_kernels(error: BaseException) -> bool:
    """Paddle runs a plugin's own `as_strided` only while they are off, and then refuses views with gaps."""
    return "FLAGS_use_stride_kernel is closed" in str(error)


def is_unimplemented(error: BaseException) -> bool:
    return isinstance(error, NotImplementedError) or "(Unimplemented)" in str(error)


def may_be_a_kernels(error: BaseException) -> bool:
    """No kernel raises the errors that Python has for a slip in the test's own code."""
    return not isinstance(error, _OF_PYTHON)
