"""Judge each call of a model as it runs on the device, on the very inputs that the device gave it.

An error that came in with the inputs is thereby never the call's own. Judging ends at the first wrong
call, since all that follows works on spoiled values; the model goes on, to show what becomes of it.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any, NoReturn

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import signatures
from op_test_base.backend.tensors import to_host
from op_test_base.backend.trace import Trace
from op_test_base.capture import drift
from op_test_base.capture.invocation import Invocation, Unwritable, dtype_name
from op_test_base.capture.position import StopModel
from op_test_base.capture.watcher import BackwardObserver, Function, ModelCall, Watcher
from op_test_base.core.attempt import Note, Step
from op_test_base.core.call import Call, Observation
from op_test_base.core.errors import explain
from op_test_base.core.launches import Launch
from op_test_base.core.outcome import Outcome, nearest_to_its_limit
from op_test_base.core.problem import Origin, Problem, call_hash
from op_test_base.core.subject import Subject
from op_test_base.core.traits import traits_of
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Mode, Status
from op_test_base.engine import outcomes
from op_test_base.engine.judging import judge_call
from op_test_base.engine.limits import limit_on
from op_test_base.formats import device_file, schema
from op_test_base.formats.model import Job, Point
from op_test_base.model import random_draws
from op_test_base.operators import facts
from op_test_base.oracle.accuracy import Accuracy
from op_test_base.oracle.judge import Failure, compared, judge
from op_test_base.sources.captured import calls, random_operators
from op_test_base.sources.captured.reference import CpuReference, CpuRefusal
from op_test_base.sources.checker import Checker
from op_test_base.supervisor import child

import paddle

_EAGER = Variant(Mode.DYGRAPH)
_RAISED_IN_A_HOOK = "\nAt:\n"  # how pybind11 passes on an error of Python code
_MOST_UNCOLLECTED = 1 << 24  # elements of inputs
_ELEMENTS_PER_SECOND = 1e7  # of a reference, which sets the watchdog's patience
_SECONDS_AFTER_A_PROBLEM = 120.0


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

    def __init__(self, checker: Checker, job: Job, points: IO[str] | None) -> None:
        super().__init__(checker.context.device, job.steps)
        self._checker, self._context, self._result = checker, checker.context, checker.tally.result
        self._points = points
        self._cpu_run = drift.SampleReader(job.cpu_samples)
        self._open_step = contextlib.ExitStack()
        self._count = self._uncollected = 0
        self.was_stopped = False  # in a backward pass, Paddle turns that into an error of its own
        self._backward: _Backward | None = None  # the one that Paddle is working on

    def close(self) -> None:
        self._open_step.close()

    def forward(self, made: ModelCall) -> None:
        self.turn_to(None)
        invocation, origin = made.invocation, self.position.origin(made.tensors)
        this = _Pass(invocation, origin, self._cpu_run.names.next(origin, invocation.op), [])
        this.launches = made.launches
        is_judged = self._begin(this) and not signatures.refusal(invocation.op)
        # The backward pass may be the one call that is wanted.
        if not self._result.problems:
            this.arrays = [to_host(each) for each in made.tensors]
            self._watch(this)
        try:
            with random_draws.cpu_generator_kept(invocation.is_random):
                self.run(made, is_traced=not self._result.problems)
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
        if invocation.is_random and not self._result.problems:
            masks = random_draws.follow_the_cpu(made, this.arrays, outputs)
            outputs = [_array(each) for each in made.outputs[:1]]
            point.own_draw = bool(made.sources) and not masks
        point.drift = self._cpu_run.drift(origin.step, this.name, next(iter(outputs), None))
        self._write(point)
        if made.sources:
            this.wrt = tuple(
                at for at in made.sources if this.arrays and dtypes.is_inexact(this.arrays[at].dtype)
            )
            self.follow(made, _Backward(self, this, masks), in_full=not self._result.problems)
        self._end()

    def opaque(self, name: str, reason: str, function: Function, args: Any, kwargs: Any) -> Any:
        self._lose(f"as the model ran, {name} was not judged, since {reason}")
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
            if not self._result.problems:
                self._watch(following.current)

    def drift_of(self, this: _Pass, upstream: np.ndarray | None) -> float | None:
        return self._cpu_run.drift(self.position.step, f"{this.name} backward", upstream)

    def settle(self, backward: _Backward, gradients: dict[int, Any] | None) -> None:
        """Without `gradients`, which Paddle shows only of a call with one node, the call is made again."""
        this, self._backward = backward.current, None
        point = self._point(this)
        if backward.is_judged and not self._result.problems:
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
        only, this.index = self._context.attempt.only, self._count
        self._count += 1
        if only is not None and this.index > only:
            self._stop()
        if self._result.problems:
            child.allow(_SECONDS_AFTER_A_PROBLEM)
        return only in (None, this.index) and not self._result.problems

    def _end(self) -> None:
        """A crash from here on is in the model's own code, and no fault of the last call."""
        self._open_step.close()
        if not self._result.problems:
            self._context.watchdog.leave_step()
        # A reference is a cycle of few objects and many bytes, which Python would not be quick to collect.
        if self._uncollected > _MOST_UNCOLLECTED:
            self._uncollected = 0
            gc.collect()

    def _watch(self, this: _Pass) -> None:
        step = self._step(this)
        self._uncollected += step.elements
        if device_file.current().limits:
            step = replace(
                step, traits=sorted(traits_of(this.arrays, [], signatures.is_update(this.invocation.op)))
            )
            if limit := limit_on(
                step.traits,
                step.kernels,
                step.dtype,
                operations=lambda: [this.invocation.operation(this.arrays)],
            ):
                self._checker.add(Outcome(Status.LIMITED, f"{this.origin} is beyond a limit: {limit}"))
                self._stop()
        self._open_step.close()
        self._open_step.enter_context(
            self._context.watchdog.taking(step, step.elements / _ELEMENTS_PER_SECOND)
        )

    def _step(self, this: _Pass, variant: Variant | None = _EAGER) -> Step:
        """Before the call has run, its kernel is a guess from its operator."""
        guess = signatures.stem(this.invocation.op) + "_grad" * this.origin.is_backward
        subject = self._subject(this.launches)
        return Step(
            list(subject.kernels) or [guess],
            subject.dtype or next((array.dtype.name for array in this.arrays), None),
            this.invocation.describe(this.arrays),
            call_hash(self._context.name, this.name),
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
        """Raises CpuRefusal."""
        kernels = [each.kernel for each in (*this.launches, *this.forward_launches)]
        accuracy = Accuracy(kernels, calls.coarsest(this.arrays))
        self._checker.add(Outcome(relaxed=tuple(accuracy.reasons)))
        wrt = this.wrt if this.origin.is_backward else ()
        case = calls.case_of(this.invocation, this.arrays, this.updated, wrt, this.upstream)
        self._open_step.close()
        with (
            self._context.watchdog.taking(self._step(this, None)),
            random_draws.cpu_generator_kept(this.invocation.is_random),
        ):
            truth = CpuReference(this.invocation, case, accuracy)
        return calls.call_of(this.invocation, case, truth, this.stated, this.origin)

    def _judge(self, this: _Pass, seen: Observation | None, masks: random_draws.Masks | None = None) -> Point:
        point = self._point(this)
        # What Paddle did on the CPU, or by strides alone, says nothing of the device.
        if not (self.device.own_kernels(this.launches) or self._context.attempt.isolating):
            return point
        with self._own_code(this), _differentiable():
            if not (call := self._call_to_judge(this, masks if seen else None)):
                return point
            outcome = self._made_again(this, call) if seen is None else self._compared(this, call, seen)
        point.wrong, error = self._report(this, outcome), nearest_to_its_limit(outcome.errors)
        eps = float(dtypes.finfo(np.dtype(calls.coarsest([*this.arrays, *filter(None, call.outputs)]))).eps)
        point.error = error[0] * eps if error else float(point.wrong)
        return point

    def _call_to_judge(self, this: _Pass, masks: random_draws.Masks | None) -> Call | None:
        op, free = this.invocation.op, facts.FREE_OUTPUTS.get(signatures.stem(this.invocation.op), ())
        if any(each is not None for at, each in enumerate(this.upstream) if at in free):
            self._lose(f"the gradient of {op} has no single right value")
            return None
        try:
            call = self._call(this)
        except CpuRefusal as refusal:
            self._lose(f"{op} has no reference: {refusal}")
            return None
        if not this.invocation.is_random:
            return call
        loose = masks.held_to(call) if masks else random_operators.loosened(call, this.invocation)
        if loose is None:
            self._lose(f"the gradient of {op} depends on a random draw, and was not judged")
        return loose

    def _compared(self, this: _Pass, call: Call, seen: Observation) -> Outcome:
        shown = call.with_case(call.case, outputs=[]) if call.case.wrt else call
        try:
            errors = judge(shown, seen)
        except Failure as failure:
            first = self._context.failed(self._step(this), failure, self.device.own_kernels(this.launches))
            # The engine tells a gradient kernel's fault from that of a forward one, if it shows again.
            return replace(first, problems=self._made_again(this, call).problems or first.problems)
        return outcomes.passed(compared(shown, seen), errors)

    def _made_again(self, this: _Pass, call: Call) -> Outcome:
        """Apart from the model."""
        subject = replace(self._subject(this.launches), forward=self._subject(this.forward_launches).kernels)
        context = replace(self._context, subject=subject, name=f"{self._context.name} {this.name}")
        return judge_call(call, context, this.index)

    def _raised(self, this: _Pass, error: Exception) -> None:
        """An error that the CPU gives too is the model's own, and the model may be expecting it."""
        self._open_step.close()
        if self._result.problems:
            return
        with self._own_code(this), _apart(), _differentiable():
            try:
                self._call(this)
            except CpuRefusal:
                return
        kernels = self.device.own_kernels(this.launches)[::-1]
        self._report(this, self._context.failed(self._step(this), Failure.raised(error), kernels))
        self._write(replace(self._point(this), wrong=True))

    def _report(self, this: _Pass, outcome: Outcome) -> bool:
        """Returns whether the call was wrong."""
        if outcome.status is Status.PASS:
            self._checker.add(Outcome(Status.PASS, compared=outcome.compared, errors=outcome.errors))
        if not outcome.problems or (problem := outcome.problems[0]).kind is Kind.ERROR:
            return False
        self._checker.add(Outcome.of_problem(problem, nearest_to_its_limit(outcome.errors)))
        self._result.dtype = self._step(this).dtype
        self._open_step.close()
        if self._context.attempt.only is not None:
            self._stop()
        # Spoiled values may yet crash a kernel that is right. The runner then keeps to this problem.
        child.note(Note(problem=problem))
        self.traces_backward = False
        return True

    def _lose(self, reason: str) -> None:
        self._checker.add(Outcome.of_loss(reason))

    @contextlib.contextmanager
    def _own_code(self, this: _Pass) -> Iterator[None]:
        """An error of ours would else reach the model, which may take it for its own, or swallow it."""
        try:
            yield
        except Exception as error:
            text = f"npu-qualify failed as it judged {this.invocation.op} ({this.origin}): {explain(error)}"
            name = call_hash(self._context.name, this.name)
            self._checker.add(Outcome.of_problem(Problem.of_test(Kind.ERROR, [], name, text)))
            self._stop()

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
