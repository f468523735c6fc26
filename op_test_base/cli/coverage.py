"""`npu-qualify coverage`: which of the device's (kernel, dtype) pairs no declared test is about."""

from __future__ import annotations

import argparse

from op_test_base.cli.options import DEVICE_HELP
from op_test_base.records import settings
from op_test_base.records.errors import SetupError
from op_test_base.report.terminal import say
from op_test_base.runner import pool, targets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="your own tests, besides the shipped suite")
    parser.add_argument("--device", metavar="D", help=DEVICE_HELP)


def main(args: argparse.Namespace) -> int:
    chosen = {settings.LEVEL: "full", **({settings.DEVICE: args.device} if args.device else {})}
    files = targets.find([str(targets.suite_folder()), *args.paths])
    with pool.started(pool.worker_variables(**chosen)) as workers:
        found = workers.collect(files)
    for result in found.unloadable:
        if result.status != "skipped":
            raise SetupError(f"{result.id}: {result.message}")
    tested = {
        (kernel, test.subject.dtype) for test in found.tests.values() for kernel in test.subject.kernels
    }
    environment = workers.knowledge.environment
    offered = environment.kernels
    width = max(map(len, offered), default=6) + 2
    say(f"{'kernel':{width}}dtypes with a test | without")
    pairs = covered = whole = untouched = 0
    for kernel, dtypes in sorted(offered.items()):
        have = [dtype for dtype in dtypes if (kernel, dtype) in tested]
        lack = [dtype for dtype in dtypes if dtype not in have]
        say(f"{kernel:{width}}{' '.join(have) or '-'}" + (f" | no test: {' '.join(lack)}" if lack else ""))
        pairs, covered = pairs + len(dtypes), covered + len(have)
        whole, untouched = whole + (not lack), untouched + (not have)
    say(f"\n{covered} of {pairs} (kernel, dtype) pairs on {environment.device} have a test.")
    partly = len(offered) - whole - untouched
    say(f"Of {len(offered)} kernels, {whole} in every dtype, {partly} in some, {untouched} in none.")
    return 0
