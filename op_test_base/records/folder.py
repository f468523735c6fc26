"""A results folder: one writer at a time, and what was there before is moved aside, never overwritten."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from op_test_base.records import files, model, results
from op_test_base.records.errors import SetupError

DEFAULT = "npu-results"
REPORTS = ("report.html", "junit.xml", "summary.md", "support.md", "support.csv")
_DATA = (results.FILE_NAME, model.FILE_NAME, "bench.jsonl")


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / ".lock", timeout=0)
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
    found = [folder / name for name in (*_DATA, *REPORTS) if (folder / name).exists()]
    if not found:
        return None
    taken = [int(path.name) for path in folder.glob("previous/*") if path.name.isdecimal()]
    keep = folder / "previous" / str(max(taken, default=0) + 1)
    keep.mkdir(parents=True)
    for file in found:
        file.rename(keep / file.name)
    if (folder / model.CALLS_NAME).exists():  # it stays, since it may be what is about to be run
        shutil.copy(folder / model.CALLS_NAME, keep)
    return keep


def withdraw_reports(folder: Path) -> None:
    """For a run that goes on from the results there. `npu-qualify report` makes them again."""
    for name in REPORTS:
        (folder / name).unlink(missing_ok=True)


def save(folder: Path, run: results.Run) -> None:
    """Write a whole results file in one step, so that a kill leaves the old one or the new one."""
    with files.replacing(folder / results.FILE_NAME) as file:
        file.write(results.line(run.header))
        file.writelines(map(results.line, run.results))


def append(folder: Path, result: results.Result) -> None:
    with (folder / results.FILE_NAME).open("a") as file:
        file.write(results.line(result))
