"""Samples that Paddle itself gets wrong, kept as data in `paddle_defects/<test file's name>.toml`.

Such a sample moves out of its test into one of its own. That one passes on a device that gets the sample
right. A failure is an expected one only if the device does just what Paddle's CPU does, run there and then.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from op_test_base.core.errors import SetupError, did_you_mean
from op_test_base.formats import files, schema
from op_test_base.formats.header import SUITE

import paddle


@dataclass(frozen=True, kw_only=True)
class Defect:
    name: str
    reason: str
    paddle: list[str]  # the versions that were seen to have it
    tests: list[str]  # class names or globs
    samples: list[str]  # labels or globs
    checks: list[str] = field(default_factory=lambda: ["output", "inplace", "grad", "second_grad"])
    dtypes: list[str] = field(default_factory=list)  # default: all
    modes: list[str] = field(default_factory=list)  # default: all
    # Versions that were seen to be right: there the samples stay in their tests.
    not_in: list[str] = field(default_factory=list)
    crashes: bool = False  # the sample kills the process, so it runs in one of its own
    unwritten: bool = False  # the CPU leaves the result as it finds it, and so may be right by chance
    stays: bool = False  # the samples are judged in their usual tests, at real sizes too

    @property
    def explanation(self) -> str:
        return f"Paddle {paddle.__version__} itself is wrong here: {self.reason}"

    def concerns(self, check: str, dtype: str) -> bool:
        return check in self.checks and (not self.dtypes or dtype in self.dtypes)

    def covers(self, labels: Iterable[str], mode: str) -> bool:
        is_listed = any(fnmatchcase(label, glob) for label in labels for glob in self.samples)
        return is_listed and (not self.modes or mode in self.modes)


@cache
def load(path: Path) -> list[Defect]:
    if not path.exists():
        return []
    entries = files.parse_toml(files.read_text(path, files.MOST_TOML), path)
    return [_defect(f"{path}: [{name}]", name, entry) for name, entry in entries.items()]


def _defect(where: str, name: str, entry: object) -> Defect:
    keys = [each.name for each in fields(Defect)]
    if not isinstance(entry, dict):
        raise SetupError(f"{where} must be a table")
    for key in entry.keys() - keys:
        raise SetupError(f"{where} has the unknown key {key}{did_you_mean(key, keys)}")
    try:
        defect = schema.load(Defect, {**entry, "name": name})
    except ValueError as error:
        raise SetupError(f"{where}: {error}") from None
    if not defect.reason.strip():
        raise SetupError(f"{where} needs a reason")
    if defect.stays and defect.crashes:
        raise SetupError(f"{where}: a sample that crashes cannot stay in its test")
    return defect


def file_of(test_class: type) -> Path | None:
    file = getattr(inspect.getmodule(test_class), "__file__", None)
    return Path(file) if file else None


def is_shipped(test_class: type) -> bool:
    return f"/{SUITE}/" in f"/{file_of(test_class)}"


def of_class(test_class: type) -> list[Defect]:
    source = file_of(test_class)
    return [
        defect
        for defect in (load(source.parent / "paddle_defects" / f"{source.stem}.toml") if source else ())
        if any(fnmatchcase(test_class.__name__, glob) for glob in defect.tests)
        and paddle.__version__ not in defect.not_in
    ]
