"""`npu-qualify search`: draw calls from the argument spaces for a given time, and report each fault once."""

from __future__ import annotations

import argparse
import time
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from op_test_base.cli import options
from op_test_base.cli.run import claimed, reporting
from op_test_base.core.draw import Drawing
from op_test_base.core.errors import SetupError
from op_test_base.core.result import WRONG
from op_test_base.core.vocabulary import Status
from op_test_base.formats import captures, folder
from op_test_base.formats.header import Options
from op_test_base.formats.model import CALLS_SUFFIX
from op_test_base.formats.results import Run
from op_test_base.operators import facts
from op_test_base.report import terminal
from op_test_base.runner.explaining import Explanations
from op_test_base.runner.orders import Listed
from op_test_base.runner.pool import Pool
from op_test_base.runner.session import Session
from op_test_base.tools.search import schedule

_BYTES_FOR_AN_ELEMENT = 400  # on the host, for a gradient's reference and its tolerance
_FOR_THE_REPORTS = 0.02, 0.7  # of the time, and seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_arguments(parser)
    add = parser.add_argument
    add("--seconds", dest="search", type=options.seconds, metavar="N", help="the time for the whole command")
    add(
        "--max-elements",
        dest="elements",
        type=options.whole(1),
        metavar="N",
        help="about the most elements of a tensor (default: 33554432, which is 2^25)",
    )


def main(args: argparse.Namespace) -> int:
    started = time.monotonic() - (time.time() - psutil.Process().create_time())
    if args.level not in (None, "full"):
        raise SetupError(f"a search draws its own calls, and has no level {args.level}")
    if not (args.search or args.resume or args.last_failed):
        raise SetupError("say for how long, with --seconds N")
    with claimed(args) as earlier:
        is_continued = earlier and (args.resume or args.last_failed)
        chosen = options.resolve(
            args,
            earlier.header.options if earlier and is_continued else None,
            earlier.header.files if earlier else {},
        )
        if not chosen.search or (earlier and args.resume and not earlier.header.options.search):
            raise SetupError(
                "the run to resume is no search"
                if args.resume and earlier
                else "say for how long, with --seconds N"
            )
        chosen.level = "full"  # whatever the environment names for other runs
        failed = (
            [result for result in earlier.results if result.status in WRONG]
            if earlier and args.last_failed
            else []
        )
        if args.last_failed:
            if not failed:
                raise SetupError(f"nothing went wrong in {args.out}")
            chosen.only, chosen.shard = sorted(result.id for result in failed), None
        models = [path for path in chosen.paths if path.endswith(CALLS_SUFFIX)]
        shapes = _shapes_by_operator(models)
        seconds = max(
            0.0, chosen.search - (_seconds_spent(earlier, chosen) if earlier and args.resume else 0)
        )
        deadline = started + seconds * (1 - _FOR_THE_REPORTS[0]) - _FOR_THE_REPORTS[1]
        with terminal.Progress() as progress:
            paths = [path for path in chosen.paths if path not in models]
            session = Session(chosen, args.out, earlier if args.resume else None, progress, paths)
            session.choose = lambda tests, workers: _searchable(
                tests, workers, chosen, shapes if models else None
            )
            with reporting(session), session.started() as (workers, tests):
                memory = psutil.virtual_memory().available // (_BYTES_FOR_AN_ELEMENT * workers.size)
                base = Drawing(seed=chosen.seed, elements=min(chosen.elements, memory))
                draws = {result.id: [each.draw for each in result.problems if each.draw] for result in failed}
                explanations = Explanations(chosen.explain, deadline)
                for result in schedule.Schedule(workers, base, deadline, explanations, shapes, draws).results(
                    tests
                ):
                    session.record(result)
                assert session.run
                _close(session.run, args.out, base.elements)
        return terminal.closing(session.run, args.out, "search")


def _shapes_by_operator(paths: Sequence[str]) -> dict[str, list[list[int]]]:
    found: dict[str, list[list[int]]] = defaultdict(list)
    for path in paths:
        for call in captures.read(Path(path)).calls:
            shapes = found[facts.operator_of(call.op.rstrip("_"))]
            shapes += [each.shape for each in call.tensors[:1] if each.size and each.shape not in shapes]
    return found


def _searchable(
    tests: list[Listed], workers: Pool, chosen: Options, operators: Container[str] | None
) -> list[Listed]:
    """Those with a space whose kernels the device has, as many as the time allows."""
    offered = workers.history.environment
    found = [
        test
        for test in tests
        if test.subject.has_space
        and all(
            test.subject.dtype in offered.kernels.get(kernel, ()) or kernel in offered.custom_operators
            for kernel in test.subject.kernels
        )
        and (
            operators is None
            or any(facts.operator_of(kernel) in operators for kernel in test.subject.kernels)
        )
    ]
    if not found:
        raise SetupError("none of these tests has an argument space and kernels that the device registers")
    return schedule.affordable(found, chosen.search * workers.size, chosen.seed)


def _seconds_spent(run: Run, chosen: Options) -> float:
    cards = {(result.machine, result.card) for result in run.results}
    return sum(result.seconds for result in run.results) / max(
        1, chosen.workers * max(1, len(chosen.machines)) or len(cards)
    )


def _close(run: Run, out: Path, elements: int) -> None:
    """The time is up, so a test that it did not reach is no longer one that was planned."""
    calls = [result.calls for result in run.results]
    refused = sum(each.get(Status.REFUSED, 0) + each.get(Status.EXCUSED, 0) for each in calls)
    notes = [
        f"The search drew {sum(sum(each.values()) for each in calls):,} calls in {len(calls)} tests, "
        f"with tensors of up to about {elements:,} elements. The reference could not judge {refused:,}."
    ]
    notes += [f"The time ran out before {run.unfinished} further tests."] * bool(run.unfinished)
    run.header = replace(run.header, planned=len(run.results), notes=[*run.header.notes, *notes])
    folder.save(out, run)
