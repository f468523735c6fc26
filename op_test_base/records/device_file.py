"""The device file: what a vendor promises, and where its hardware is allowed to be less accurate."""

from __future__ import annotations

import difflib
import functools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NoReturn

import tomli

from op_test_base.records import settings
from op_test_base.records.errors import SetupError

FORMAT = 1
DTYPES = (
    *("bool", "int8", "uint8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)


@dataclass(frozen=True)
class Relaxation:
    """A stated way in which some kernels are less accurate. Kernels are globs; no dtypes means all."""

    kernels: tuple[str, ...]
    dtypes: tuple[str, ...]
    reason: str
    mantissa_bits: int | None = None  # operands are rounded to this many bits: 10 is TF32
    units: float | None = None  # the error allowed, in tolerance units
    flush_denormals: bool = False

    def covers(self, kernels: Iterable[str], dtype: str | None) -> bool:
        named = any(fnmatchcase(kernel, glob) for kernel in kernels for glob in self.kernels)
        return named and (not self.dtypes or dtype in self.dtypes)

    def __str__(self) -> str:
        effects = [
            f"{self.mantissa_bits} mantissa bits" if self.mantissa_bits is not None else "",
            f"{self.units:g} tolerance units" if self.units is not None else "",
            "denormals flushed to zero" if self.flush_denormals else "",
        ]
        kernels = "every kernel" if "*" in self.kernels else ", ".join(self.kernels)
        dtypes = f" in {', '.join(self.dtypes)}" if self.dtypes else ""
        return f"{kernels}{dtypes}: {', '.join(filter(None, effects))} ({self.reason})"


@dataclass(frozen=True)
class DeviceFile:
    promised: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # glob: dtypes, none for all
    relax: tuple[Relaxation, ...] = ()

    def relaxations(self, kernels: Iterable[str], dtype: str | None) -> list[Relaxation]:
        """The entries that apply to a check of any of `kernels` in `dtype`."""
        kernels = tuple(kernels)
        return [entry for entry in self.relax if entry.covers(kernels, dtype)]

    def promises(self, kernel: str, dtype: str | None) -> bool:
        return any(
            fnmatchcase(kernel, glob) and (not dtypes or dtype in dtypes)
            for glob, dtypes in self.promised.items()
        )


def read_text(path: str | Path) -> str:
    """A hand-edited file in any Unicode encoding, with plain line ends and plain spaces."""
    try:
        data = Path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    return re.sub("[\u00a0\u3000]", " ", re.sub("\r+\n?", "\n", text))


def load(path: str | Path) -> DeviceFile:
    text = read_text(path)
    try:
        document = tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise SetupError(f"{path}: not valid TOML: {error}") from None
    return _Reader(str(path), text.split("\n")).device_file(document)


def current() -> DeviceFile:
    """The file that NPU_TEST_DEVICE_FILE names, or an empty one."""
    return _load_once(os.environ.get(settings.DEVICE_FILE, ""))


@functools.cache
def _load_once(path: str) -> DeviceFile:
    return load(path) if path else DeviceFile()


@dataclass
class _Reader:
    """Checks a parsed file. TOML parsers keep no positions, so a fault's line is found in the text."""

    path: str
    lines: list[str]
    start: int = 0  # the line on which the table being read begins

    def find(self, word: str) -> list[int]:
        pattern = re.compile(rf"[^#]*(?<!\w){re.escape(word)}(?!\w)")
        return [n for n, line in enumerate(self.lines) if n >= self.start and pattern.match(line)]

    def refuse(self, word: object, problem: str) -> NoReturn:
        line = (self.find(str(word)) or [self.start])[0] + 1
        raise SetupError(f"{self.path}, line {line}: {problem}")

    def among(self, words: Iterable[str], choices: tuple[str, ...], what: str) -> None:
        for word in words:
            if word not in choices:
                close = difflib.get_close_matches(word.lower(), choices, n=1)
                hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices)}"
                self.refuse(word, f"{word!r} is not {what}; {hint}")

    def names(self, key: str, value: object) -> tuple[str, ...]:
        names = [value] if isinstance(value, str) else value
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            self.refuse(key, f"{key} must be a list of names in quotes")
        return tuple(name.strip() for name in names)

    def kernels(self, key: str, value: object) -> tuple[str, ...]:
        kernels = self.names(key, value)
        for kernel in kernels:
            if not re.fullmatch(r"[a-zA-Z0-9_*?]+", kernel):
                self.refuse(kernel or key, f"{kernel!r} is not a kernel name or glob")
        return kernels

    def dtypes(self, key: str, value: object) -> tuple[str, ...]:
        dtypes = self.names(key, value)
        if not dtypes:
            self.refuse(key, f"{key} is an empty list; name at least one dtype")
        self.among(dtypes, (*DTYPES, "*"), "a dtype")
        return () if "*" in dtypes else dtypes

    def device_file(self, document: dict[str, Any]) -> DeviceFile:
        if (stated := document.get("format", FORMAT)) not in (FORMAT, str(FORMAT)):
            self.refuse("format", f"format is {stated!r}, and this version reads format {FORMAT}")
        self.among(document, ("format", "promised", "relax"), "a key of the device file")
        promised = self.promised(document.get("promised", []))
        entries = document.get("relax", [])
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            self.refuse("relax", "begin each relaxation with [[relax]], in double brackets")
        starts = [n for n, line in enumerate(self.lines) if re.match(r"\s*\[\[\s*relax", line)]
        relax = []
        for number, entry in enumerate(entries):
            self.start = starts[number] if starts else 0
            relax.append(self.relaxation(entry))
        return DeviceFile(promised, tuple(relax))

    def promised(self, value: object) -> dict[str, tuple[str, ...]]:
        if isinstance(value, dict):
            return {self.kernels(key, key)[0]: self.dtypes(key, dtypes) for key, dtypes in value.items()}
        return dict.fromkeys(self.kernels("promised", value), ())

    def relaxation(self, entry: dict[str, Any]) -> Relaxation:
        if "promised" in entry:
            self.refuse("promised", "move promised above the first [[relax]]")
        keys = ("kernels", "dtypes", "reason", "mantissa_bits", "units", "flush_denormals")
        self.among(entry, keys, "a key of [[relax]]")
        reason, bits, units = entry.get("reason"), entry.get("mantissa_bits"), entry.get("units")
        flush = entry.get("flush_denormals", False)
        if not isinstance(reason, str) or not reason.strip():
            self.refuse("relax", 'this relaxation needs a reason = "..."; every report shows it')
        if not entry.get("kernels"):
            self.refuse("relax", 'this relaxation needs kernels = [...]; write ["*"] for all of them')
        if bits is not None and (type(bits) is not int or not 1 <= bits <= 52):
            self.refuse("mantissa_bits", f"mantissa_bits is {bits!r}; it must be a whole number, 1 to 52")
        if units is not None and (type(units) not in (int, float) or not 0 < units < math.inf):
            self.refuse("units", f"units is {units!r}; it must be a finite number above 0")
        if not isinstance(flush, bool):
            self.refuse("flush_denormals", f"flush_denormals is {flush!r}; it must be true or false")
        if bits is None and units is None and not flush:
            self.refuse("relax", "this relaxes nothing; give mantissa_bits, units or flush_denormals")
        kernels, dtypes = (
            self.kernels("kernels", entry["kernels"]),
            self.dtypes("dtypes", entry.get("dtypes", "*")),
        )
        return Relaxation(kernels, dtypes, " ".join(reason.split()), bits, units, flush)
