"""`npu-qualify doctor`: what a worker finds when it starts."""

from __future__ import annotations

import argparse
import shlex

from op_test_base.records import settings
from op_test_base.records.errors import SetupError
from op_test_base.records.results import Header
from op_test_base.report import terminal as display
from op_test_base.report.verdict import device_warning, environment_rows
from op_test_base.runner import pool
from op_test_base.runner.job import Job
from op_test_base.runner.options import DEVICE_HELP
from op_test_base.sim import build


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help=DEVICE_HELP)


def main(args: argparse.Namespace) -> int:
    chosen = {settings.DEVICE: args.device} if args.device else {}
    environment = pool.collect(Job(variables=pool.worker_variables(**chosen))).environment
    header = Header(device=str(settings.device() or environment["device"]), environment=environment)
    try:
        compiler = shlex.join(build.compiler())
    except SetupError:
        compiler = "none found; only --device sim needs one"
    # Without one that most tests need, a worker refuses to start, and names it.
    absent = ", ".join(environment["missing_internals"])
    internals = f"missing, so that some tests will go wrong: {absent}" if absent else "all present"
    rows = [*environment_rows(header), ("C++ compiler", compiler), ("Paddle internals", internals)]
    for name, value in rows:
        display.say(f"{name:18}{value}")
    if warning := device_warning(header):
        display.say(f"\n{warning}")
    return 0
