"""`npu-qualify repro`: a small script that shows one failing test's fault."""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from itertools import takewhile
from pathlib import Path

from op_test_base import bootstrap as startup
from op_test_base.records import settings
from op_test_base.records.errors import SetupError
from op_test_base.runner import targets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="a failing declared test: file.py::Class::method")
    parser.add_argument("--device", metavar="D", help="as for run")
    parser.add_argument("--seed", type=int, help="the seed of the run that failed")
    parser.add_argument("--level", choices=settings.LEVELS, help="the level of the run that failed")
    parser.add_argument("--device-file", metavar="FILE", help="as for run")
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="S", help="give up on a hang (default 120)"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: repro_<class>_<method>.py")


def main(args: argparse.Namespace) -> int:
    path, *names = targets.absolute(args.id, {}).split("::")
    if len(names) != 2:
        raise SetupError(f"{args.id} is not one test; write file.py::Class::method")
    out = args.out or Path(f"repro_{names[0]}_{names[1]}.py")
    if out.exists():
        raise SetupError(f"{out} exists; remove it or choose another name with --out")
    given = {settings.DEVICE: args.device, settings.SEED: args.seed, settings.LEVEL: args.level}
    given[settings.DEVICE_FILE] = args.device_file
    os.environ.update({name: str(value) for name, value in given.items() if value is not None})
    startup.prepare()
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "repro.py")
        child = _python(["-m", "op_test_base.repro", path, *names, str(draft)], args.timeout)
        if child and child.returncode > 0:
            raise SetupError((child.stdout if child.returncode == 2 else child.stderr[-2000:]).strip())
        if not draft.exists():
            print("No sample of this test fails with this device, level and seed.")
            return 1
        text = draft.read_text("utf-8")
    out.write_text(text, "utf-8")
    print("\n".join(line[2:] for line in takewhile(lambda line: line != "#", text.splitlines())))
    replay = _python([str(out)], args.timeout)
    if replay and replay.returncode == 0:
        print(
            f"Wrote {out}, but it passes: it checks values and inputs, and this fault shows in another way."
        )
        return 1
    print(f"Wrote {out}, and saw it fail.")
    if (device := settings.device()) and device.name == "sim":
        load = "from op_test_base import OpTest; import runpy, sys; runpy.run_path(sys.argv[1])"
        print(f"On the simulated NPU: {settings.DEVICE}=sim", shlex.join(["python", "-c", load, str(out)]))
    return 0


def _python(arguments: list[str], seconds: float) -> subprocess.CompletedProcess[str] | None:
    """None for a hang."""
    try:
        return subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return None
