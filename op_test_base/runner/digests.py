"""The files that decide what a run's tests check, so that a change to one is noticed."""

from __future__ import annotations

import hashlib
import os
import sys
import sysconfig
from collections.abc import Collection, Iterable
from pathlib import Path

from op_test_base.formats import files, folder
from op_test_base.formats.header import SUITE

_DATA_SUFFIXES = (".tsv", ".csv", ".toml", ".json", ".yaml", ".yml", ".npy", ".npz")
_PACKAGE = Path(__file__).parents[1]


def loaded() -> list[str]:
    """In a worker: the files of the shipped suite's modules, and of all that are not installed libraries."""
    others = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), f"{_PACKAGE}/")
    return [
        file
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and (name.startswith(SUITE) or not file.startswith(others))
    ]


def data_beside(tests: Collection[str], more_suffixes: Collection[str] = ()) -> set[str]:
    folders = {Path(path).parent for path in tests if path.endswith(".py")}
    return {
        str(path)
        for each in folders
        for path in (*each.iterdir(), *each.glob("paddle_defects/*"))
        if path.suffix in (*_DATA_SUFFIXES, *more_suffixes)
        and path.name not in (*folder.DATA, *folder.REPORTS)
    }


def digests(paths: Iterable[str]) -> dict[str, str]:
    """Empty for a file that is not on this machine."""
    return {path: files.sha256(path)[:16] if os.path.isfile(path) else "" for path in sorted(paths)}


def own_digest() -> str:
    """Of our own code, which may differ between two installations of one version."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))).hexdigest()
