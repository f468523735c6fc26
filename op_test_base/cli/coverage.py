"""`npu-qualify coverage`: which of the device's (kernel, dtype) pairs no declared test is about."""

from __future__ import annotations

import argparse

from op_test_base.records import settings
from op_test_base.records.errors import SetupError
from op_test_base.report import terminal as display
from op_test_base.runner import pool, targets
from op_test_base.runner.job import Job
from op_test_base.runner.options import DEVICE_HELP


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="your own tests, besides the shipped suite")
    parser.add_argument("--device", metavar="D", help=DEVICE_HELP)


def main(args: argparse.Namespace) -> int:
    chosen = {settings.LEVEL: "full", **({settings.DEVICE: args.device} if args.device else {})}
    files = targets.find([str(targets.suite_folder()), *args.paths])
    found = pool.collect(Job(files, variables=pool.worker_variables(**chosen)))
    for result in found.unloadable:
        if result.status != "skipped":
            raise SetupError(f"{result.id}: {result.message}")
    tested = {(kernel, test["dtype"]) for test in found.tests.values() for kernel in test["kernels"]}
    offered: dict[str, list[str]] = found.environment["kernels"]
    width = max(map(len, offered), default=6) + 2
    display.say(f"{'kernel':{width}}dtypes with a test | without")
    pairs = covered = whole = untouched = 0
    for kernel, dtypes in sorted(offered.items()):
        have = [dtype for dtype in dtypes if (kernel, dtype) in tested]
        lack = [dtype for dtype in dtypes if dtype not in have]
        display.say(
            f"{kernel:{width}}{' '.join(have) or '-'}" + (f" | no test: {' '.join(lack)}" if lack else "")
        )
        pairs, covered = pairs + len(dtypes), covered + len(have)
        whole, untouched = whole + (not lack), untouched + (not have)
    display.say(f"\n{covered} of {pairs} (kernel, dtype) pairs on {found.environment['device']} have a test.")
    partly = len(offered) - whole - untouched
    display.say(f"Of {len(offered)} kernels, {whole} in every dtype, {partly} in some, {untouched} in none.")
    return 0
