"""`npu-qualify coverage`: which of the device's (kernel, dtype) pairs no declared test is about.

Of a capture, it lists those that the model launches and the device lacks.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from op_test_base.capture.catalogue import SUFFIX
from op_test_base.cli.options import DEVICE_HELP
from op_test_base.core import settings
from op_test_base.core.errors import SetupError
from op_test_base.core.vocabulary import Status
from op_test_base.formats import captures
from op_test_base.model import summary
from op_test_base.report import coverage, model
from op_test_base.report.terminal import say
from op_test_base.runner import pool, targets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    paths_help = (
        f"your own tests, besides the shipped suite; or {SUFFIX} files and workloads, for what they lack"
    )
    parser.add_argument("paths", nargs="*", metavar="PATH", help=paths_help)
    parser.add_argument("--device", metavar="D", help=DEVICE_HELP)


def main(args: argparse.Namespace) -> int:
    chosen = {settings.LEVEL: "full", **({settings.DEVICE: args.device} if args.device else {})}
    named = [Path(target.path) for target in targets.find(args.paths)] if args.paths else []
    if captures := [path for path in named if path.suffix == SUFFIX]:
        if len(captures) < len(named):
            raise SetupError(f"name either tests or {SUFFIX} files, not both")
        return _of_captures(captures, chosen)
    files = targets.find([str(targets.suite_folder()), *args.paths])
    with pool.started(pool.worker_variables(**chosen)) as workers:
        found = workers.collect(files)
    for result in found.unloadable:
        if result.status != Status.SKIPPED:
            raise SetupError(f"{result.id}: {result.message}")
    subjects = [test.subject for test in found.tests.values()]
    for line in coverage.lines(workers.history.environment, subjects, targets.suite_folder()):
        say(line)
    return 0


def _of_captures(paths: list[Path], chosen: dict[str, str]) -> int:
    capture = captures.merged(list(map(captures.read, paths)))
    with pool.started(pool.worker_variables(**chosen)) as workers:
        device = workers.history.environment
    launches = summary.launches(capture)
    missing = summary.missing(launches, device)
    for line in (
        *model.missing_lines(missing),
        *model.left_out_lines(summary.left_out(capture), summary.total(capture)),
    ):
        say(line)
    covered = launches.total() - sum(each.launches for each in missing)
    say(
        f"{device.device} has {len(launches) - len(missing)} of the {len(launches)} (kernel, dtype) pairs, "
        f"which make {covered:,} of {launches.total():,} launches."
    )
    return 0
