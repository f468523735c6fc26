"""A copy-on-write view of the file system, in which a script runs, so that it changes no file of the user's.

The mirror is a folder that stands for `/`. Each entry in it is a placeholder, a link to the real one, until
something is to be written there. A folder then becomes one of the mirror's own, filled with placeholders,
and a file becomes a copy. Nothing has to be put back, so a kill loses nothing.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import shutil
import stat
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path

_MARK = "/./././"  # begins the target of a placeholder, and of no link that a user would make
_SYSTEM = ("/dev", "/proc", "/sys")
_MOST_LINKS = 40
# Of the working folder, so much is made the mirror's own beforehand, for writers that bypass Python.
_MOST_ENTRIES, _MOST_BYTES, _LARGEST_FILE = 5000, 128 << 20, 32 << 20


class Access(Enum):
    READ = auto()
    REPLACE = auto()  # what the file holds is dropped
    UPDATE = auto()
    ENTRY = auto()  # its name is made or removed
    MOVE = auto()


class Mirror:
    """Its methods need the functions of `os` as they are, not redirected."""

    def __init__(self, root: Path, working_folder: str, exempt: Iterable[str] = ()) -> None:
        root.mkdir(parents=True)
        self.root, self._home = os.path.realpath(root), os.path.realpath(working_folder)
        self._exempt = {*_SYSTEM, *map(os.path.realpath, exempt)}
        self._taken: set[str] = set()  # names that the script has made or removed
        _fill(self.root, "/")

    def prepare(self, skipped: Iterable[str]) -> str:
        """Copy the small files of the working folder, the nearest first. Returns its place in the mirror."""
        entries, size, skipped = _MOST_ENTRIES, _MOST_BYTES, set(map(os.path.realpath, skipped))
        folders = [self._home]
        for folder in folders:
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                found = list(itertools.islice(listing, entries + 1))
                if len(found) > entries and folder != self._home:
                    continue
                entries = max(0, entries - len(found))
                self.locate(f"{folder}/.", Access.ENTRY)
                for each in sorted(found, key=lambda each: each.name):
                    if each.is_dir(follow_symlinks=False):
                        folders += [each.path] * (each.path not in skipped)
                    elif (held := each.stat(follow_symlinks=False).st_size) <= min(size, _LARGEST_FILE):
                        size -= held
                        with contextlib.suppress(OSError):  # the script could not read it either
                            self.locate(each.path, Access.UPDATE, follows=False)
        return self.locate(f"{self._home}/.", Access.ENTRY)

    def locate(self, path: str, access: Access = Access.READ, follows: bool = True) -> str:
        """Where an absolute path is to be found. Unless it is only read, that is inside the mirror."""
        trail = self._trail(path, follows)
        if isinstance(trail, str):
            return trail
        name, actual = trail[-1]
        if access is Access.READ:
            return actual
        for folder, found in trail[1:] if path.endswith("/.") else trail[1:-1]:
            if found != self.root + folder and os.path.isdir(found):
                _expand(self.root + folder, found)
        own = self.root + name
        if access in (Access.ENTRY, Access.MOVE):
            self._taken.add(name)
            if actual != own and not os.path.lexists(own) and os.path.lexists(actual):
                os.symlink(_MARK + actual, own)
            _expand_tree(own, is_deep=access is Access.MOVE)
        elif actual != own and os.path.lexists(actual):
            if stat.S_ISDIR(mode := os.lstat(actual).st_mode):
                _expand(own, actual)
            elif stat.S_ISREG(mode):
                _copy(actual, own, access is Access.UPDATE)
            else:
                return actual  # a pipe or a socket holds nothing
        return own

    def in_working_folder(self, path: str) -> str | None:
        """Its name in the mirror, if it is spelled as a path under the working folder."""
        return (
            self.root + path
            if f"{path}/".startswith(f"{self._home}/") and not path.startswith(self.root)
            else None
        )

    def _trail(self, path: str, follows: bool) -> list[tuple[str, str]] | str:
        """From the root on, each real name with where it is found. Only the path, if that is exempt."""
        trail, ahead, links = [("", self.root)], self._parts(path), 0
        while ahead:
            if (part := ahead.pop()) == "..":
                trail = trail[:-1] or trail
                continue
            name, actual = (f"{each}/{part}" for each in trail[-1])
            if name in self._exempt:
                return "/".join([name, *reversed(ahead)])
            if (target := _target(actual)).startswith(_MARK):
                target = _target(actual := target.removeprefix(_MARK))
            elif self._is_new_outside(name, actual, trail[-1][0]):
                target = _target(actual := name)
            if not target or not (ahead or follows):
                trail.append((name, actual))
            elif (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            else:
                ahead += self._parts(target)
                trail = trail[:1] if target.startswith("/") else trail
        return trail

    def _is_new_outside(self, name: str, actual: str, parent: str) -> bool:
        """Another process has made it since its folder was mirrored, or that folder cannot be listed."""
        is_mirrored = actual == self.root + name and not f"{parent}/".startswith(f"{self._home}/")
        is_untouched = is_mirrored and not any(
            map(self._taken.__contains__, map(str, Path(name, "_").parents))
        )
        return is_untouched and not os.path.lexists(actual) and os.path.lexists(name)

    def _parts(self, path: str) -> list[str]:
        """The last first. A path into the mirror, such as the script's own folder, names the real one."""
        path = path.removeprefix(self.root) if f"{path}/".startswith(f"{self.root}/") else path
        return [part for part in reversed(path.split("/")) if part not in ("", ".")]


