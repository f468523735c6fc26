"""A results folder: one writer at a time, and nothing is replaced that we cannot tell we wrote."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import filelock

from op_test_base.core.errors import SetupError
from op_test_base.formats import files, model, results, timings

DEFAULT = "npu-results"
SUGGESTED = "suggested-limits.toml"
REPORTS = ("report.html", "junit.xml", "summary.md", "support.md", "support.csv", SUGGESTED)
DATA = (results.FILE_NAME, model.FILE_NAME, timings.FILE_NAME)
_LOCK = ".npu-qualify.lock"
_WRITTEN = ".npu-qualify.sha256"  # of each report, as it was written


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / _LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise SetupError(f"another run is writing to {folder}; choose another folder with --out") from None
    except OSError as error:
        raise SetupError(f"cannot write results to {folder}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def set_aside(folder: Path) -> Path | None:
    """Move earlier results and reports to `previous/N`, and return that folder if there were any."""
    captures = [
        path for path in (folder / model.CALLS_NAME, folder / f"{model.CALLS_NAME}.npz") if path.is_file()
    ]
    keep = files.move_aside(folder, [*DATA, *REPORTS, model.SCRIPT_FOLDER])
    for path in captures:  # they stay, since they may be what is about to be run
        shutil.copy(path, keep := keep or files.new_previous(folder))
    return keep


def withdraw_reports(folder: Path) -> Path | None:
    """A command that was refused leaves no older verdict in the place of its own."""
    if not any((folder / name).exists() for name in REPORTS):
        return None
    with claim(folder):
        return files.move_aside(folder, REPORTS)


def clear_reports(folder: Path) -> None:
    """Before they are made again from the same results. One that was edited, or is another's, is kept."""
    written = (folder / _WRITTEN).read_bytes() if (folder / _WRITTEN).exists() else b""
    for path in (folder / name for name in REPORTS):
        if path.is_file() and not path.is_symlink() and _listed(path).encode() in written:
            path.unlink()
    files.move_aside(folder, REPORTS)


def write_reports(folder: Path, reports: Mapping[str, Iterable[str]]) -> None:
    clear_reports(folder)
    for name, pieces in reports.items():
        with files.replacing(folder / name) as file:
            file.writelines(pieces)
    with files.replacing(folder / _WRITTEN) as file:
        file.writelines(_listed(folder / name) for name in reports)


def _listed(path: Path) -> str:
    return f"{files.sha256(path)}  {path.name}\n"


def save(folder: Path, run: results.Run) -> None:
    """Write a whole results file in one step, so that a kill leaves the old one or the new one."""
    with files.replacing(folder / results.FILE_NAME) as file:
        file.write(results.line(run.header))
        file.writelines(map(results.line, run.results))


def append(folder: Path, result: results.Result) -> None:
    files.append(folder / results.FILE_NAME, results.line(result))
