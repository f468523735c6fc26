"""The closed sets of words that results and device files use."""

from __future__ import annotations

from enum import Enum

DTYPES = (
    *("bool", "int8", "uint8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)


class Word(str, Enum):
    """A member is its own text, in a file and in a message."""

    __str__ = str.__str__
    __format__ = str.__format__  # type: ignore[assignment]


class Status(Word):
    """How a call or a test ended."""

    PASS = "pass"
    FAIL = "fail"
    CRASH = "crash"
    TIMEOUT = "timeout"
    UNSUPPORTED = "unsupported"
    LIMITED = "limited"
    EXCUSED = "excused"  # an expected failure: just as on Paddle's CPU, where that is a listed defect
    TOO_LOOSE = "too_loose"  # it passed, and so would a grossly wrong result
    REFUSED = "refused"  # it was drawn from a space, and the reference could not judge it
    SKIPPED = "skipped"  # meant to be judged, and was not
    KNOWN = "known"  # of a test: it went wrong as the known-failures file says


class Trait(Word):
    """The narrowest first: that is the order in which they are tried as an explanation of failures."""

    EMPTY = "empty"
    VIEW = "view"
    NONFINITE = "nonfinite"
    ZERO_RANK = "zero_rank"
    HIGH_RANK = "high_rank"
    LARGE = "large"
    BROADCAST = "broadcast"


class Kind(Word):
    """The way in which a call went wrong. It is part of the fingerprint, so no member may be renamed."""

    INEXACT = "inexact"  # outside the tolerance, but near
    ONE_ELEMENT = "one_element"
    VALUES = "values"
    SHAPE = "shape"
    DTYPE = "dtype"
    MISSING = "missing"  # a result, or a kernel that the device file promises
    OVERWROTE = "overwrote"
    ALIASED = "aliased"
    INVALID = "invalid"  # the test's own assertion failed
    ACCEPTED = "accepted"  # invalid arguments gave no error, or the wrong one
    BAD_INDEX = "bad_index"  # an index out of range was followed outside its tensor
    RAISED = "raised"
    CRASH = "crash"
    TIMEOUT = "timeout"
    ERROR = "error"  # the test is at fault, not a kernel

    @property
    def status(self) -> Status:
        return {Kind.CRASH: Status.CRASH, Kind.TIMEOUT: Status.TIMEOUT}.get(self, Status.FAIL)

    @property
    def is_of_values(self) -> bool:
        return self in (Kind.INEXACT, Kind.ONE_ELEMENT, Kind.VALUES)


class Mode(Word):
    DYGRAPH = "dygraph"
    STATIC = "static"
    LEGACY = "legacy"


class Layout(Word):
    """How the inputs lie in the device's memory."""

    DENSE = "dense"
    OFFSET = "offset"
    STRIDED = "strided"


class ReferenceKind(Word):
    """Where the expected results came from."""

    INDEPENDENT = "independent"
    PADDLE_CPU = "paddle_cpu"
    STATED = "stated"  # written out in a classic test
