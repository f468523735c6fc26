"""Run a model under a watcher, and record it, whatever its form."""

from __future__ import annotations

import contextlib
import os
import random
import runpy
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from unittest import mock

import numpy as np

from op_test_base import backend
from op_test_base.capture import catalogue, hooks, saved, tracer_lines
from op_test_base.capture.capturing import Request
from op_test_base.capture.catalogue import Form
from op_test_base.capture.drift import SampleWriter
from op_test_base.capture.position import StopModel
from op_test_base.capture.recorder import Recorder
from op_test_base.capture.watcher import Watcher
from op_test_base.core import settings
from op_test_base.core.errors import SetupError, explain
from op_test_base.formats.captures import Capture
from op_test_base.formats.model import Job

import paddle


def run(job: Job, watcher: Watcher) -> BaseException | None:
    """Returns what the model raised."""
    source = catalogue.source(job.source, job.working_folder)
    try:
        with _entered(job), hooks.installed(watcher):
            if source.form is Form.SAVED:
                with watcher.busy():
                    model = saved.load(source, job.shapes)
                watcher.position.is_static = True
                saved.evaluate(model, model.feed, watcher.position)
            else:
                sys.path.insert(0, str(source.path.resolve().parent))
                runpy.run_path(str(source.path), run_name="__main__")
    except StopModel:
        pass
    except SystemExit as error:
        return error if error.code else None
    except (SetupError, KeyboardInterrupt):
        raise
    except BaseException as error:  # a test framework's way to skip, too
        return error
    return None


def record(request: Request) -> Capture:
    job = request.job
    with contextlib.ExitStack() as stack:
        samples = None
        if job.out and request.on_cpu:
            samples = stack.enter_context(contextlib.closing(SampleWriter(job.cpu_samples)))
        place = backend.cpu() if request.on_cpu else backend.current()
        recorder = Recorder(place, job.steps, request.with_data, samples)
        error = run(job, recorder)
    capture = recorder.capture(os.path.basename(job.source.rstrip("/")))
    capture.error = explain(error) if error else ""
    return capture


def serve(channel: Connection) -> None:
    """The other end of `capturing.captured`."""
    request: Request = channel.recv()
    try:
        if request.lines is None:
            channel.send(record(request))
        else:
            tracer_lines.record(request, channel.send)
    except SetupError as error:
        channel.send(error)


@contextlib.contextmanager
def _entered(job: Job) -> Iterator[None]:
    """Every run of the model starts from the same random state, whether or not it sets one."""
    seed, make = settings.seed(), np.random.default_rng
    seeds = np.random.SeedSequence(seed)
    for set_seed in (random.seed, np.random.seed, paddle.seed):
        set_seed(seed)  # type: ignore[operator]
    before = os.getcwd()
    os.chdir(job.working_folder or before)
    try:
        with (
            mock.patch.multiple(sys, argv=[job.source, *job.arguments], path=list(sys.path)),
            mock.patch.object(
                np.random, "default_rng", lambda seed=None: make(seeds.spawn(1)[0] if seed is None else seed)
            ),
        ):
            yield
    finally:
        os.chdir(before)
