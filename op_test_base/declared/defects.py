"""Samples that Paddle itself gets wrong, kept as data in `paddle_defects/<test file's name>.toml`.

Such a sample moves out of its test into one of its own. That one passes on a device that gets the sample
right, and is skipped only if Paddle's CPU, run there and then, gets it wrong as well.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import tomli

from op_test_base.records.errors import SetupError

import paddle


@dataclass(frozen=True, kw_only=True)
class Defect:
    name: str
    reason: str
    paddle: Sequence[str]  # the versions that were seen to have it
    tests: Sequence[str]  # class names or globs
    samples: Sequence[str]  # labels or globs
    checks: Sequence[str] = ("output", "inplace", "grad", "second_grad")
    dtypes: Sequence[str] = ()  # default: all
    modes: Sequence[str] = ()  # default: all
    not_in: Sequence[str] = ()  # versions that were seen to be right: there the samples stay in their tests
    crashes: bool = False  # the sample kills the process, so it runs in one of its own

    def concerns(self, check: str, dtype: str) -> bool:
        return check in self.checks and (not self.dtypes or dtype in self.dtypes)

    def covers(self, label: str, mode: str) -> bool:
        return any(fnmatchcase(label, glob) for glob in self.samples) and (
            not self.modes or mode in self.modes
        )


@cache
def load(path: Path) -> list[Defect]:
    if not path.exists():
        return []
    try:
        entries = tomli.loads(path.read_text("utf-8-sig"))
        defects = [Defect(name=name, **entry) for name, entry in entries.items()]
    except (ValueError, TypeError) as error:
        raise SetupError(f"{path}: {error}") from None
    for defect in defects:
        if not str(defect.reason).strip():
            raise SetupError(f"{path}: [{defect.name}] needs a reason")
        for key in ("paddle", "not_in", "tests", "samples", "checks", "dtypes", "modes"):
            if isinstance(getattr(defect, key), str):
                raise SetupError(f"{path}: {key} of [{defect.name}] must be a list, in square brackets")
    return defects


def of_class(test_class: type) -> list[Defect]:
    module = inspect.getmodule(test_class)
    if not getattr(module, "__file__", None):
        return []
    source = Path(inspect.getfile(test_class))
    return [
        defect
        for defect in load(source.parent / "paddle_defects" / f"{source.stem}.toml")
        if any(fnmatchcase(test_class.__name__, glob) for glob in defect.tests)
        and paddle.__version__ not in defect.not_in
    ]
