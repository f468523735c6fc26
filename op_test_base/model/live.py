"""Judge each call of a model as it runs on the device, on the very inputs that the device gave it.

An error that came in with the inputs is thereby never the call's own. Judging ends at the first wrong
call, since all that follows works on spoiled values; the model goes on, to show what becomes of it.
"""

from __future__ import annotations

import contextlib
import gc
import unittest
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any, NoReturn

import numpy as np

from op_test_base import dtypes
from op_test_base.backend.tensors import to_host
from op_test_base.backend.trace import Trace
from op_test_base.capture import drift, signatures
from op_test_base.capture.invocation import Invocation, Unwritable, dtype_name
from op_test_base.capture.position import StopModel
from op_test_base.capture.watcher import BackwardObserver, Function, ModelCall, Watcher
from op_test_base.core.attempt import Step
from op_test_base.core.call import Call, Observation
from op_test_base.core.errors import first_line
from op_test_base.core.evidence import Evidence
from op_test_base.core.launches import Launch
from op_test_base.core.problem import Origin, Problem, call_hash
from op_test_base.core.subject import Subject
from op_test_base.core.traits import traits_of
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Mode, Status
from op_test_base.engine import admission
from op_test_base.engine.examiner import Examiner
from op_test_base.engine.session import Session, Stop
from op_test_base.formats import device_file, schema
from op_test_base.formats.model import Job, Point
from op_test_base.model import random_draws
from op_test_base.operators import facts
from op_test_base.oracle.accuracy import Accuracy
from op_test_base.oracle.judge import Failure, compared, judge
from op_test_base.sources.captured import calls, random_operators
from op_test_base.sources.captured.reference import CpuReference
from op_test_base.supervisor import child, progress

import paddle

_EAGER = Variant(Mode.DYGRAPH)
_RAISED_IN_A_HOOK = "\nAt:\n"  # how pybind11 passes on an error of Python code
_MOST_UNCOLLECTED = 1 << 24  # elements of inputs
_ELEMENTS_PER_SECOND = 1e7  # of a reference, which sets the watchdog's patience
_SECONDS_AFTER_A_PROBLEM = 120.0

_Verdict = tuple[Problem | None, float | None]  # with the largest error, in units of the tolerance


@dataclass
class _Pass:
    """The forward or the backward pass of one call."""

    invocation: Invocation
    origin: Origin
    name: str  # the same in the run on the CPU
    arrays: list[np.ndarray]
    index: int = 0
    updated: frozenset[int] = frozenset()
    stated: list[str | None] = field(default_factory=list)  # the dtypes of its outputs
    launches: list[Launch] = field(default_factory=list)
    forward_launches: list[Launch] = field(default_factory=list)
    wrt: tuple[int, ...] = ()
    upstream: list[np.ndarray | None] = field(default_factory=list)
    drift: float | None = None


