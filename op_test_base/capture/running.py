"""Run a model under a watcher, and record it, whatever its form."""

from __future__ import annotations

import contextlib
import os
from multiprocessing.connection import Connection

from op_test_base import backend
from op_test_base.capture import catalogue, hooks, saved, script, tracer_lines
from op_test_base.capture.capturing import Request
from op_test_base.capture.catalogue import Form
from op_test_base.capture.drift import SampleWriter
from op_test_base.capture.perturbing import Perturber
from op_test_base.capture.recorder import Recorder
from op_test_base.capture.watcher import Watcher
from op_test_base.core.errors import SetupError, explain
from op_test_base.formats import schema
from op_test_base.formats.captures import Capture
from op_test_base.formats.model import Job, Outline, ScriptFolder


def run(job: Job, watcher: Watcher, kept: ScriptFolder | None = None) -> BaseException | None:
    """Returns what the model raised. Under `model`, a script leaves this process confined to a mirror."""
    source = catalogue.source(job.source, job.working_folder)
    is_confined = job.out and source.form is Form.SCRIPT
    try:
        with (
            script.confined(job, kept) if is_confined else contextlib.nullcontext(),
            script.seeded(),
            hooks.installed(watcher),
            contextlib.closing(watcher),
            watcher.stopper.running(),
        ):
            if source.form is Form.SAVED:
                with watcher.busy():
                    model = saved.load(source, job.shapes)
                watcher.position.enter_program()
                watcher.produced("the output", saved.evaluate(model, model.feed, watcher.position))
            else:
                script.run(job, source.path)
    except (SetupError, KeyboardInterrupt):
        raise
    except BaseException as error:  # a test framework's way to skip, too
        # In a backward pass, Paddle turns a stop into an error of its own.
        is_orderly = watcher.stopper.has_stopped or (isinstance(error, SystemExit) and not error.code)
        return None if is_orderly else error
    return None


def record(request: Request) -> Capture:
    job = request.job
    with contextlib.ExitStack() as stack:
        samples = outline = None
        if job.out and request.on_cpu:
            samples = stack.enter_context(contextlib.closing(SampleWriter(job.cpu_samples)))
            outline = stack.enter_context(job.outline(on_cpu=True).open("w"))
        place = backend.cpu() if request.on_cpu else backend.current()
        recorder = Recorder(place, job.steps, request.with_data, samples)
        error = run(job, recorder, job.kept(on_cpu=True) if request.on_cpu else None)
        if outline and recorder.outliner:
            outline.write(schema.dumps(recorder.outliner.finished(has_failed=bool(error))))
    capture = recorder.capture(os.path.basename(job.source.rstrip("/")))
    capture.error = explain(error) if error else ""
    return capture


def perturbed(request: Request) -> Outline:
    watcher = Perturber(request.perturbation)
    error = run(request.job, watcher)
    assert watcher.outliner
    return watcher.outliner.finished(has_failed=bool(error))


def serve(channel: Connection) -> None:
    """The other end of `capturing.captured`."""
    request: Request = channel.recv()
    try:
        if request.perturbation:
            channel.send(perturbed(request))
        elif request.lines is None:
            channel.send(record(request))
        else:
            tracer_lines.record(request, channel.send)
    except SetupError as error:
        channel.send(error)
