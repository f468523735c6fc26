"""Times, sizes and rates as they are shown."""

from __future__ import annotations

from op_test_base.core.vocabulary import Status
from op_test_base.formats.timings import Timing

_PREFIXES = {1e15: "P", 1e12: "T", 1e9: "G", 1e6: "M", 1e3: "k", 1.0: "", 1e-3: "m", 1e-6: "µ", 1e-9: "n"}
_UNTIMED = {
    Status.FAIL: "wrong",
    Status.CRASH: "crashes",
    Status.TIMEOUT: "hangs",
    Status.UNSUPPORTED: "falls back to the CPU",
    Status.LIMITED: "outside a limit",
}


def amount(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    value = float(f"{value:.3g}")
    scale = next((each for each in _PREFIXES if value >= each), 1.0)
    return f"{value / scale:.3g} {_PREFIXES[scale]}{unit}"


def duration(seconds: float | None) -> str:
    return f"{seconds:.0f} s" if seconds and seconds >= 100 else amount(seconds, "s")


def percentage(share: float | None) -> str:
    return "" if share is None else f"{share * 100:.{1 if share < 0.1 else 0}f} %"


def why_untimed(timing: Timing) -> str:
    return _UNTIMED.get(timing.status, "not checked")