def keep_what_was_written(root: Path, working_folder: str, inside: Path, elsewhere: Path) -> None:
    """Take the mirror down. What the script wrote goes to `inside` if it is under the working folder."""
    for folder, folders, files in os.walk(root, topdown=False):
        for own in (os.path.join(folder, name) for name in (*files, *folders)):
            real = own.removeprefix(str(root))
            if (target := _target(own)) or not os.path.isdir(own):
                if target.startswith(_MARK) or _stamp(own) == _stamp(real):
                    os.unlink(own)
            elif not os.listdir(own):
                os.rmdir(own)
    if (home := Path(f"{root}{os.path.realpath(working_folder)}")).is_dir():
        home.rename(inside)
        with contextlib.suppress(OSError):
            os.removedirs(home.parent)
    if root.is_dir():
        root.rename(elsewhere) if any(root.iterdir()) else root.rmdir()


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError):
        return _target(path) or ((found := os.lstat(path)).st_size, found.st_mtime_ns)
    return None


def _target(path: str) -> str:
    """Empty unless it is a link."""
    try:
        return os.readlink(path)
    except OSError:
        return ""


def _fill(own: str, real: str) -> None:
    with contextlib.suppress(PermissionError), os.scandir(real) as listing:
        for each in listing:
            with contextlib.suppress(FileExistsError):  # a worker of the script's has been quicker
                os.symlink(
                    each.is_symlink() and _target(each.path) or _MARK + each.path, f"{own}/{each.name}"
                )


def _expand(own: str, real: str) -> None:
    if os.path.islink(own):
        os.unlink(own)
    os.makedirs(own, exist_ok=True)
    _fill(own, real)


def _expand_tree(own: str, is_deep: bool) -> None:
    """A folder cannot be removed as a link, and one that is moved must not answer to its old name."""
    target = _target(own)
    if target.startswith(_MARK) and os.path.isdir(target) and not os.path.islink(target):
        _expand(own, target.removeprefix(_MARK))
    for name in os.listdir(own) if is_deep and os.path.isdir(own) and not os.path.islink(own) else ():
        _expand_tree(f"{own}/{name}", is_deep)


def _copy(real: str, own: str, with_contents: bool) -> None:
    """The placeholder stays if the copy fails."""
    scratch = f"{own[: own.rindex('/')]}/.copy-{os.getpid()}"
    Path(scratch).touch()
    try:
        (shutil.copy2 if with_contents else shutil.copymode)(real, scratch)
        os.replace(scratch, own)
    finally:
        Path(scratch).unlink(missing_ok=True)
