"""Send the file operations of Python and of Paddle into a mirror, for the rest of the process.

It is never undone: a thread or a finalizer of the script's may write after the script has ended.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import inspect
import io
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from op_test_base.backend import internals
from op_test_base.capture.mirror import Access, Mirror

Function = Callable[..., Any]
_OWN_MODULES = ("posix", "_io")
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s'"=<>])/[^\s'";|&<>()]+""")


@dataclass(frozen=True)
class _Parameter:
    """One that names a file."""

    position: int
    names: str  # its keywords
    access: Access | Callable[[tuple[Any, ...], Mapping[str, Any]], Access]
    follows: bool = True
    folder: str = "dir_fd"  # the keyword of the open folder that it is relative to


def _of_mode(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Access:
    mode = str(args[1] if len(args) > 1 else kwargs.get("mode", "r"))
    return (
        Access.REPLACE if {"w", "x"} & set(mode) else Access.UPDATE if {"a", "+"} & set(mode) else Access.READ
    )


def _of_flags(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Access:
    flags = args[1] if len(args) > 1 else kwargs["flags"]
    if flags & (os.O_TRUNC | os.O_EXCL):
        return Access.REPLACE
    return Access.UPDATE if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else Access.READ


def _of_os() -> Iterator[tuple[str, list[_Parameter]]]:
    """The functions of `os` by name."""
    source, destination = functools.partial(_Parameter, 0, "src"), functools.partial(_Parameter, 1, "dst")
    new_name = destination(Access.ENTRY, False, "dst_dir_fd")
    table = {
        "stat access listdir getxattr listxattr": [_Parameter(0, "path", Access.READ)],
        "lstat readlink": [_Parameter(0, "path", Access.READ, False)],
        "chmod chown utime truncate setxattr removexattr": [_Parameter(0, "path", Access.UPDATE)],
        "mkdir mkfifo mknod remove unlink rmdir": [_Parameter(0, "path", Access.ENTRY, False)],
        "rename replace": [source(Access.MOVE, False, "src_dir_fd"), new_name],
        "link": [source(Access.UPDATE, True, "src_dir_fd"), new_name],
        "symlink": [destination(Access.ENTRY, False)],
        "open": [_Parameter(0, "path", _of_flags)],
    }
    return ((name, parameters) for names, parameters in table.items() for name in names.split())


def install(mirror: Mirror, scratch: str) -> None:
    """`scratch` is a folder that the mirror exempts. Temporary files go there, where any code finds them."""
    files, scandir, chdir = _Files(mirror), os.scandir, os.chdir
    tables: list[tuple[Any, list[_Parameter]]] = [(getattr(os, name), each) for name, each in _of_os()]
    tables += [
        (io.open, [_Parameter(0, "file", _of_mode)]),
        (io.open_code, [_Parameter(0, "path", Access.READ)]),
    ]
    tables += [(sqlite3.connect, [_Parameter(0, "database", Access.UPDATE)])]
    for function, position, writes in internals.files.native_functions():
        tables.append(
            (function, [_Parameter(position, "file_path", Access.REPLACE if writes else Access.READ)])
        )
    stand_ins = {id(function): _like(function, files.call, function, each) for function, each in tables}
    stand_ins[id(scandir)] = _like(scandir, files.scan, scandir)
    stand_ins[id(chdir)] = _like(chdir, lambda path: chdir(files.folder(path)))
    for name, module in list(sys.modules.items()):
        if name not in _OWN_MODULES:
            _substitute(module, stand_ins, name)
    # Paddle imports the Python that it generates for `to_static`.
    vars(sys.modules[importlib.machinery.SourceFileLoader.__module__]).update(_os=os, _io=io)
    _start_programs_in_the_mirror(files)
    internals.files.rename_files(files.for_paddle)
    _keep_temporary_files_in(scratch)
    sys.dont_write_bytecode = True


def _substitute(owner: Any, stand_ins: dict[int, Function], module: str) -> None:
    """Also where the module's classes hold one of the functions, or its functions have one as a default."""
    for key, value in list(getattr(owner, "__dict__", {}).items()):
        if id(value) in stand_ins:
            setattr(owner, key, stand_ins[id(value)])
        elif type(value) is types.FunctionType:
            if value.__defaults__ and not stand_ins.keys().isdisjoint(map(id, value.__defaults__)):
                value.__defaults__ = tuple(stand_ins.get(id(each), each) for each in value.__defaults__)
            for name, each in (named := value.__kwdefaults__ or {}).items():
                named[name] = stand_ins.get(id(each), each)
        elif type(value) is type and vars(value).get("__module__") == module and not isinstance(owner, type):
            _substitute(value, stand_ins, module)


def _like(function: Function, act: Function, *args: Any) -> Function:
    """As a built-in function, it must not become a method where a class holds it."""
    return functools.update_wrapper(functools.partial(act, *args), function)


def _start_programs_in_the_mirror(files: _Files) -> None:
    """They are not redirected, but their working folder and the paths that they get are the mirror's."""
    system, start = os.system, subprocess.Popen.__init__

    def started(process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        if kwargs.get("cwd"):
            kwargs["cwd"] = files.folder(kwargs["cwd"])
        is_one = isinstance(args, (str, bytes, os.PathLike))
        start(
            process, files.in_command(args) if is_one else list(map(files.in_command, args)), *more, **kwargs
        )

    os.system = _like(system, lambda command: system(files.in_command(command)))
    subprocess.Popen.__init__ = functools.wraps(start)(started)  # type: ignore[method-assign,assignment]


def _keep_temporary_files_in(scratch: str) -> None:
    def with_folder(function: Function) -> Function:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs)
            if given.arguments.get("dir") is None and bytes not in map(type, given.arguments.values()):
                given.arguments["dir"] = scratch
            return function(*given.args, **given.kwargs)

        return call

    for name in ("mkdtemp", "mkstemp", "mktemp", "NamedTemporaryFile", "TemporaryFile"):
        setattr(tempfile, name, with_folder(getattr(tempfile, name)))


class _Files:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror, self._local, self._lock = mirror, threading.local(), threading.Lock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    def call(self, function: Function, parameters: list[_Parameter], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside or kwargs.get("opener") or kwargs.get("uri"):  # an opener calls `os.open`
            return function(*args, **kwargs)
        changed, given = list(args), {}
        for each in parameters:
            holder: Any = changed if each.position < len(args) else kwargs
            key: Any = each.position if holder is changed else each.names
            path = holder[key] if holder is changed else kwargs.get(each.names)
            if not isinstance(path, (str, bytes, os.PathLike)) or path in ("", ":memory:"):
                continue
            access = each.access if isinstance(each.access, Access) else each.access(args, kwargs)
            follows = each.follows and kwargs.get("follow_symlinks", True)
            holder[key] = self._locate(path, access, follows, kwargs.pop(each.folder, None))
            given[holder[key]] = os.fspath(path)
        try:
            result = function(*changed, **kwargs)
        except OSError as error:
            error.filename = given.get(error.filename, error.filename)
            raise
        # Scripts go by the name of an open file, as they gave it.
        raw = (
            getattr(getattr(result, "buffer", result), "raw", result)
            if isinstance(result, io.IOBase)
            else None
        )
        if isinstance(raw, io.FileIO) and given:
            raw.name = next(iter(given.values()))
        return result

    def scan(self, scandir: Function, /, path: Any = None) -> Any:
        path = "." if path is None else path
        if self._is_inside:
            return scandir(path)
        whole = _open_folder(path) if isinstance(path, int) else os.path.join(os.getcwd(), os.fsdecode(path))
        names = os.listdir(whole if isinstance(path, int) else path)
        shown: Any = "" if isinstance(path, int) else path
        return _Listing(
            _Entry(name, os.path.join(shown, name), os.path.join(whole, os.fsdecode(name))) for name in names
        )

    def folder(self, path: Any) -> Any:
        """As a working folder, it has to be the mirror's own."""
        path = _open_folder(path) if isinstance(path, int) else os.fsdecode(path)
        return (
            self._locate(f"{path}/.", Access.ENTRY)
            if os.path.isdir(path)
            else self._locate(path, Access.READ)
        )

    def in_command(self, text: Any) -> str:
        def mirrored(path: re.Match[str]) -> str:
            found = self._locate(path[0], Access.READ)
            is_own = found.startswith(f"{self._mirror.root}/") and os.path.exists(found)
            return self._mirror.in_working_folder(path[0]) or (
                found if is_own and found != self._mirror.root else path[0]
            )

        return _ABSOLUTE_PATH.sub(mirrored, os.fsdecode(text))

    def for_paddle(self, path: str, writes: bool) -> str:
        """A name that is read may be no path, but the prefix of a model's files."""
        return (
            self._locate(path, Access.REPLACE if writes else Access.READ)
            if writes or os.path.exists(path)
            else path
        )

    @property
    def _is_inside(self) -> bool:
        return getattr(self._local, "is_inside", False)

    def _locate(self, path: Any, access: Access, follows: bool = True, folder: int | None = None) -> Any:
        self._local.is_inside = True
        try:
            with self._lock:
                name = os.fsdecode(path)
                start = (
                    "/" if name.startswith("/") else os.getcwd() if folder is None else _open_folder(folder)
                )
                found = self._mirror.locate(os.path.join(start, name), access, follows)
        finally:
            self._local.is_inside = False
        return os.fsencode(found) if isinstance(os.fspath(path), bytes) else found


def _open_folder(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")


@dataclass(repr=False)
class _Entry:
    """As `os.DirEntry`, which would show a placeholder as a link."""

    name: Any
    path: Any
    whole: str

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.whole, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.whole).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.whole)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.whole) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.whole) and (follow_symlinks or not self.is_symlink())


class _Listing(contextlib.AbstractContextManager[Any], Iterator[_Entry]):
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None: ...

    def close(self) -> None: ...
