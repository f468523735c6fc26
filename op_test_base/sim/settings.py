"""The simulator's settings, checked before Paddle starts so that a mistake gets a clear message."""

from __future__ import annotations

import os
import re
from pathlib import Path

from op_test_base.records.errors import SetupError
from op_test_base.sim import faults

KERNELS = "NPU_SIM_KERNELS"
FAULT = "NPU_SIM_FAULT"
NOISE = "NPU_SIM_NOISE"
CARDS = "NPU_SIM_CARDS"
TRACE = "NPU_SIM_TRACE"
# KERNELS and FAULT, spelled out for the plugin.
SELECTION = "NPU_SIM_SELECTION"
PLANTED = "NPU_SIM_PLANTED"


def export() -> None:
    """Check every setting, and leave in the environment what the plugin will read."""
    _check_number(CARDS, 1, 64)
    _check_number(NOISE, 0, 2**32 - 1)
    try:
        os.environ[PLANTED] = faults.spell_out(os.environ.get(FAULT, ""))
    except SetupError as error:
        raise SetupError(f"{FAULT}: {error}") from None
    if (trace := os.environ.get(TRACE)) and not os.access(Path(trace).parent, os.W_OK):
        raise SetupError(f"{TRACE} is {trace!r}, but its folder is missing or cannot be written")
    os.environ[SELECTION] = ",".join(_selection(os.environ.get(KERNELS, "").strip()))


def _check_number(name: str, least: int, most: int) -> None:
    text = os.environ.get(name, "").strip()
    if text and not (text.isascii() and text.isdecimal() and least <= int(text) <= most):
        raise SetupError(f"{name} is {text!r}; it must be a whole number from {least} to {most}")


def _selection(text: str) -> list[str]:
    if text in ("", "none"):
        return [] if text else ["*"]
    if re.fullmatch(r"[\w\s,]+", text) and not os.path.isfile(text):
        return text.replace(",", " ").split()
    listed = read_kernel_list(Path(text))
    # Child processes may start in another folder.
    os.environ[KERNELS] = str(Path(text).absolute())
    return [
        f"?{name}:{dtype}" if dtype else f"?{name}"
        for name, dtypes in listed.items()
        for dtype in dtypes or [""]
    ]


def read_kernel_list(path: Path) -> dict[str, list[str]]:
    """Kernels and their dtypes (none for all) from lines of `name [yes|no] [dtype...]`."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise SetupError(
            f"{KERNELS} must be none, kernel names or a UTF-8 list of kernels: {error}"
        ) from None
    listed: dict[str, list[str]] = {}
    for number, line in enumerate(lines, 1):
        name, *words = line.partition("#")[0].split() or [""]
        if name.lower() in ("", "kernel"):
            continue
        dtypes = [word for word in words if word not in ("yes", "no")]
        if not name.isidentifier() or set(dtypes) - set(faults.DTYPES):
            raise SetupError(f"{path}, line {number}: expected a kernel's name and then dtypes, not {line!r}")
        listed.setdefault(name, []).extend(dtypes)
    return listed
