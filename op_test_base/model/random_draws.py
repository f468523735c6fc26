"""What a random operator has drawn on the device: how it is judged, and how the model goes on from it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import Device, cpu, internals, signatures
from op_test_base.backend.errors import Caught
from op_test_base.backend.modes import dygraph
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.backend.tensors import overwrite, to_device, to_host
from op_test_base.capture import precision
from op_test_base.capture.invocation import Invocation, dtype_name
from op_test_base.capture.watcher import ModelCall
from op_test_base.core.call import Call, Case, Observation, flatten
from op_test_base.core.vocabulary import Kind
from op_test_base.operators import facts
from op_test_base.oracle.compare import Expected
from op_test_base.oracle.judge import Failure, is_right
from op_test_base.sources.captured import random_operators

import paddle

HIDDEN = "it depends on a random draw that it does not return"
_STEP = 0.01  # of a difference quotient, relative to the input
_SLOPE_ERROR = 0.03  # a backward pass with other masks is off by about their rate


class Unjudgeable(Exception):
    """Why nothing can be said of a pass."""


@contextlib.contextmanager
def generators_kept(is_random: bool, of_the_device: bool = True) -> Iterator[None]:
    """Only the draws that stand in for the device's may move the CPU's, or it would leave the CPU's run."""
    states = (
        {name: paddle.get_rng_state(name) for name in ["cpu", *[None] * of_the_device]} if is_random else {}
    )
    try:
        yield
    finally:
        for name, state in states.items():
            paddle.set_rng_state(state, name)


def draw_of(made: ModelCall, arrays: list[np.ndarray], device: Device) -> Draw | None:
    """Before the call is made."""
    if not (invocation := made.invocation).is_random:
        return None
    stem = signatures.stem(invocation.op)
    kinds = {"dropout": _Dropout, "rrelu": _Slopes}
    other = Draw if stem in facts.RANDOM else _Hidden
    kind = kinds.get(stem, _Shown if stem in facts.GRADIENT_FOLLOWS_RESULT else other)
    return kind(invocation, arrays, device, paddle.get_rng_state())


