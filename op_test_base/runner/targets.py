"""From the paths and test ids on the command line to test files with stable, unique names."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path

from op_test_base.capture import catalogue
from op_test_base.core.errors import SetupError
from op_test_base.formats.header import SUITE
from op_test_base.supervisor.packages import package_root


@dataclass
class Target:
    name: str  # the file part of its tests' ids
    path: str
    only: list[str] = field(default_factory=list)  # `Class` or `Class::method`; none means every test


def file_of(test_id: str) -> str:
    return test_id.partition("::")[0]


def suite_folder() -> Path:
    spec = find_spec(SUITE)
    if spec is None or not spec.submodule_search_locations:
        raise SetupError(f"the package {SUITE} is missing; reinstall npu-qualify")
    return Path(spec.submodule_search_locations[0]).resolve()


def absolute(argument: str, earlier: Mapping[str, str]) -> str:
    """`earlier` gives the files of a previous run by name, so that its ids work from any folder."""
    place, separator, test = argument.partition("::")
    return f"{_locate(place, earlier)}{separator}{test}"


def find(arguments: Sequence[str]) -> list[Target]:
    wanted: dict[Path, list[str]] = {}
    for argument in arguments or [str(suite_folder())]:
        place, _, test = argument.partition("::")
        path = _locate(place, {})
        if path.is_dir() and test or not path.is_dir() and path.suffix not in (".py", catalogue.SUFFIX):
            raise SetupError(f"{place} is not a Python file or a {catalogue.SUFFIX} file")
        for file in _test_files(path) if path.is_dir() else [path]:
            wanted.setdefault(file, []).append(test)
    names = _names(list(wanted))
    return [Target(names[path], str(path), tests if all(tests) else []) for path, tests in wanted.items()]


def _locate(place: str, earlier: Mapping[str, str]) -> Path:
    here = Path.cwd()
    candidates = [here / place]
    if place.partition("/")[0] == SUITE:
        candidates.append(suite_folder().parent / place)
    if place in earlier:
        candidates.append(Path(earlier[place]))
    if "/" in place:  # an id, given from inside the folder that it names
        candidates += [folder / place for folder in here.parents]
    candidates += filter(None, [catalogue.calls_of(place)])
    for path in candidates:
        if path.exists():
            # A linked file keeps its own name and siblings, as under unittest.
            return path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    raise SetupError(f"no such file or folder: {place}")


def _test_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(
            name for name in folders if name[0] != "." and not Path(parent, name, "pyvenv.cfg").exists()
        )
        yield from (Path(parent, name) for name in sorted(files) if fnmatch(name, "test*.py"))


def _names(paths: list[Path]) -> dict[Path, str]:
    """A file is named from its top package or else its folder, and from higher up only to part namesakes."""
    depths = {path: max(2, len(path.relative_to(package_root(path)).parts)) for path in paths}
    # A capture keeps its tests' ids wherever it is sent, and in whichever folder `model` has left it.
    depths |= {path: 1 for path in paths if path.suffix == catalogue.SUFFIX}
    while True:
        names = {path: Path(*path.parts[-depth:]).as_posix() for path, depth in depths.items()}
        counts = Counter(names.values())
        if len(counts) == len(names):
            return names
        for path, name in names.items():
            depths[path] += counts[name] > 1
