"""Which file tests which kernels, cached so that `--kernel` imports only the files it needs.

An index holds only while every source and data file that went into it is unchanged.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from op_test_base.records import settings
from op_test_base.runner.job import Collection, Job
from op_test_base.runner.targets import SUITE, Target

DATA_SUFFIXES = (".tsv", ".csv", ".txt", ".toml", ".json", ".yaml", ".yml")


def loaded_sources() -> list[str]:
    """In a worker: the files of our own modules, and of all that are not installed libraries."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return [
        file
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and (name.startswith(("op_test_base", SUITE)) or not file.startswith(libraries))
    ]


def _digest(paths: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with contextlib.suppress(OSError):
            digest.update(os.fsencode(path) + b"\0" + Path(path).read_bytes())
    return digest.hexdigest()


class KernelIndex:
    def __init__(self, job: Job) -> None:
        self.job = job
        context = [[target.path for target in job.targets], sys.prefix]
        context += [job.variables.get(name, "") for name in (settings.DEVICE, settings.LEVEL, settings.FLUID)]
        key = hashlib.sha256(json.dumps(context).encode()).hexdigest()[:24]
        self.path = platformdirs.user_cache_path("npu-qualify") / "index" / f"{key}.json"
        self.file_kernels: dict[str, list[str]] = {}
        with contextlib.suppress(OSError, ValueError, KeyError):
            index = json.loads(self.path.read_text())
            if index["digest"] == _digest(index["sources"]):
                self.file_kernels = index["file_kernels"]

    def candidates(self) -> list[Target]:
        """The files that may hold a test of the job's kernels. One that is not indexed always may."""
        wanted = self.job.kernels
        return [t for t in self.job.targets if set(wanted) & set(self.file_kernels.get(t.name, wanted))]

    def store(self, collection: Collection) -> None:
        if self.file_kernels:
            return
        files = {target.path for target in self.job.targets}
        folders = {Path(file).parent for file in files}
        data = {str(path) for folder in folders for path in folder.iterdir() if path.suffix in DATA_SUFFIXES}
        sources = sorted({*collection.sources, *files, *data})
        index = {"sources": sources, "digest": _digest(sources), "file_kernels": collection.file_kernels}
        # Without a writable cache the run is only slower; a torn file reads as no index.
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps(index))