@dataclass
class Draw:
    """The model goes on with the CPU's draw in its place, so that its two runs stay comparable."""

    invocation: Invocation
    arrays: list[np.ndarray]
    device: Device
    state: Any  # of the device's generator before it
    outputs: list[Any] = field(default_factory=list)  # that the model went on with
    is_own: bool = False  # they are not what the CPU drew

    def without_chance(self) -> Invocation | None:
        """A call of the same kernels that has one right result, if that has to be judged too."""
        return None

    def held_to(self, call: Call, seen: Observation) -> Call:
        """The call, with what must hold of this draw. Raises Failure and Unjudgeable."""
        if call.case.wrt and not self.given():
            raise Unjudgeable(HIDDEN)
        if call.case.wrt:
            return call
        loose = random_operators.loosened(call, self.invocation)
        assert loose
        return loose

    def repeatable(self, call: Call) -> Call | None:
        """What the engine can make again, with another draw, to tell whose fault a failure is."""
        return None if call.case.wrt else call

    def given(self) -> Invocation | None:
        """The operator as a certain function, now that the draw is known."""
        return None

    def follow_the_cpu(self, made: ModelCall, got: Sequence[Any]) -> None:
        self.outputs = list(got)
        for at, (tensor, array) in enumerate(zip(made.outputs, self._on_cpu(self.arrays))):
            if tensor is not None and array is not None and list(array.shape) == tensor.shape:
                overwrite(tensor, array)
                self.outputs[at] = array

    def after_backward(self, upstream: Any, gradient: Any) -> None:
        """Make the gradient that of the draw which the model went on with."""

    def _on_cpu(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        """Nothing if the CPU lacks the operator: then it has no run to follow."""
        with Caught(), dygraph_on(cpu()):
            tensors, op = [to_device(array, cpu().place) for array in arrays], self.invocation.op
            if half := precision.imitated_half(self.invocation, tensors):
                results = flatten(
                    precision.in_single(self.invocation, signatures.function(op), tensors, half)
                )
            else:
                results = self.invocation.apply(tensors)
            return [
                to_host(each)
                if isinstance(each, paddle.Tensor) and internals.tensors.has_memory(each)
                else None
                for each in results
            ]
        return []


class _Shown(Draw):
    """Its gradient kernel reads no more of the draw than the result."""

    def given(self) -> Invocation:
        return _WithResult(**vars(self.invocation), result=self.outputs[0])


class _Slopes(Draw):
    """It multiplies each element by a drawn factor. How the kernel keeps those is the plugin's affair."""

    on_device: np.ndarray
    on_cpu: np.ndarray
    is_telling: np.ndarray  # where the result shows the factor

    def given(self) -> Invocation:
        return _Scaled(**vars(self.invocation), factors=self.on_device)

    def held_to(self, call: Call, seen: Observation) -> Call:
        if not call.case.wrt:
            return super().held_to(call, seen)
        usual, upstream, got = call.gradients[0], call.case.cotangents[0], seen.gradients[0]
        assert isinstance(usual, Expected) and upstream is not None
        if got is not None and got.shape == upstream.shape:
            self._learn(dtypes.widen(upstream), dtypes.widen(got))
        values = dtypes.widen(upstream) * self.on_device
        return replace(
            call, find_gradients=lambda: {0: Expected(usual.shape, usual.dtype, values, usual.rule)}
        )

    def follow_the_cpu(self, made: ModelCall, got: Sequence[Any]) -> None:
        x = dtypes.widen(self.arrays[0])
        self.is_telling = (x != 0) & np.isfinite(x)
        self.on_device = self.on_cpu = self._factors(x, dtypes.widen(got[0]))
        if (on_cpu := self._cpu_factors(x)) is not None:
            overwrite(made.outputs[0], dtypes.narrow(x * on_cpu, got[0].dtype))
            self.on_cpu = on_cpu

    def after_backward(self, upstream: Any, gradient: Any) -> None:
        overwrite(gradient, dtypes.narrow(dtypes.widen(upstream) * self.on_cpu, upstream.dtype))

    def _factors(self, x: np.ndarray, result: np.ndarray) -> np.ndarray:
        return np.divide(result, x, out=np.ones_like(x), where=self.is_telling)

    def _cpu_factors(self, x: np.ndarray) -> np.ndarray | None:
        return self._factors(x, dtypes.widen(drawn[0])) if (drawn := self._on_cpu(self.arrays)) else None

    def _learn(self, upstream: np.ndarray, gradient: np.ndarray) -> None:
        """From the gradient, the factors that the result did not show."""


class _Dropout(_Slopes):
    def _factors(self, x: np.ndarray, result: np.ndarray) -> np.ndarray:
        self.is_telling &= dtypes.narrow(x * self._scale, self.arrays[0].dtype) != 0
        return np.asarray((result != 0) * self._scale)

    def _cpu_factors(self, x: np.ndarray) -> np.ndarray | None:
        """Only a result for ones shows the whole mask."""
        drawn = self._on_cpu([np.ones_like(self.arrays[0]), *self.arrays[1:]])
        return (drawn[0] != 0) * self._scale if drawn else None

    def _learn(self, upstream: np.ndarray, gradient: np.ndarray) -> None:
        np.copyto(self.on_device, (gradient != 0) * self._scale, where=~self.is_telling)

    @property
    def _scale(self) -> float:
        return random_operators.rate_and_scale(self.invocation, self.arrays)[1]


class _Hidden(Draw):
    """Nothing shows the draw, as with the dropout between an LSTM's layers, so the model keeps it.

    The same call without dropout is held to the CPU. This one must come out the same from the same state of
    the generator, and its gradient must be the slope of its result.
    """

    def without_chance(self) -> Invocation | None:
        if (args := signatures.without_chance(self.invocation.op, self.invocation.args)) is None:
            raise Unjudgeable(HIDDEN)
        return replace(self.invocation, args=args)

    def held_to(self, call: Call, seen: Observation) -> Call:
        again = self._repeated(call.case)
        if call.case.wrt:
            repeated = replace(
                call, outputs=[], find_gradients=lambda: _like(again.gradients, call.gradients)
            )
        else:
            found = _like(dict(enumerate(again.outputs)), dict(enumerate(call.outputs)))
            repeated = replace(call, outputs=[found.get(at) for at in range(len(call.outputs))])
        other = self._repeated(call.case)
        if not is_right(repeated, replace(other, outputs=other.outputs[: len(repeated.outputs)])):
            raise Unjudgeable("the same state of the generator gives it other random numbers each time")
        if call.case.wrt:
            self._check_slope(call.case, seen)
            return repeated
        return replace(repeated, verify=super().held_to(call, seen).verify)

    def repeatable(self, call: Call) -> None:
        return None

    def follow_the_cpu(self, made: ModelCall, got: Sequence[Any]) -> None:
        drawn = self._on_cpu(self.arrays)  # which keeps the CPU's generator in step
        self.is_own = not (drawn and np.allclose(dtypes.widen(drawn[0]), dtypes.widen(got[0]), 1e-3, 1e-4))

    def _repeated(self, case: Case) -> Observation:
        paddle.set_rng_state(self.state)
        with dygraph_on(self.device):
            return dygraph.evaluate(case, self.device)

    def _check_slope(self, case: Case, seen: Observation) -> None:
        """Along the gradient of the first input. Where two step sizes disagree, the quotient says nothing."""
        at = case.wrt[0]
        if (got := seen.gradients[at]) is None or got.dtype.name in dtypes.HALVES:
            return
        x, gradient = dtypes.widen(case.inputs[at]), dtypes.widen(got)
        if not (slope := float(np.linalg.norm(gradient))) or not np.isfinite(slope):
            return

        def value(step: float) -> float:
            inputs = [
                *case.inputs[:at],
                dtypes.narrow(x + step * gradient / slope, got.dtype),
                *case.inputs[at + 1 :],
            ]
            outputs: Any = self._repeated(replace(case, inputs=inputs, wrt=(), cotangents=())).outputs
            pairs: Any = (pair for pair in zip(outputs, case.cotangents) if pair[1] is not None)
            return sum(
                float(np.vdot(dtypes.widen(output), dtypes.widen(upstream))) for output, upstream in pairs
            )

        size = _STEP * (float(np.sqrt(np.mean(x**2))) or 1.0)
        near, far = ((value(step) - value(-step)) / (2 * step) for step in (size, 3 * size))
        if abs(near - far) < _SLOPE_ERROR / 10 * abs(near) and abs(slope - near) > _SLOPE_ERROR * abs(near):
            raise Failure(
                Kind.VALUES,
                f"the gradient of input {at} has the length {slope:.4g}, but along it the result of the same "
                f"draw has the slope {near:.4g}",
            )


def _like(arrays: Mapping[int, Any], models: Mapping[int, Any]) -> dict[int, Expected]:
    """The arrays as what is expected, each under the rule of its model."""
    return {
        at: Expected(model.shape, model.dtype, dtypes.widen(arrays[at]), model.rule)
        for at, model in models.items()
        if model and arrays.get(at) is not None
    }


@dataclass
class _Certain(Invocation):
    @property
    def is_random(self) -> bool:
        return False


@dataclass
class _WithResult(_Certain):
    result: Any = None

    def apply(self, tensors: Sequence[Any], retype: Mapping[str, str] | None = None) -> list[Any]:
        outputs = super().apply(tensors, retype)
        overwrite(outputs[0], dtypes.narrow(self.result, np.dtype(dtype_name(outputs[0].dtype))))
        return outputs


@dataclass
class _Scaled(_Certain):
    factors: Any = None

    def apply(self, tensors: Sequence[Any], retype: Mapping[str, str] | None = None) -> list[Any]:
        factors = dtypes.narrow(self.factors, np.dtype(dtype_name(tensors[0].dtype)))
        return [tensors[0] * to_device(factors, tensors[0].place)]
