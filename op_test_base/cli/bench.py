"""`npu-qualify bench`: time the calls of tests, of a capture or of a workload."""

from __future__ import annotations

import argparse

from op_test_base.cli import options, run
from op_test_base.core.errors import SetupError
from op_test_base.formats import timings
from op_test_base.report import terminal
from op_test_base.runner.session import Session
from op_test_base.tools.bench import reports
from op_test_base.tools.bench.schedule import Schedule
from op_test_base.tools.bench.summary import Summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_arguments(parser, without=("-n", "--level", "--known-failures", "--fluid", "--last-failed"))


def main(args: argparse.Namespace) -> int:
    with run.claimed(args) as earlier:
        resumed = earlier if args.resume else None
        if resumed and not resumed.header.options.timed:
            raise SetupError(f"cannot resume: the results in {args.out} are not of `bench`")
        stored = resumed.header.options if resumed else None
        chosen = options.resolve(args, stored, earlier.header.files if earlier else {})
        run.require_capture_for_dtype(chosen)
        chosen.timed, chosen.level = True, "full"
        with terminal.Progress() as progress:
            session = Session(chosen, args.out, resumed, progress)
            schedule = Schedule(
                session, timings.read(args.out) if resumed and timings.is_at(args.out) else None
            )
            try:
                schedule.execute()
            except KeyboardInterrupt:
                if not schedule.bench:
                    raise
        assert schedule.bench and session.run
        summary = Summary(schedule.bench, session.run)
        reports.write(summary, args.out)
        return reports.closing(summary, args.out)
