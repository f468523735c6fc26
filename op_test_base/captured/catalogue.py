"""The workloads that come with the package: a script and its capture, under one name."""

from __future__ import annotations

from pathlib import Path

from op_test_base.captured.recorded import SUFFIX

FOLDER = Path(__file__).parent / "workloads"


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.py"))


def script_of(name: str) -> Path | None:
    """A file of the user's own comes before a workload of the same name."""
    return FOLDER / f"{name}.py" if name in names() and not Path(name).exists() else None


def calls_of(name: str) -> Path | None:
    script = None if Path(name).exists() else script_of(name.removesuffix(SUFFIX))
    return script and script.with_suffix(SUFFIX)
