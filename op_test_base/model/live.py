"""Judge all that a model launches, as it runs on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np

from op_test_base.backend import internals, signatures
from op_test_base.backend.tensors import to_host
from op_test_base.backend.trace import RunningTrace
from op_test_base.capture import drift
from op_test_base.capture.drift import on_host
from op_test_base.capture.invocation import Invocation
from op_test_base.capture.saved import Model
from op_test_base.capture.watcher import BackwardRequest, Function, ModelCall, Watcher
from op_test_base.core.call import Observation
from op_test_base.core.launches import Launch
from op_test_base.core.outcome import Outcome
from op_test_base.core.vocabulary import Mode
from op_test_base.formats.model import Job, Point
from op_test_base.model import deployed, gradient_sums, properties, random_draws
from op_test_base.model.gradient_flow import GradientFlow
from op_test_base.model.judge import Judge, Pass
from op_test_base.model.ledger import Ledger
from op_test_base.model.walks import Walks
from op_test_base.operators import facts
from op_test_base.sources.checker import Checker

import paddle


class LiveCheck(Watcher):
    """`points` is None where the runner repeats the model only to find whom one call's failure is due to."""

    def __init__(self, checker: Checker, job: Job, trace: RunningTrace, points: IO[str] | None) -> None:
        super().__init__(checker.context.device, job.steps, is_outlined=True)
        self.has_own_draws = False  # in the first step
        self._is_isolating, self._cpu_run = (
            checker.context.attempt.isolating,
            drift.SampleReader(job.cpu_samples),
        )
        self._ledger = Ledger(self.device, trace, self.position, points)
        self._judge = Judge(checker, self._ledger, self.stopper)
        self._under_way = Walks(self, self._judge, self._ledger)
        self._flow = GradientFlow(self, self._under_way, self._cpu_run)

    def close(self) -> None:
        with self.lock:
            if not self.stopper.has_stopped:  # else other threads may have gone on, unwatched
                self._ledger.sweep()
            self._judge.leave()

    def step_ended(self) -> None:
        self._under_way.interrupt()

    def forward(self, made: ModelCall) -> None:
        self._under_way.interrupt()
        this = self._pass(made.invocation, list(map(to_host, made.tensors)), made)
        this.has_views = not all(each.is_contiguous() for each in made.tensors)
        this.draw = random_draws.draw_of(made, list(this.arrays), self.device)
        originals = made.tensors
        subgraph, tapped = self._flow.tap_inputs(made, this)
        if tapped:
            made.tensors, made.args, made.kwargs = _replaced([originals, made.args, made.kwargs], tapped)
        self._judge.begin(this)
        try:
            with random_draws.generators_kept(bool(this.draw), of_the_device=False):
                self.run(made, is_traced=True)
            outputs = list(map(on_host, made.outputs))  # an error may show only as the device is read
        except Exception as error:
            self._judge.raised(replace(this, launches=made.launches), error)
            self._judge.leave()
            raise
        this.launches = made.launches + self._unlogged(made)
        this.updated, this.stated = (
            made.updated(),
            [None if each is None else each.dtype.name for each in outputs],
        )
        point = self._settle(this, made, outputs)
        if this.draw:
            this.draw.follow_the_cpu(made, outputs)
            self._ledger.skip()
            outputs, point.own_draw = list(map(on_host, made.outputs[:1])), this.draw.is_own
            self.has_own_draws |= this.draw.is_own and this.origin.step == 1
        point.drift = self._cpu_run.drift(this.origin.step, this.name, next(iter(outputs), None))
        self._ledger.write(point)
        if tapped:
            self._flow.follow(subgraph, made.differentiable_outputs(self._passed_on(made, tapped)))
            made.result = _replaced(
                made.result, {id(tapped[id(each)]): each for each in originals if id(each) in tapped}
            )
        self._end()

    def traced(self, act: Callable[[], Any], launches: list[Launch], modes: Sequence[Mode] = ()) -> Any:
        self._under_way.interrupt()
        try:
            return act()
        finally:
            launches += self._ledger.take()

    def opaque(self, name: str, reason: str, function: Function, args: Any, kwargs: Any) -> Any:
        launches: list[Launch] = []
        with self.busy():
            self._flow.note_unwatched_use([args, list(kwargs.values())])
            moved = args[0] if name == "coalesce_tensor" and ("copy_data", True) in _pairs(args) else []
            this = self._pass(
                Invocation(name, [{"tensor": at} for at in range(len(moved))], {}), list(map(to_host, moved))
            )
            self._judge.begin(this)
            try:
                result = self.traced(partial(function, *args, **kwargs), launches)
            except Exception:
                self._ledger.leave_unjudged(launches, reason)
                self._judge.leave()
                raise
            if not launches:
                self._ledger.note_missing(launches := self.unseen_launch(name, args))
            if moved:
                self._settle_by(
                    replace(this, launches=launches),
                    lambda: properties.kept(this.arrays, list(map(to_host, moved))),
                )
            else:
                self._ledger.leave_unjudged(launches, reason)
            self._end()
        return result

    def predict(self, model: Model, act: Callable[[], list[Any]], launches: list[Launch]) -> None:
        operands = [{"tensor": at} for at in range(len(model.feed))]
        this = self._pass(Invocation("program", operands, {}), list(model.feed.values()))
        this.likely_kernels, this.mode = [], Mode.LEGACY if model.is_legacy else Mode.STATIC
        self._judge.begin(this)
        this.launches = launches
        try:
            with random_draws.generators_kept(True):
                seen = Observation(self.traced(act, launches))
        except Exception as error:
            self._settle_by(this, partial(deployed.raised, error))
            self._judge.leave()
            raise

        if model.is_random:
            others = (each for each in launches if each.kernel not in self._judge.judged_kernels)
            self._ledger.leave_unjudged(
                others, "only a whole program launches it, which draws random numbers"
            )
        else:
            self._settle_by(this, partial(deployed.judged, model, seen, launches))
        self._end()

    def differentiate(self, request: BackwardRequest) -> Any:
        result = self._flow.differentiate(request)
        self._end()
        return result

    def python_layer(self, function: Function, args: Any, kwargs: Any) -> Any:
        if not paddle.is_grad_enabled():
            return function(*args, **kwargs)
        return self._flow.python_layer(partial(function, *args, **kwargs), [args[1:], list(kwargs.values())])

    def python_backward(self, function: Function, args: Any, kwargs: Any) -> Any:
        return self._flow.python_backward(partial(function, *args, **kwargs), args[1:])

    def register_hook(self, function: Function, args: Any, kwargs: Any) -> Any:
        return self._flow.register_hook(args[0], partial(function, *args, **kwargs))

    def clear_gradient(self, function: Function, args: Any, kwargs: Any) -> Any:
        """Paddle fills it with a kernel of the device, and does not log that."""
        with self.busy():
            self._under_way.interrupt()
            self._flow.cleared(tensor := args[0])
            origin = self.position.origin([tensor])
            held = internals.autograd.stored_gradient(tensor)
            if held is None or not held.is_dense() or not held.place.is_custom_place() or 0 in held.shape:
                return function(*args, **kwargs)
            if (like := on_host(held, with_values=False)) is None:
                return function(*args, **kwargs)
            this = replace(gradient_sums.pass_of([like], origin, f"cleared {origin.where}"), origin=origin)
            self._judge.begin(this)
            result = function(*args, **kwargs)
            if (got := on_host(held)) is not None:
                this.launches = [Launch(facts.FILLS_A_GRADIENT, got.dtype.name, self.device.backend)]
                self._settle_by(this, partial(gradient_sums.held_to, [like], got))
            self._end()
        return result

    def backward_began(self, roots: Sequence[Any], loss: float | None) -> None:
        if loss is not None:
            step = self.position.step
            self._ledger.write(Point(step, "", "", loss=str(loss), cpu_loss=self._cpu_run.loss(step)))

    def _pass(self, invocation: Invocation, arrays: list[np.ndarray], made: ModelCall | None = None) -> Pass:
        origin = made.origin if made else self.position.origin()
        name = self._cpu_run.names.next(origin, invocation.op) if made else f"{invocation.op} {origin.where}"
        return Pass(invocation, origin, name, arrays)

    def _settle(self, this: Pass, made: ModelCall, outputs: list[Any]) -> Point:
        stem = signatures.stem(this.invocation.op)
        if on_the_cpu := self._sent_to_the_cpu(made):
            self._ledger.list_unjudged(on_the_cpu, "it ran on the CPU, though the device has the kernel")
        if check := properties.OF_OUTPUTS.get(stem):
            return self._judge.settle_by(this, partial(check, this.invocation, this.arrays, outputs))
        return self._judge.settle(this, Observation(outputs, damaged=_overwritten(made, this)))

    def _settle_by(self, this: Pass, check: Callable[[], Outcome]) -> None:
        self._ledger.write(self._judge.settle_by(this, check))

    def _end(self) -> None:
        self._judge.leave()
        if self._under_way.walks:
            self._under_way.resume()
        else:
            self._judge.stop_after_the_wanted()

    def _sent_to_the_cpu(self, made: ModelCall) -> list[Launch]:
        """As Paddle's black list does."""
        if self.device.is_cpu or self._is_isolating or self._ledger.own(made.launches) or not made.tensors:
            return []
        offered = (each for each in made.launches if self.device.has(each.kernel, each.dtype))
        found = [
            each for each in offered if not (each.is_on(self.device.backend) or each.is_plumbing or each.view)
        ]
        return found if found and all(each.place.is_custom_place() for each in made.tensors) else []

    def _unlogged(self, made: ModelCall) -> list[Launch]:
        """Paddle closes the gaps of a view before any kernel sees it, and not always says so."""
        views = [each for each in made.tensors if not each.is_contiguous() and each.place.is_custom_place()]
        if not views or any(each.kernel == facts.GATHERS_VIEWS for each in made.launches):
            return []
        is_gathered = made.invocation.op == signatures.CONTIGUOUS or any(
            not each.view for each in made.launches
        )
        dtype = internals.tensors.dtype_name(views[0].dtype)
        return [Launch(facts.GATHERS_VIEWS, dtype, self.device.backend)] * is_gathered

    def _passed_on(self, made: ModelCall, tapped: dict[int, Any]) -> set[int]:
        """The nodes of the inputs. One that the call has overwritten has the call's own by now."""
        overwritten = (
            {id(each) for each in made.outputs} if signatures.is_in_place(made.invocation.op) else ()
        )
        others = (each for each in tapped.values() if id(each) not in overwritten)
        return {*made.sources.values(), *map(internals.autograd.node_address, others)}


def _replaced(value: Any, tensors: dict[int, Any]) -> Any:
    """With other tensors in the place of some, by the `id` of those."""
    if type(value) in (list, tuple):
        return type(value)(_replaced(each, tensors) for each in value)
    if type(value) is dict:
        return {key: _replaced(each, tensors) for key, each in value.items()}
    return tensors.get(id(value), value)


def _pairs(args: Sequence[Any]) -> list[tuple[str, Any]]:
    """The attributes of a legacy operator."""
    return [(name, value) for name, value in zip(args, args[1:]) if isinstance(name, str)]


def _bits(array: np.ndarray) -> np.ndarray:
    return np.ravel(array).view(np.uint8 if array.nbytes % 8 else np.uint64)


def _overwritten(made: ModelCall, this: Pass) -> list[str]:
    """A gradient kernel that reads such an input later would be blamed for it."""
    if this.updated or not this.launches:
        return []
    return [
        f"input {at}"
        for at, (tensor, array) in enumerate(zip(made.tensors, this.arrays))
        if not np.array_equal(_bits(to_host(tensor)), _bits(array))
    ]
