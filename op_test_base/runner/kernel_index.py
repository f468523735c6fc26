"""Which file tests which kernels, cached so that `--kernel` imports only the files it needs.

An index holds only while every source and data file that went into it is unchanged.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from op_test_base.core import settings
from op_test_base.core.errors import SetupError
from op_test_base.formats import files, schema
from op_test_base.runner import digests
from op_test_base.runner.targets import Target


def _digest(paths: Iterable[str], content: object) -> str:
    digest = hashlib.sha256(json.dumps([content, digests.own_digest()]).encode())
    for path in paths:
        with contextlib.suppress(OSError):
            digest.update(os.fsencode(path) + b"\0" + Path(path).read_bytes())
    return digest.hexdigest()


@dataclass
class _Stored:
    sources: list[str]
    digest: str
    file_kernels: dict[str, list[str]]


class KernelIndex:
    def __init__(self, targets: Sequence[Target], variables: Mapping[str, str]) -> None:
        self._targets = targets
        context = [[target.path for target in targets], sys.prefix]
        context += [variables.get(name, "") for name in (settings.DEVICE, settings.LEVEL, settings.FLUID)]
        key = hashlib.sha256(json.dumps(context).encode()).hexdigest()[:24]
        self._path = platformdirs.user_cache_path("npu-qualify") / "index" / f"{key}.json"
        self.file_kernels: dict[str, list[str]] = {}
        with contextlib.suppress(SetupError, ValueError, StopIteration):  # then it is built again
            stored = schema.load(_Stored, next(files.json_lines(self._path))[1])
            if stored.digest == _digest(stored.sources, stored.file_kernels):
                self.file_kernels = stored.file_kernels

    def candidates(self, kernels: Sequence[str]) -> list[Target]:
        """The files that may hold a test of these kernels. One that is not indexed always may."""
        return [t for t in self._targets if set(kernels) & set(self.file_kernels.get(t.name, kernels))]

    def store(self, file_kernels: dict[str, list[str]], loaded: Iterable[str]) -> None:
        if self.file_kernels:
            return
        paths = {target.path for target in self._targets}
        read = sorted({*loaded, *paths, *digests.data_beside(paths, [".txt"])})
        with contextlib.suppress(OSError):  # without a writable cache the run is only slower
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(self._path) as file:
                file.write(schema.dumps(_Stored(read, _digest(read, file_kernels), file_kernels)))
