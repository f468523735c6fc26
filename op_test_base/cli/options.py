"""The options of `run`: from the command line, else from the run being continued, else the defaults."""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from op_test_base.core import settings
from op_test_base.core.errors import SetupError
from op_test_base.formats import folder
from op_test_base.formats.header import MOST_SHARDS, Options
from op_test_base.runner import targets

DEVICE_HELP = f"cpu, sim, or a plugin's device type with optional cards, as in npu:0,1 (or {settings.DEVICE})"
REPLAY_DTYPES = ("float16", "bfloat16", "float32", "float64")
# What --resume may change, since none of it alters which tests run or what they check.
_FREE_ON_RESUME = ("timeout", "workers", "machines", "device", "explain", "search")
_PLAIN_MACHINE = re.compile(r"(ssh|socket)=\w[\w@.:-]*(//python=[\w/.-]*/python[\d.]*)?")


def whole(least: int) -> Any:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {least} or more")
        return int(text)

    return parse


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return float(text)


def _shard(text: str) -> list[int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MOST_SHARDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not K/N with K from 1 to N, as in 2/4")
    return [int(match[1]), int(match[2])]


def _machine(text: str) -> str:
    if not re.match(r"ssh=[^/]|socket=[^/]+:\d+(//|$)", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not ssh=HOST or socket=HOST:PORT")
    return text


def add_arguments(parser: argparse.ArgumentParser, without: Container[str] = ()) -> None:
    def add(name: str, to: Any = parser, **details: Any) -> None:
        if name not in without:
            to.add_argument(name, **details)

    path = os.path.abspath
    paths_help = "test files, folders, test ids, .calls files or workloads (default: the shipped suite)"
    add("paths", nargs="*", metavar="PATH", help=paths_help)
    add("--device", metavar="D", help=DEVICE_HELP)
    add(
        "--kernel",
        dest="kernels",
        action="append",
        metavar="NAME",
        help="run the tests that judge this kernel",
    )
    add("-k", dest="keyword", metavar="EXPR", help="run the tests whose names match, as in pytest")
    add("-n", dest="workers", type=whole(1), help="workers on each machine (default: up to four per card)")
    add(
        "--timeout",
        type=seconds,
        metavar="S",
        help="seconds for a test, or for one compilation (default: 300)",
    )
    add("--level", choices=settings.LEVELS, help="how many samples, and how large (default: full)")
    add("--seed", type=whole(0), metavar="N", help="the seed of all inputs (default: 0)")
    add("--known-failures", type=path, metavar="FILE", help="failures to record as `known`")
    add("--device-file", type=path, metavar="FILE", help="promised kernels, limits and relaxed tolerances")
    explain_help = "seconds for each kernel to find when it fails (default: 20; 0 for none)"
    add("--explain", type=whole(0), metavar="S", help=explain_help)
    add("--dtype", choices=REPLAY_DTYPES, help="replay a capture's float32 calls in this dtype")
    shapes_help = "the most distinct shapes in one test, for a card that compiles each (default: no bound)"
    add("--max-shapes", dest="most_shapes", type=whole(1), metavar="N", help=shapes_help)
    add("--fluid", action="store_const", const=True, help="supply paddle.fluid for files of Paddle 2")
    add("--shard", type=_shard, metavar="K/N", help="run only the Kth of N parts")
    machine_help = "run on this machine, not here: ssh=HOST or socket=HOST:PORT, then //python=PATH"
    add("--machine", dest="machines", action="append", type=_machine, metavar="SPEC", help=machine_help)
    add("--out", type=Path, default=Path(folder.DEFAULT), metavar="DIR", help=f"default: {folder.DEFAULT}")
    again = parser.add_mutually_exclusive_group()
    add("--resume", again, action="store_true", help="finish the run in DIR")
    add("--last-failed", again, action="store_true", help="run again what went wrong in DIR")


def resolve(args: argparse.Namespace, stored: Options | None, files: dict[str, str]) -> Options:
    names = [option.name for option in dataclasses.fields(Options)]
    given = {name: getattr(args, name) for name in names if getattr(args, name, None) not in (None, [])}
    if "paths" in given:
        given["paths"] = [targets.absolute(argument, files) for argument in given["paths"]]
    if "device" in given:
        given["device"] = str(settings.DeviceSpec.parse(given["device"]))
    if stored is None:
        return Options(**{**_from_environment(given), **given})
    if stored.model:
        stored = dataclasses.replace(stored, model=stored.model.with_arguments(args.script_arguments))
    # A results file may be anyone's, and an option of ssh can name a command to run.
    if "machines" not in given and not all(map(_PLAIN_MACHINE.fullmatch, stored.machines)):
        raise SetupError(
            "the earlier run's --machine has options that are not taken from a file; give it again"
        )
    if args.resume:
        for name, value in given.items():
            if name not in _FREE_ON_RESUME and value != getattr(stored, name):
                was = getattr(stored, name)
                raise SetupError(f"cannot resume: {name} is {value!r}, and the run in {args.out} had {was!r}")
    return dataclasses.replace(stored, **given)


def _from_environment(given: dict[str, Any]) -> dict[str, Any]:
    readers = {
        "device": lambda: str(settings.device() or ""),
        "level": settings.level,
        "seed": settings.seed,
        "device_file": lambda: (path := os.environ.get(settings.DEVICE_FILE, "")) and os.path.abspath(path),
        "fluid": settings.fluid,
        "most_shapes": settings.most_shapes,
    }
    return {name: read() for name, read in readers.items() if name not in given}
