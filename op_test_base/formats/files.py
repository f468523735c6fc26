"""Read and write files, so that a bad one costs a line of explanation and an interrupted write nothing."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import tomli

from op_test_base.core.errors import SetupError

MIB = 1 << 20
MOST_TEXT = 16 * MIB  # of a file that users edit
MOST_TOML = MIB
MOST_LINE = 16 * MIB  # of a file that has a JSON object on each line
MOST_NESTING = 32


def read_text(path: str | Path, limit: int = MOST_TEXT) -> str:
    """A hand-edited file in any Unicode encoding, with plain line ends and plain spaces."""
    with _reading(path) as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise SetupError(f"{path} is larger than the limit of {limit // MIB} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    return re.sub("[\u00a0\u3000]", " ", re.sub("\r+\n?", "\n", text))


def parse_toml(text: str, path: str | Path) -> dict[str, Any]:
    try:
        if re.search(rf"^[^#\n=]*?(\.[^.#\n=]*){{{MOST_NESTING}}}=", text, re.MULTILINE):
            raise RecursionError  # a long dotted key takes the parser quadratic time
        return _shallow(tomli.loads(text))
    except RecursionError:
        raise SetupError(f"{path} is nested deeper than the limit of {MOST_NESTING}") from None
    except ValueError as error:
        raise SetupError(f"{path}: not valid TOML: {error}") from None


def parse_json(text: str | bytes) -> Any:
    """Raises ValueError, also for the numbers that Python takes and JSON does not have."""
    return json.loads(text, parse_float=_finite, parse_constant=_finite)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


def json_lines(path: str | Path, may_be_cut: bool = False) -> Iterator[tuple[int, Any]]:
    """The number and value of each line. With `may_be_cut`, a last line that is not whole is dropped."""
    with _reading(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MOST_LINE + 1), b""), 1):
            where = f"{path}, line {number}"
            if len(line) > MOST_LINE:
                raise SetupError(f"{where} is longer than the limit of {MOST_LINE // MIB} MiB")
            if not line.strip():
                continue
            try:
                value = parse_json(line)
                if line.count(b"[") + line.count(b"{") > MOST_NESTING:
                    _shallow(value)
            except RecursionError:
                raise SetupError(f"{where} is nested deeper than the limit of {MOST_NESTING}") from None
            except ValueError:
                if may_be_cut and number > 1 and not file.read(MIB).strip():
                    return
                raise SetupError(f"{where}: not valid JSON" + ", so not a header" * (number == 1)) from None
            yield number, value


def sha256(path: str | Path) -> str:
    digest = hashlib.sha256()
    with _reading(path) as file:
        while block := file.read(MIB):
            digest.update(block)
    return digest.hexdigest()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[str]]:
    """Write a file that appears whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with writing(path):
            with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                yield file
            draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def append(path: Path, text: str) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(text)


def move_aside(folder: Path, names: Iterable[str]) -> Path | None:
    """Move those of the files that exist to a new `previous/N` beside them, and return that folder."""
    found = [folder / name for name in names if os.path.lexists(folder / name)]
    if not found:
        return None
    keep = new_previous(folder)
    for path in found:
        path.rename(keep / path.name)
    return keep


def new_previous(folder: Path) -> Path:
    taken = [int(path.name) for path in folder.glob("previous/*") if path.name.isdecimal()]
    with writing(folder / "previous"):
        (folder / "previous").mkdir(exist_ok=True)
        for number in itertools.count(max(taken, default=0) + 1):
            with contextlib.suppress(FileExistsError):  # another rank of the same job has taken it
                (keep := folder / "previous" / str(number)).mkdir()
                break
    return keep


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def _reading(path: str | Path) -> Iterator[IO[bytes]]:
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def _shallow(value: Any, room: int = MOST_NESTING) -> Any:
    if room < 0:
        raise RecursionError
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(item, (dict, list)):
            _shallow(item, room - 1)
    return value
