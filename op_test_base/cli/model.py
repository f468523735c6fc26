"""`npu-qualify model`: capture a model, replay its calls on a device, and run it there."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from op_test_base import report
from op_test_base.capture import capturing, mirror
from op_test_base.capture.capturing import Request
from op_test_base.capture.catalogue import SUFFIX
from op_test_base.cli import capture, options, run
from op_test_base.core.errors import SetupError
from op_test_base.formats import captures, files, folder, model, schema
from op_test_base.formats.captures import Capture
from op_test_base.formats.header import Options
from op_test_base.formats.model import Comparison, Job, Outline, Summary
from op_test_base.formats.results import Run
from op_test_base.model import summary, whole
from op_test_base.report import model as model_report
from op_test_base.report import terminal
from op_test_base.runner import pool, targets
from op_test_base.runner.orders import Listed
from op_test_base.runner.session import Session
from op_test_base.supervisor import child

_RANDOM_TESTS = "test_random.py"
_SHOWN_OUTPUT = 2000  # bytes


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
        try:
            calls = captures.read(job.calls) if earlier else _captured(job, chosen)
            results, found = _checked(job, chosen, calls, earlier, args.out)
        finally:
            _keep_what_was_written(job)
        status = terminal.closing(results, args.out, "model")
        terminal.say("\n" + "\n".join([*model_report.lines(found), *_of_the_script(job, args.out, status)]))
        return status


def _checked(
    job: Job, chosen: Options, calls: Capture, earlier: Run | None, out: Path
) -> tuple[Run, Summary]:
    """However the session ends, the results so far get their reports."""
    drawn = summary.random_kernels(calls)
    with terminal.Progress() as progress:
        paths = [*chosen.paths, *[str(targets.suite_folder() / _RANDOM_TESTS)] * bool(drawn)]
        session = Session(chosen, out, earlier, progress, paths)
        session.choose = lambda tests, _: [each for each in tests if _is_needed(each, drawn)]
        comparison = Comparison(gaps=["its run as a whole was not held against the CPU's"])
        try:
            session.execute()
            assert session.run
            comparison = _compared(job, chosen, session.run)
        except KeyboardInterrupt:
            if session.run is None:
                raise
        finally:
            if results := session.run:
                found = summary.summary(job, calls, results, comparison)
                results.header.gaps = summary.gaps(found, results) + comparison.gaps
                model.write(found, out)
                folder.save(out, results)
                report.write(results, out)
    assert results
    return results, found


def _is_needed(test: Listed, drawn: set[tuple[str, str]]) -> bool:
    """Of the suite's tests, those of the draws of the model's random kernels."""
    if targets.file_of(test.id) == model.CALLS_NAME:
        return True
    kernels, dtype = test.subject.kernels, test.subject.dtype
    return "::test_output_" in test.id and len(kernels) == 1 and (kernels[0], dtype) in drawn


def _compared(job: Job, chosen: Options, results: Run) -> Comparison:
    device, cpu = (model.read_record(Outline, job.outline(on_cpu)) for on_cpu in (False, True))
    found = model.read_record(Comparison, job.comparison) or Comparison()
    if device and summary.ran_right(results):
        variables = pool.worker_variables(**chosen.variables())
        found = whole.compared(device, cpu, capturing.perturbed(job, variables, whole.PERTURBED_RUNS))
        found.gaps = list(map(job.redacted, found.gaps))
        with files.replacing(job.comparison) as file:
            file.write(schema.dumps(found))
    for path in (job.cpu_samples, *map(job.outline, (False, True))):  # they are the model's own data
        path.unlink(missing_ok=True)
    return found


def _keep_what_was_written(job: Job) -> None:
    for kept in filter(lambda each: each.mirror.exists(), map(job.kept, (False, True))):
        mirror.keep_what_was_written(
            kept.mirror.resolve(), job.working_folder, kept.written, kept.written_elsewhere
        )


def _of_the_script(job: Job, out: Path, status: int) -> Iterator[str]:
    if not (output := job.kept(on_cpu=False).output).exists():
        return
    if status and (end := child.tail(str(output), _SHOWN_OUTPUT).strip()):
        yield "The script's output on the device ends with:"
        yield from (f"    {line}" for line in end.splitlines()[-terminal.SHOWN :])
    yield f"What the script printed and wrote is in {out / model.SCRIPT_FOLDER}"


def _captured(job: Job, chosen: Options) -> Capture:
    for stale in (job.points, job.cpu_samples, job.comparison, *map(job.outline, (False, True))):
        stale.unlink(missing_ok=True)
    terminal.say(f"Capturing {job.source} on the CPU")
    calls = capturing.captured(Request(job), pool.worker_variables(**chosen.variables()), may_move=True)
    if not (calls.calls or calls.error):
        said = f"; its output is in {output}" if (output := job.kept(on_cpu=True).output).exists() else ""
        raise SetupError(f"{job.source} called no operator of Paddle's in this process{said}")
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