class LiveCheck(Watcher):
    """`points` is None where the runner repeats the model only to find whom one call's failure is due to."""

    def __init__(self, session: Session, job: Job, points: IO[str] | None) -> None:
        super().__init__(session.device, job.steps)
        self._session, self._evidence, self._points = session, session.evidence, points
        self._cpu_run = drift.SampleReader(job.cpu_samples)
        self._watchdog = contextlib.ExitStack()
        self._count = self._uncollected = 0
        self.was_stopped = False  # in a backward pass, Paddle turns that into an error of its own
        self._backward: _Backward | None = None  # the one that Paddle is working on

    def close(self) -> None:
        self._watchdog.close()

    def forward(self, made: ModelCall) -> None:
        self.turn_to(None)
        invocation, origin = made.invocation, self.position.origin(made.tensors)
        this = _Pass(invocation, origin, self._cpu_run.names.next(origin, invocation.op), [])
        this.launches = made.launches
        is_judged = self._begin(this) and not signatures.refusal(invocation.op)
        # The backward pass may be the one call that is wanted.
        if not self._evidence.problems:
            this.arrays = [to_host(each) for each in made.tensors]
            self._watch(this)
        try:
            with random_draws.cpu_generator_kept(invocation.is_random):
                self.run(made, is_traced=not self._evidence.problems)
            outputs = [_array(each) for each in made.outputs]  # an error may show only as the device is read
        except Exception as error:
            self._raised(this, error)
            raise
        this.updated, this.stated = (
            made.updated(),
            [None if each is None else each.dtype.name for each in outputs],
        )
        seen = Observation(outputs, damaged=_overwritten(made, this) if is_judged else [])
        point = self._judge(this, seen) if is_judged else self._point(this)
        masks = None
        if invocation.is_random and not self._evidence.problems:
            masks = random_draws.follow_the_cpu(made, this.arrays, outputs)
            outputs = [_array(each) for each in made.outputs[:1]]
            point.own_draw = bool(made.sources) and not masks
        point.drift = self._cpu_run.drift(origin.step, this.name, next(iter(outputs), None))
        self._write(point)
        if made.sources:
            this.wrt = tuple(
                at for at in made.sources if this.arrays and dtypes.is_inexact(this.arrays[at].dtype)
            )
            self.follow(made, _Backward(self, this, masks), in_full=not self._evidence.problems)
        self._end()

    def opaque(self, name: str, reason: str, function: Function, args: Any, kwargs: Any) -> Any:
        self._evidence.lose(f"as the model ran, {name} was not judged, since {reason}")
        with self.busy():
            return function(*args, **kwargs)

    def backward_began(self, roots: Sequence[Any], loss: float | None) -> None:
        if loss is not None:
            step = self.position.step
            self._write(Point(step, "", "", loss=str(loss), cpu_loss=self._cpu_run.loss(step)))

    def backward_ended(self, error: BaseException | None) -> None:
        if self.was_stopped:
            return
        if self._backward and isinstance(error, Exception) and _RAISED_IN_A_HOOK not in str(error):
            failed, self._backward = self._backward, None
            self._raised(failed.current, error)
        self.turn_to(None)

    def turn_to(self, following: _Backward | None) -> None:
        """Paddle has finished with one call's gradients, and begins the next one's."""
        earlier, self._backward = self._backward, None
        if earlier:
            self.settle(earlier, None)
        self._backward = following
        if following:
            following.is_judged = self._begin(following.current) and following.is_judged
            if not self._evidence.problems:
                self._watch(following.current)

    def drift_of(self, this: _Pass, upstream: np.ndarray | None) -> float | None:
        return self._cpu_run.drift(self.position.step, f"{this.name} backward", upstream)

    def settle(self, backward: _Backward, gradients: dict[int, Any] | None) -> None:
        """Without `gradients`, which Paddle shows only of a call with one node, the call is made again."""
        this, self._backward = backward.current, None
        point = self._point(this)
        if backward.is_judged and not self._evidence.problems:
            seen = gradients and Observation([], {at: _array(gradients[at]) for at in this.wrt})
            with _apart():
                point = self._judge(this, seen or None, backward.masks)
        self._write(point)
        if backward.masks and gradients:
            backward.masks.redo(this.upstream[0], gradients[0])
        backward.release()
        self._end()

    def _begin(self, this: _Pass) -> bool:
        """Give the pass its number. Returns whether it is to be judged."""
        only, this.index = progress.attempt().only, self._count
        self._count += 1
        if only is not None and this.index > only:
            self._stop()
        if self._evidence.problems:
            child.allow(_SECONDS_AFTER_A_PROBLEM)
        return only in (None, this.index) and not self._evidence.problems

    def _end(self) -> None:
        """A crash from here on is in the model's own code, and no fault of the last call."""
        self._watchdog.close()
        if not self._evidence.problems:
            progress.leave_step()
        # A reference is a cycle of few objects and many bytes, which Python would not be quick to collect.
        if self._uncollected > _MOST_UNCOLLECTED:
            self._uncollected = 0
            gc.collect()

    def _watch(self, this: _Pass) -> None:
        step = self._step(this)
        self._uncollected += step.elements
        if device_file.current().limits:
            step.traits = sorted(traits_of(this.arrays, [], signatures.is_update(this.invocation.op)))
            if limit := admission.limit_on(step.traits, step.kernels, step.dtype):
                self._evidence.omit(Status.LIMITED, f"{this.origin} is beyond a limit: {limit}")
                self._stop()
        self._watchdog.close()
        self._watchdog.enter_context(progress.taking(step, step.elements / _ELEMENTS_PER_SECOND))

    def _step(self, this: _Pass, variant: Variant | None = _EAGER) -> Step:
        """Before the call has run, its kernel is a guess from its operator."""
        guess = signatures.stem(this.invocation.op) + "_grad" * this.origin.is_backward
        subject = self._subject(this.launches)
        return Step(
            list(subject.kernels) or [guess],
            subject.dtype or next((array.dtype.name for array in this.arrays), None),
            this.invocation.describe(this.arrays),
            call_hash(self._session.name, this.name),
            variant=variant,
            call=this.index,
            elements=sum(array.size for array in this.arrays),
            origin=this.origin,
        )

    def _subject(self, launches: Sequence[Launch]) -> Subject:
        own = self.device.own_kernels(launches)
        return calls.subject_of(
            [f"{each.kernel} {each.dtype}" for each in launches if each.kernel in own and each.dtype]
        )

    def _point(self, this: _Pass) -> Point:
        fell_back = [
            f"{each.kernel} {each.dtype}"
            for each in this.launches
            if not (
                each.is_on(self.device.backend)
                or each.is_plumbing
                or self.device.has(each.kernel, each.dtype)
            )
        ]
        origin = this.origin
        return Point(
            self.position.step,
            this.invocation.op,
            origin.where,
            origin.is_backward,
            None,
            this.drift,
            fell_back=fell_back,
        )

    def _call(self, this: _Pass) -> Call:
        """Raises what the CPU raises."""
        kernels = [each.kernel for each in (*this.launches, *this.forward_launches)]
        accuracy = Accuracy(kernels, calls.coarsest(this.arrays))
        self._evidence.note_relaxed(accuracy.reasons)
        wrt = this.wrt if this.origin.is_backward else ()
        case = calls.case_of(this.invocation, this.arrays, this.updated, wrt, this.upstream)
        self._watchdog.close()
        with (
            progress.taking(self._step(this, None)),
            random_draws.cpu_generator_kept(this.invocation.is_random),
        ):
            truth = CpuReference(this.invocation, case, accuracy)
        return calls.call_of(this.invocation, case, truth, this.stated, this.origin)

    def _judge(self, this: _Pass, seen: Observation | None, masks: random_draws.Masks | None = None) -> Point:
        point = self._point(this)
        # What Paddle did on the CPU, or by strides alone, says nothing of the device.
        if not (kernels := self.device.own_kernels(this.launches)) and not progress.attempt().isolating:
            return point
        private = facts.FREE_OUTPUTS.get(signatures.stem(this.invocation.op), ())
        if any(each is not None for at, each in enumerate(this.upstream) if at in private):
            self._evidence.lose(f"the gradient of {this.invocation.op} has no single right value")
            return point
        try:
            with _differentiable():
                call: Call | None = self._call(this)
        except Exception as error:
            self._evidence.lose(f"{this.invocation.op} has no reference: {first_line(error)}")
            return point
        if call and this.invocation.is_random:
            call = masks.held_to(call) if masks and seen else random_operators.loosened(call, this.invocation)
        if call is None:
            self._evidence.lose(
                f"the gradient of {this.invocation.op} depends on a random draw, and was not judged"
            )
            return point
        if seen is None:
            problem, units = self._examined(this, call)
        else:
            problem, units = self._compared(this, call, seen, kernels)
        point.wrong = self._report(this, problem)
        eps = float(dtypes.finfo(np.dtype(calls.coarsest([*this.arrays, *filter(None, call.outputs)]))).eps)
        point.error = float(point.wrong) if units is None else units * eps
        return point

    def _compared(self, this: _Pass, call: Call, seen: Observation, kernels: list[str]) -> _Verdict:
        shown = replace(call, outputs=[]) if call.case.wrt else call
        try:
            with _differentiable():
                errors = judge(shown, seen)
        except Failure as wrong:
            # The engine tells a gradient kernel's fault from that of a forward one, if it shows again.
            problem = self._examined(this, call)[0] or self._session.problem(self._step(this), wrong, kernels)
            return problem, wrong.units[0] if wrong.units else None
        self._session.credit(compared(shown, seen), errors)
        return None, max((units for units, _ in errors), default=None)

    def _examined(self, this: _Pass, call: Call) -> _Verdict:
        """Make the call again, apart from the model."""
        evidence, subject = Evidence(samples=this.index), self._subject(this.launches)
        forward = self._subject(this.forward_launches).kernels
        session = Session(self.device, subject, evidence, f"{self._session.name} {this.name}", forward)
        with _differentiable(), contextlib.suppress(Stop, unittest.SkipTest):
            Examiner(session).examine([call])
        if evidence.compared:
            self._session.credit(evidence.compared, [])
        return next(iter(evidence.problems), None), evidence.units

    def _raised(self, this: _Pass, error: Exception) -> None:
        """An error that the CPU gives too is the model's own, and the model may be expecting it."""
        self._watchdog.close()
        if self._evidence.problems:
            return
        try:
            with _apart(), _differentiable():
                self._call(this)
        except Exception:
            return
        kernels = self.device.own_kernels(this.launches)[::-1]
        self._report(this, self._session.problem(self._step(this), Failure.raised(error), kernels))
        self._write(replace(self._point(this), wrong=True))

    def _report(self, this: _Pass, problem: Problem | None) -> bool:
        if problem is None or problem.kind == Kind.ERROR:
            return False
        self._evidence.add(problem)
        self._evidence.dtype = self._step(this).dtype
        self._watchdog.close()
        if progress.attempt().only is not None:
            self._stop()
        # Spoiled values may yet crash a kernel that is right. The runner then keeps to this problem.
        child.note({"problem": problem})
        self.traces_backward = False
        return True

    def _stop(self) -> NoReturn:
        self.was_stopped = True
        raise StopModel

    def _write(self, point: Point) -> None:
        if self._points:
            print(schema.dumps(point), file=self._points, flush=True)


