"""The simulator's settings, checked before Paddle starts so that a mistake gets a clear message."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from op_test_base.core.errors import SetupError
from op_test_base.sim import faults

KERNELS = "NPU_SIM_KERNELS"
WITHOUT = "NPU_SIM_WITHOUT"
PROFILE = "NPU_SIM_PROFILE"
FAULT = "NPU_SIM_FAULT"
NOISE = "NPU_SIM_NOISE"
CARDS = "NPU_SIM_CARDS"
TRACE = "NPU_SIM_TRACE"
ASYNC = "NPU_SIM_ASYNC"
MIN_CHUNK = "NPU_SIM_MIN_CHUNK"
PADDING = "NPU_SIM_PADDING"
AS_STRIDED = "NPU_SIM_AS_STRIDED"
DRIVER_VERSION = "NPU_SIM_DRIVER_VERSION"
RUNTIME_VERSION = "NPU_SIM_RUNTIME_VERSION"
COPIES = "NPU_SIM_COPIES"
LOCKS = "NPU_SIM_LOCKS"
RELEASE = "NPU_SIM_RELEASE_MS"
# KERNELS, WITHOUT and FAULT, with the profile's share, spelled out for the plugin.
SELECTION = "NPU_SIM_SELECTION"
DROPPED = "NPU_SIM_DROPPED"
PLANTED = "NPU_SIM_PLANTED"

_LONGEST_LIST = 1 << 20  # bytes
_LONGEST_VARIABLE = 120_000  # Linux starts no process with one of 128 KiB


@dataclass(frozen=True)
class Profile:
    """Settings that together imitate one kind of plugin. The user's own settings are added to them."""

    kernel_list: Path | None = None
    without: str = ""
    faults: str = ""


PROFILES = {
    "young": Profile(
        Path(__file__).with_name("young.tsv"),
        without="xccl_*",
        faults="add:crash:empty,multiply:crash:empty,maximum:crash:empty,"
        "transpose:explained_error:high_rank,argsort:thread_crash:zero_rank",
    )
}


def export() -> None:
    """Check every setting, and leave in the environment what the plugin will read."""
    _check_number(CARDS, 1, 64)
    _check_number(NOISE, 0, 2**32 - 1)
    _check_number(ASYNC, 0, 1)
    _check_number(PADDING, 0, 2**20)
    _check_number(DRIVER_VERSION, 0, 2**31 - 1)
    _check_number(RUNTIME_VERSION, 0, 2**31 - 1)
    _check_choice(MIN_CHUNK, [str(2**power) for power in range(6, 17)])
    _check_choice(AS_STRIDED, ["STRIDED", "ALL_LAYOUT"])
    _check_number(RELEASE, 0, 600_000)
    _check_choice(COPIES, ["queued", "draining"])
    if (locks := os.environ.get(LOCKS)) and not (os.path.isdir(locks) and os.access(locks, os.W_OK)):
        raise SetupError(f"{LOCKS} is {locks!r}, which is no folder that can be written")
    if locks:
        os.environ[LOCKS] = os.path.abspath(locks)
    _check_choice(PROFILE, list(PROFILES))
    try:
        os.environ[PLANTED] = with_profile_faults(os.environ.get(FAULT, ""))
    except SetupError as error:
        raise SetupError(f"{FAULT}: {error}") from None
    if (trace := os.environ.get(TRACE)) and not os.access(Path(trace).parent, os.W_OK):
        raise SetupError(f"{TRACE} is {trace!r}, but its folder is missing or cannot be written")
    os.environ[DROPPED] = f"{_profile().without},{os.environ.get(WITHOUT, '')}"
    selection = ",".join(_selection(os.environ.get(KERNELS, "").strip()))
    if len(selection) > _LONGEST_VARIABLE:
        raise SetupError(f"{KERNELS} lists far more kernels than Paddle has")
    os.environ[SELECTION] = selection


def with_profile_faults(text: str) -> str:
    """Faults spelled out for the plugin, where a kernel's later fault replaces its earlier one."""
    standing = [f"?{item}" for item in faults.spell_out(_profile().faults).split(",") if item]
    return ",".join([*standing, faults.spell_out(text)])


def _profile() -> Profile:
    return PROFILES.get(os.environ.get(PROFILE, ""), Profile())


def _check_choice(name: str, choices: list[str]) -> None:
    if (text := os.environ.get(name)) and text not in choices:
        raise SetupError(f"{name} is {text!r}; it must be one of: {', '.join(choices)}")


def _check_number(name: str, least: int, most: int) -> None:
    text = os.environ.get(name, "").strip()
    if text and not (text.isascii() and text.isdecimal() and least <= int(text) <= most):
        raise SetupError(f"{name} is {text!r}; it must be a whole number from {least} to {most}")


def _selection(text: str) -> list[str]:
    if not text:
        path = _profile().kernel_list
        return _selection_in(path) if path else ["*"]
    if text == "none":
        return []
    if re.fullmatch(r"[\w\s,]+", text) and not os.path.isfile(text):
        return text.replace(",", " ").split()
    # Child processes may start in another folder.
    os.environ[KERNELS] = str(Path(text).absolute())
    return _selection_in(Path(text))


def _selection_in(path: Path) -> list[str]:
    return [":".join([f"?{name}", *dict.fromkeys(dtypes)]) for name, dtypes in read_kernel_list(path).items()]


def _read_text(path: Path) -> str:
    wanted = f"{KERNELS} must be none, kernel names or a UTF-8 list of kernels"
    try:
        with path.open("rb") as file:
            content = file.read(_LONGEST_LIST + 1)
        if len(content) > _LONGEST_LIST:
            raise SetupError(f"{wanted}: {path} is larger than 1 MiB")
        if b"\0" in content:
            raise SetupError(f"{wanted}: {path} is not text")
        return content.decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{wanted}: {error}") from None


def read_kernel_list(path: Path) -> dict[str, list[str]]:
    """Kernels and their dtypes (none for all) from lines of `name [yes|no] [dtype...]`."""
    listed: dict[str, list[str]] = {}
    for number, line in enumerate(_read_text(path).splitlines(), 1):
        name, *words = line.partition("#")[0].split() or [""]
        if name.lower() in ("", "kernel"):
            continue
        dtypes = [word for word in words if word not in ("yes", "no")]
        if not name.isidentifier() or set(dtypes) - set(faults.DTYPES):
            raise SetupError(
                f"{path}, line {number}: expected a kernel's name and then dtypes, not {line[:80]!r}"
            )
        listed.setdefault(name, []).extend(dtypes)
    return listed
