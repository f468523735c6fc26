"""Capture a model in a supervised process, from one that never imports Paddle."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from op_test_base import bootstrap
from op_test_base.capture import catalogue
from op_test_base.capture.catalogue import Form
from op_test_base.core.errors import SetupError
from op_test_base.core.problem import Origin
from op_test_base.formats import captures, files
from op_test_base.formats.captures import Capture, Heading, Recorded
from op_test_base.formats.model import Job, Outline
from op_test_base.supervisor.process import Died
from op_test_base.supervisor.server import START_SECONDS, Server

MOST_ELEMENTS = 1 << 26  # in the tensors of one line of `paddle.api_tracer`
_ENTRY = "op_test_base.capture.running:serve"
_MOST_TRACER_TEXT = 256 * files.MIB


@dataclass
class Request:
    job: Job
    on_cpu: bool = True
    with_data: bool = False
    lines: list[tuple[int, str]] | None = None  # of `paddle.api_tracer`, each with its number
    perturbation: int = 0  # the seed with which the first step is perturbed, in the place of a capture


def captured(request: Request, variables: Mapping[str, str], may_move: bool = False) -> Capture:
    """With `may_move`, a model that fails on the CPU is tried on the device: it may need its kernels."""
    source = catalogue.source(request.job.source, request.job.working_folder)
    if source.form is Form.CALLS:
        return captures.read(source.path)
    counts = _distinct_lines(source.path) if source.form is Form.TRACER_LINES else {}
    with contextlib.closing(Server.start(variables)) as server:
        bootstrap.prepare()
        if source.form is Form.TRACER_LINES:
            return captures.merged(list(_line_by_line(server, request, counts, source.path.name)))
        capture = _whole(server, request)
        if capture.error and may_move and not (other := _whole(server, replace(request, on_cpu=False))).error:
            request.job.cpu_samples.unlink(missing_ok=True)
            return other
        if capture.is_lost:
            raise SetupError(f"{request.job.source} could not be captured: {capture.error}")
        return capture


def perturbed(job: Job, variables: Mapping[str, str], count: int) -> Generator[Outline, None, None]:
    """Of so many runs of the first step on the CPU, each with other rounding. One that dies gives none."""
    with contextlib.closing(Server.start(variables)) as server:
        for seed in range(1, count + 1):
            with contextlib.closing(server.launch(_ENTRY)) as process, contextlib.suppress(Died):
                process.send(Request(job, perturbation=seed))
                yield _checked(process.receive(math.inf))


def _whole(server: Server, request: Request) -> Capture:
    with contextlib.closing(server.launch(_ENTRY)) as process:
        process.send(request)
        try:
            return _checked(process.receive(math.inf))
        except Died as died:
            return Capture(Heading(), error=f"{died}\n{died.death.output}".strip(), is_lost=True)


def _distinct_lines(path: Path) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for number, line in enumerate(files.read_text(path, _MOST_TRACER_TEXT).split("\n"), 1):
        if (text := line.strip()) and not text.startswith("#"):
            found.setdefault(text, []).append(number)
    if not any(text.startswith("paddle.") for text in found):
        raise SetupError(f"{path} is no Python script, no saved model, and has no line of paddle.api_tracer")
    return found


def _line_by_line(
    server: Server, request: Request, counts: dict[str, list[int]], name: str
) -> Iterator[Capture]:
    """Some lines crash Paddle's CPU. That costs the line, and a new process takes the rest."""
    waiting = [(numbers[0], text) for text, numbers in reversed(counts.items())]
    while waiting:
        with contextlib.closing(server.launch(_ENTRY)) as process:
            process.send(replace(request, lines=waiting[::-1]))
            is_alive = True
            while waiting and is_alive:
                number, text = waiting.pop()
                try:
                    capture = _checked(process.receive(START_SECONDS))
                except Died as died:
                    reason = f"Paddle's CPU refuses it: {died}"
                    call = Recorded(text[:200], origin=Origin(line=f"{name}:{number}"), left_out=reason)
                    capture, is_alive = Capture(Heading(source=name), [call]), False
                for call in capture.calls:
                    call.count *= len(counts[text])
                    call.backward_count *= len(counts[text])
                yield capture


def _checked(reply: Any) -> Any:
    if isinstance(reply, SetupError):
        raise reply
    return reply
