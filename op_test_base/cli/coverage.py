"""`npu-qualify coverage`: which of the device's (kernel, dtype) pairs no declared test is about."""

from __future__ import annotations

import argparse

from op_test_base.cli.options import DEVICE_HELP
from op_test_base.records import settings
from op_test_base.records.errors import SetupError
from op_test_base.report import coverage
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
    subjects = [test.subject for test in found.tests.values()]
    for line in coverage.lines(workers.knowledge.environment, subjects, targets.suite_folder()):
        say(line)
    return 0
