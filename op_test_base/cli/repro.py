"""`npu-qualify repro`: a small script that shows one failure."""

from __future__ import annotations

import argparse
import ast
import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from op_test_base.cli import options
from op_test_base.core import settings
from op_test_base.core.draw import Draw, Drawing
from op_test_base.core.errors import SetupError
from op_test_base.core.findings import Probe
from op_test_base.core.problem import FINGERPRINT
from op_test_base.core.vocabulary import Status
from op_test_base.formats import files, folder, results, schema
from op_test_base.formats.header import Header, Options
from op_test_base.report.terminal import say
from op_test_base.runner import pool, targets
from op_test_base.supervisor import patience

_HAS_OPENED = b"The device is open."  # as the script says it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("id", metavar="ID", help="a failing test, file.py::Class::method, or a fingerprint alone")
    add("fingerprint", nargs="?", metavar="FINGERPRINT", help="which of its failures (default: the first)")
    add(
        "--results",
        type=Path,
        default=Path(folder.DEFAULT),
        metavar="DIR",
        help="the run that has the fingerprint",
    )
    add("--draw", metavar="JSON", help="the call to make, as the report of a search gives it")
    add("--device", metavar="D", help="as for run")
    add("--seed", type=options.whole(0), help="the seed of the run that failed")
    add("--level", choices=settings.LEVELS, help="the level of the run that failed")
    add("--device-file", metavar="FILE", help="as for run")
    add("--dtype", choices=options.REPLAY_DTYPES, help="as for run")
    add("--timeout", type=options.seconds, default=120, metavar="S", help="give up on a hang (default 120)")
    add("--out", type=Path, metavar="FILE", help="default: repro_<class>_<method>.py")


def main(args: argparse.Namespace) -> int:
    chosen, wanted, draw = _request(args)
    path, *names = chosen.paths[0].split("::")
    if len(names) != 2:
        raise SetupError(f"{args.id} is not one test; write file.py::Class::method")
    out = args.out or Path(re.sub(r"\W", "_", f"repro_{names[0]}_{names[1]}") + ".py")
    if os.path.lexists(out):
        raise SetupError(f"{out} exists; remove it or choose another name with --out")
    scripts = _scripts(chosen, None if draw else wanted, draw)
    if not scripts:
        say(f"No call of this test fails{' in that way' * bool(wanted)} with this device, level and seed.")
        return 1
    # What a kernel leaves unwritten in a very small call may be right by chance, so the whole call is next.
    for text in dict.fromkeys([scripts[-1], scripts[0]]):
        with files.replacing(out) as file:
            file.write(text)
        failure = ast.get_docstring(ast.parse(text)) or ""
        if does_fail := _fails(out, failure, args.timeout):
            break
    say(failure)
    if not does_fail:
        say(f"Wrote {out}, but it passes: this fault shows only in a check that needs npu-qualify.")
        return 1
    say(f"Wrote {out}, and saw it fail.")
    if (device := settings.device()) and device.name == "sim":
        load = "from op_test_base import OpTest; import runpy, sys; runpy.run_path(sys.argv[1])"
        say(f"On the simulated NPU: {settings.DEVICE}=sim {shlex.join(['python', '-c', load, str(out)])}")
    return 0


def _fails(script: Path, failure: str, seconds: float) -> bool:
    """A script that did not get the card, which the workers have only just left, has shown nothing."""
    for _ in patience.tries(seconds):
        try:
            done = subprocess.run([sys.executable, script], capture_output=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            return True
        if _HAS_OPENED in done.stdout:
            error = re.search(
                r"^Traceback .*^(\w+Error)\b(.*)", done.stderr.decode(errors="replace"), re.M | re.S
            )
            if error and error[1] != "AssertionError" and error[1] not in failure:
                raise SetupError(f"wrote {script}, but it ends in another error: {error[1]}{error[2][:1000]}")
            return bool(done.returncode)
    last_words = done.stderr.decode(errors="replace")[-1000:]
    raise SetupError(f"wrote {script}, but it ends before it has opened the device:\n{last_words}")


def _request(args: argparse.Namespace) -> tuple[Options, str | None, Draw | None]:
    """A fingerprint alone takes its test and its settings from the run that reported it."""
    args.resume, wanted = False, args.fingerprint
    if wanted and not FINGERPRINT.fullmatch(wanted):
        raise SetupError(f"{wanted!r} is not a fingerprint; the report and results.jsonl give them")
    if not FINGERPRINT.fullmatch(args.id):
        run = results.Run(Header())
        with contextlib.suppress(SetupError):  # it only helps to find the file, and what a search drew
            run = results.read(args.results)
        args.paths = [args.id]
        return options.resolve(args, None, run.header.files), wanted, _given(args.draw) or _drawn(run, wanted)
    run = results.read(args.results)
    args.paths = [result.id for result in run.results if args.id in result.fingerprints][:1]
    if not args.paths:
        raise SetupError(f"no failure in {args.results} has the fingerprint {args.id}")
    return (
        options.resolve(args, replace(run.header.options, machines=[], model=None), run.header.files),
        args.id,
        _drawn(run, args.id),
    )


def _given(text: str | None) -> Draw | None:
    try:
        return schema.loads(Draw, text) if text else None
    except ValueError as error:
        raise SetupError(f"--draw is not a draw as a report gives it: {error}") from None


def _drawn(run: results.Run, fingerprint: str | None) -> Draw | None:
    """A failure that a search found is not among its test's own calls."""
    problems = (
        (problem for result in run.results for problem in result.problems)
        if run.header.options.search
        else ()
    )
    return next((problem.draw for problem in problems if problem.fingerprint == fingerprint), None)


def _scripts(chosen: Options, wanted: str | None, draw: Draw | None) -> list[str]:
    """Largest first. The test is run as under `run`, so its first problem is the one in the report."""
    with pool.started(pool.worker_variables(**chosen.variables()), 1, timeout=chosen.timeout) as workers:
        found = workers.collect(targets.find(chosen.paths))
        for result in found.unloadable:
            raise SetupError(f"{result.id}: {result.message}")
        workers.probe(probe for probe in Probe if probe is not Probe.COLLECTIVES)
        (test,) = found.tests.values()
        drawing = Drawing([draw]) if draw else None
        (result,) = workers.each(lambda slot: workers.recovery(slot, test, drawing=drawing).result())
        if result.status == Status.UNSUPPORTED:
            raise SetupError(f"unsupported: {result.message}")
        if not (
            problem := next((each for each in result.problems if wanted in (None, each.fingerprint)), None)
        ):
            return []
        with tempfile.TemporaryDirectory() as scratch:
            request = "op_test_base.tools.repro.shrink:write"
            (reply,) = workers.each(
                lambda slot: workers.recovery(slot, test, drawing=drawing).perform(
                    request, schema.dumps([problem, scratch])
                )
            )
            if not (drafts := sorted(Path(scratch).glob("*.py"))):
                raise SetupError(
                    f"the script could not be written: the process {reply.death and reply.death.how}"
                )
            return [draft.read_text("utf-8") for draft in drafts]
