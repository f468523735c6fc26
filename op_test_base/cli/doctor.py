"""`npu-qualify doctor`: what a worker finds when it starts, and what the probes say."""

from __future__ import annotations

import argparse
import shlex
import textwrap

from op_test_base.cli.options import DEVICE_HELP
from op_test_base.core import settings
from op_test_base.core.errors import SetupError
from op_test_base.core.findings import Probe
from op_test_base.formats.header import Header
from op_test_base.report import helpers
from op_test_base.report.environment import device_warning, environment_rows
from op_test_base.report.terminal import say
from op_test_base.runner import pool
from op_test_base.sim import build


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help=DEVICE_HELP)


def main(args: argparse.Namespace) -> int:
    """1 if a probe finds something wrong. What is only missing costs checks, and is no failure."""
    with pool.started(
        pool.worker_variables(**{settings.DEVICE: args.device} if args.device else {})
    ) as workers:
        workers.probe(Probe)
    environment, findings = workers.history.environment, workers.history.findings
    header = Header(device=str(settings.device() or environment.device), environment=environment)
    try:
        compiler = shlex.join(build.compiler())
    except SetupError:
        compiler = "none found; only --device sim needs one"
    # Without one that most tests need, a worker refuses to start, and names it.
    absent = ", ".join(environment.missing_internals)
    internals = f"missing, so that some tests will go wrong: {absent}" if absent else "all present"
    for name, value in [
        *environment_rows(header),
        *[("Plugin folder", environment.plugin_root)] * bool(environment.plugin_root),
        ("C++ compiler", compiler),
        ("Paddle internals", internals),
    ]:
        say(f"{name:18}{value}")
    say()
    found = {finding.probe: finding for finding in findings}
    for probe in Probe:
        finding = found.get(probe)
        say(
            f"{probe.title:30}{'not tried' if not finding else 'right' if finding.is_sound else finding.loss}"
        )
        if finding and finding.problem:
            say(textwrap.indent(finding.problem.describe(environment.device, None), "    "))
    if lacking := list(helpers.lines(environment)) if environment.device_type != "cpu" else []:
        say("\nHelper kernels to write, the most useful first, and what each would unlock:")
        say(textwrap.indent("\n".join(lacking), "    "))
    if warning := device_warning(header):
        say(f"\n{warning}")
    return int(any(finding.problem for finding in findings))
