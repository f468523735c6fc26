"""What the user names as a model: a file of some kind, or a workload that comes with the package."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from op_test_base.core.errors import SetupError, did_you_mean
from op_test_base.formats.model import CALLS_SUFFIX as SUFFIX
from op_test_base.formats.workloads import FOLDER as WORKLOADS

_PROGRAMS, _WEIGHTS = (".json", ".pdmodel"), ".pdiparams"


class Form(Enum):
    SCRIPT = auto()
    SAVED = auto()
    TRACER_LINES = auto()
    CALLS = auto()

    @property
    def can_run(self) -> bool:
        """Whether it is a whole model, and not only its calls."""
        return self in (Form.SCRIPT, Form.SAVED)


@dataclass(frozen=True)
class Source:
    form: Form
    path: Path
    stated_weights: Path | None = None

    @property
    def weights(self) -> Path:
        return self.stated_weights or self.path.with_suffix(_WEIGHTS)


def workloads() -> list[str]:
    return sorted(path.stem for path in WORKLOADS.glob("*.py"))


def calls_of(name: str) -> Path | None:
    """A workload's capture, by `NAME` or `NAME.calls`."""
    stem = name.removesuffix(SUFFIX)
    return WORKLOADS / f"{stem}{SUFFIX}" if stem in workloads() else None


def source(name: str, folder: str = "") -> Source:
    """A file of the user's own comes before a workload of the same name."""
    path = Path(folder, name)
    if not path.is_file():
        # A saved model is named by its folder, or by what its files' names share.
        stems = [each.with_suffix("") for each in path.glob(f"*{_WEIGHTS}")] if path.is_dir() else []
        if len(stems) > 1:
            raise SetupError(f"{name} holds several saved models; name one, such as {stems[0]}")
        if program := _program_of([path, *stems]):
            return Source(Form.SAVED, program)
        if calls := calls_of(name):
            return Source(Form.CALLS, calls) if path.suffix else Source(Form.SCRIPT, calls.with_suffix(".py"))
        if path.is_dir():
            raise SetupError(f"{name} is a folder without a saved inference model")
        hint = did_you_mean(name, workloads()) or f" (the workloads are {', '.join(workloads())})"
        raise SetupError(f"no such file or workload: {name}{hint}")
    if path.suffix == _WEIGHTS and (program := _program_of([path.with_suffix("")])):
        path = program
    forms = {".py": Form.SCRIPT, SUFFIX: Form.CALLS, **dict.fromkeys(_PROGRAMS, Form.SAVED)}
    return Source(forms.get(path.suffix, Form.TRACER_LINES), path)


def _program_of(stems: list[Path]) -> Path | None:
    return next(filter(Path.is_file, (Path(f"{stem}{end}") for stem in stems for end in _PROGRAMS)), None)
