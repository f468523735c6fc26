"""Run a user's script as `__main__`: from the same state each time, and with its output kept."""

from __future__ import annotations

import contextlib
import io
import os
import random
import runpy
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO
from unittest import mock

import numpy as np

from op_test_base.capture import redirection
from op_test_base.capture.mirror import Mirror
from op_test_base.core import settings
from op_test_base.formats.model import Job, ScriptFolder
from op_test_base.supervisor import child

import paddle


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Every run of the model starts from the same random state, whether or not it sets one."""
    seed, make = settings.seed(), np.random.default_rng
    seeds = np.random.SeedSequence(seed)
    for set_seed in (random.seed, np.random.seed, paddle.seed):
        set_seed(seed)  # type: ignore[operator]
    with mock.patch.object(
        np.random, "default_rng", lambda seed=None: make(seeds.spawn(1)[0] if seed is None else seed)
    ):
        yield


@contextlib.contextmanager
def confined(job: Job, kept: ScriptFolder | None) -> Iterator[None]:
    """From here on this process writes only into a mirror. Without `kept`, that goes with the process."""
    own = os.environ[settings.PROCESS_FOLDER]
    folder = kept or ScriptFolder(Path(tempfile.mkdtemp(dir=own)))
    if folder.path.exists():  # of an attempt that has died
        shutil.rmtree(folder.path)
    mirror = Mirror(folder.mirror, job.working_folder, exempt=[own])
    os.chdir(mirror.prepare(skipped=[job.out, str(job.script_folder), tempfile.gettempdir()]))
    with folder.output.open("w", 1, "utf-8", "backslashreplace") as file:
        output = _Output(file, lambda text: job.redacted(text.replace(mirror.root, "")))
        redirection.install(mirror, tempfile.mkdtemp(dir=own))
        stream = io.TextIOWrapper(output, "utf-8", "backslashreplace", write_through=True)  # type: ignore[type-var]
        with mock.patch.multiple(sys, stdout=stream, stderr=stream), contextlib.closing(output):
            try:
                yield
            finally:
                output.write(child.take_output().encode())  # native code's


def run(job: Job, path: Path) -> None:
    """In a mirror the working folder is already the current one, and a script inside it runs from there."""
    home, before = Path(job.working_folder or ".").resolve(), os.getcwd()
    path = path.resolve()
    if not job.out:
        os.chdir(home)
    elif path.is_relative_to(home):
        path = before / path.relative_to(home)
    earlier = set(threading.enumerate())
    try:
        with mock.patch.multiple(sys, argv=[job.source, *job.arguments], path=[str(path.parent), *sys.path]):
            runpy.run_path(str(path), run_name="__main__")
            while threads := list(filter(_is_awaited, set(threading.enumerate()) - earlier)):
                threads[0].join()
    finally:
        if not job.out:
            os.chdir(before)


def _is_awaited(thread: threading.Thread) -> bool:
    """As Python would at its exit. The idle threads of a pool end only then."""
    is_of_a_pool = getattr(getattr(thread, "_target", None), "__module__", "").startswith("concurrent.")
    return not (thread.daemon or is_of_a_pool or type(thread).__module__.startswith("concurrent."))


class _Output(io.RawIOBase):
    """Writes whole lines, since a secret may come in two pieces."""

    def __init__(self, file: IO[str], clean: Callable[[str], str]) -> None:
        self._file, self._clean, self._rest = file, clean, b""
        self.name = "<stdout>"

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1

    def write(self, data: bytes) -> int:  # type: ignore[override]
        text = self._rest + bytes(data)
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        lines, self._rest = text[:cut], text[cut:]
        if lines and not self._file.closed:
            self._file.write(self._clean(lines.decode(errors="replace")))
        return len(data)

    def close(self) -> None:
        """It stays open for the handlers and threads that hold it."""
        self.write(b"\n" * bool(self._rest))
