"""Compile the plugin against the installed Paddle, once, into the user's cache."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from op_test_base.core.errors import SetupError

SOURCES = Path(__file__).parent / "csrc"
LIBRARY = "libnpu_sim.so"
FLAGS = ["-std=c++17", "-O1", "-fPIC", "-pthread", "-w", "-DPADDLE_WITH_CUSTOM_DEVICE"]


def compiler() -> list[str]:
    """The command that compiles C++: $CXX, else the system's."""
    named = shlex.split(os.environ.get("CXX", ""))
    for program, *options in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(program):
            return [path, *options]
    cause = f"CXX names {named[0]}, which was not found" if named else "none was found"
    raise SetupError(
        f"The simulated NPU needs a C++17 compiler, and {cause}. "
        "Install one (apt install g++, dnf install gcc-c++) or set CXX to its path."
    )


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("NPU_SIM_CACHE") or Path(base) / "npu-qualify" / "sim").absolute()


def library() -> Path:
    """The plugin, alone in its folder as Paddle wants it. Built now if the cache lacks a sound one."""
    paddle, command = _paddle_folder(), compiler()
    headers = [path.read_bytes() for path in sorted(SOURCES.glob("*.h"))]
    common = _digest(command, FLAGS, _stamp(Path(command[0])), _stamp(paddle / "base/libpaddle.so"), headers)
    cache = cache_folder()
    objects = {cache / "objects" / f"{_digest(common, _contents(unit))}.o": unit for unit in _units()}
    plugin = cache / _digest([path.name for path in objects]) / LIBRARY
    if not _is_sound(plugin):
        try:
            (cache / "objects").mkdir(parents=True, exist_ok=True)
            with FileLock(cache / "build.lock"):
                if not _is_sound(plugin):
                    _build(command, paddle, objects, plugin)
        except OSError as error:
            raise SetupError(
                f"Cannot build the simulated NPU in {cache}: {error}. Set NPU_SIM_CACHE to a writable folder."
            ) from error
    return plugin


def _units() -> list[list[Path]]:
    """The files of a subfolder are compiled as one, since Paddle's headers take most of the time."""
    folders = [sorted(folder.glob("*.cc")) for folder in sorted(SOURCES.iterdir()) if folder.is_dir()]
    return [*filter(None, folders), *([source] for source in sorted(SOURCES.glob("*.cc")))]


def _contents(unit: list[Path]) -> list[bytes]:
    """Its sources, and the headers that only its folder uses."""
    headers = [] if unit[0].parent == SOURCES else sorted(unit[0].parent.glob("*.h"))
    return [path.read_bytes() for path in [*unit, *headers]]


def _build(command: list[str], paddle: Path, objects: dict[Path, list[Path]], plugin: Path) -> None:
    print("Compiling the simulated NPU (first use only) ...", file=sys.stderr, flush=True)
    folders = [f"-I{folder}" for folder in (SOURCES, paddle / "include", paddle / "include/third_party")]

    def compile_unit(target: Path) -> None:
        *others, last = map(str, objects[target])
        includes = [word for source in others for word in ("-include", source)]
        _make(target, target.with_suffix(".part"), [*command, *FLAGS, *folders, *includes, "-c", last])

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_unit, [target for target in objects if not _is_sound(target)]))
    plugin.parent.mkdir(exist_ok=True)
    libraries = [path for name in ("phi_core", "phi", "common") for path in paddle.glob(f"libs/lib{name}.so")]
    link = [*command, "-shared", "-pthread", *map(str, [*objects, *libraries])]
    _make(
        plugin,
        plugin.parent.with_suffix(".part"),
        [*link, f"-Wl,-soname,{LIBRARY}", f"-Wl,-rpath,{paddle / 'libs'}"],
    )


def _make(target: Path, partial: Path, command: list[str]) -> None:
    """The target appears whole or not at all, so an interrupted build leaves nothing to trip over."""
    done = subprocess.run([*command, "-o", str(partial)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SetupError(f"The simulated NPU did not compile.\n$ {shlex.join(command)}\n{done.stderr[:4000]}")
    checksum = _checksum(partial.read_bytes())
    with partial.open("ab") as file:
        file.write(checksum)
    partial.replace(target)


def _is_sound(path: Path) -> bool:
    """Whether the file ends in the checksum of the rest. The linker and the loader ignore that tail."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return len(content) > 4 and content[-4:] == _checksum(content[:-4])


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")


def _paddle_folder() -> Path:
    spec = importlib.util.find_spec("paddle")
    if not spec or not spec.origin:
        raise SetupError("Paddle is not installed: pip install paddlepaddle")
    return Path(spec.origin).parent


def _stamp(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