class _Backward(BackwardObserver):
    def __init__(self, live: LiveCheck, forward: _Pass, masks: random_draws.Masks | None) -> None:
        self._live, self.masks, self._is_open = live, masks, False
        self.is_judged = bool(forward.wrt) and not signatures.refusal(forward.invocation.op)
        origin = replace(forward.origin, is_backward=True)
        self.current = replace(forward, origin=origin, launches=[], forward_launches=forward.launches)

    def receive(self, output: int, upstream: Any) -> None:
        this, array = self.current, _array(upstream)
        if not self._is_open:
            this.upstream, this.launches = [None] * len(this.stated), []
            this.drift = self._live.drift_of(this, array)
            self._live.turn_to(self)
            self._is_open = True
        this.upstream[output] = array

    def launched(self, launches: list[Launch]) -> None:
        self.current.launches += launches

    def returned(self, gradients: dict[int, Any]) -> None:
        if self._is_open:
            self._live.settle(self, gradients)

    def release(self) -> None:
        """The graph may outlive the step. A second backward pass through it is not judged."""
        self.current.upstream, self._is_open, self.is_judged, self.masks = [], False, False, None
        self.current.arrays = [
            np.broadcast_to(np.zeros((), each.dtype), each.shape) for each in self.current.arrays
        ]


_apart = partial(Trace, is_on=False)  # keeps the launches of the reference out of the model's trace


@contextlib.contextmanager
def _differentiable() -> Iterator[None]:
    """A backward pass and an optimizer's step run with gradients off."""
    with paddle.set_grad_enabled(True):
        yield


def _array(tensor: Any) -> np.ndarray | None:
    try:
        return (
            to_host(tensor) if tensor is not None and tensor.is_dense() and dtype_name(tensor.dtype) else None
        )
    except Unwritable:
        return None


def _overwritten(made: ModelCall, this: _Pass) -> list[str]:
    """A gradient kernel that reads such an input later would be blamed for it."""
    if this.updated or not this.launches:
        return []
    return [
        f"input {at}"
        for at, (tensor, array) in enumerate(zip(made.tensors, this.arrays))
        if not np.array_equal(np.ravel(to_host(tensor)).view(np.uint8), np.ravel(array).view(np.uint8))
    ]
