"""`npu-qualify model`: capture a model, replay its calls on a device, and run it there."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace

from op_test_base import report
from op_test_base.capture import capturing
from op_test_base.capture.capturing import Request
from op_test_base.capture.catalogue import SUFFIX
from op_test_base.cli import capture, options, run
from op_test_base.core.errors import SetupError
from op_test_base.formats import captures, folder, model
from op_test_base.formats.captures import Capture
from op_test_base.formats.header import Options
from op_test_base.formats.model import Job
from op_test_base.model import summary
from op_test_base.report import model as model_report
from op_test_base.report import terminal
from op_test_base.runner import pool
from op_test_base.runner.session import Session


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SOURCE", help=capture.SOURCE_HELP)
    capture.add_model_arguments(parser)
    selecting = ("paths", "--kernel", "-k", "--level", "--shard", "--last-failed")
    options.add_arguments(parser, without=(*selecting, "--dtype", "--fluid", "--machine"))


def main(args: argparse.Namespace) -> int:
    with run.claimed(args) as earlier:
        if args.source:
            args.model = replace(capture.job_of(args.source, args), out=os.path.abspath(args.out))
        chosen = options.resolve(args, earlier.header.options if earlier else None, {})
        if not (job := chosen.model):
            raise SetupError(f"name a model: {capture.SOURCE_HELP}")
        chosen.paths = [str(job.calls)]
        calls = captures.read(job.calls) if earlier else _captured(job, chosen)
        with terminal.Progress() as progress:
            session = Session(chosen, args.out, earlier, progress)
            try:
                session.execute()
            except KeyboardInterrupt:
                if session.run is None:
                    raise
            finally:
                if results := session.run:
                    found = summary.summary(job, calls, results)
                    results.header.gaps = summary.gaps(found, results)
                    model.write(found, args.out)
                    folder.save(args.out, results)
                    report.write(results, args.out)
                    if not results.unfinished:  # they are the model's own data
                        job.cpu_samples.unlink(missing_ok=True)
        assert results
        status = terminal.closing(results, args.out, "model")
        terminal.say("\n" + "\n".join(model_report.lines(found)))
        return status


def _captured(job: Job, chosen: Options) -> Capture:
    for stale in (job.points, job.cpu_samples):
        stale.unlink(missing_ok=True)
    terminal.say(f"Capturing {job.source} on the CPU")
    calls = capturing.captured(Request(job), pool.worker_variables(**chosen.variables()), may_move=True)
    if not (calls.calls or calls.error):
        raise SetupError(f"{job.source} called no operator of Paddle's in this process")
    if calls.error:
        terminal.say(
            f"It fails on the CPU, so only its calls up to there are replayed: {calls.error.splitlines()[0]}"
        )
    elif calls.heading.device != "cpu" and not job.source.endswith(SUFFIX):
        terminal.say(
            "It fails on the CPU, so it was captured on the device, and has no run to be held against."
        )
    captures.write(calls, job.calls)
    return calls
