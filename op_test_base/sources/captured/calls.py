"""Turn the calls of a capture into the engine's Calls."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from op_test_base import dtypes
from op_test_base.backend import internals, signatures
from op_test_base.capture import master_weights, values
from op_test_base.capture.invocation import Invocation
from op_test_base.core import settings
from op_test_base.core.call import Call, Case, Depth
from op_test_base.core.errors import SetupError
from op_test_base.core.problem import Origin
from op_test_base.core.sample import Sample
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import Mode
from op_test_base.formats import captures
from op_test_base.formats.captures import Capture, Recorded
from op_test_base.operators import facts
from op_test_base.oracle.accuracy import Accuracy
from op_test_base.oracle.gradient import draw_cotangent
from op_test_base.sources.captured import random_operators, sparse_adam
from op_test_base.sources.captured.reference import CpuReference, CpuRefusal, RealSize

_DRAWS = 3  # of inputs, until the CPU takes them
_LARGEST_REPEATED = 1 << 16  # elements
_TELLING_DRAWS = 1 << 16
_BYTES_PER_ELEMENT = 80  # the float64 reference and its sensitivity hold some ten copies of each


class NotReplayable(Exception):
    """A call that says nothing of a device, and why."""


@dataclass(frozen=True)
class Replay:
    """The forward or the backward pass of a recorded call."""

    call: Recorded
    is_backward: bool
    data: Mapping[str, np.ndarray]

    @property
    def count(self) -> int:
        return self.call.backward_count if self.is_backward else self.call.count

    @property
    def subject(self) -> Subject:
        return subject_of(self.call.backward_kernels if self.is_backward else self.call.kernels)

    @property
    def forward_kernels(self) -> tuple[str, ...]:
        return (
            tuple(filterfalse(_makes_view, subject_of(self.call.kernels).kernels)) if self.is_backward else ()
        )

    @property
    def updated(self) -> frozenset[int]:
        return frozenset(at for at, each in enumerate(self.call.tensors) if each.updated)

    def accuracy(self) -> Accuracy:
        return Accuracy([*self.subject.kernels, *self.forward_kernels], coarsest(self.call.tensors))

    def draw(self, attempt: int = 0) -> tuple[Invocation, list[np.ndarray]]:
        call = self.call
        if sum(
            each.extent + each.size for each in (*call.tensors, *call.constants, *call.outputs) if each
        ) > (psutil.virtual_memory().total // _BYTES_PER_ELEMENT * 2):
            raise NotReplayable("its reference needs more memory than this machine has")
        rng = self._rng(attempt)
        constants = [values.draw(each, rng, self.data) for each in call.constants]
        arrays = [values.draw(each, rng, self.data) for each in call.tensors]
        if at := signatures.named(call.op, call.args, call.kwargs).get("boxes"):
            arrays[at["tensor"]] = values.as_boxes(arrays[at["tensor"]])
        for parameter, master in master_weights.positions(call.op, call.args):
            arrays[parameter][...] = arrays[master]
        return Invocation(call.op, call.args, call.kwargs, constants), arrays

    def build(self) -> Call:
        """Raises NotReplayable."""
        for attempt in range(_DRAWS):
            try:
                return self.on(*self.draw(attempt))
            except CpuRefusal as refusal:
                reason = f"Paddle's CPU refuses it: {refusal}"
        raise NotReplayable(reason)

    def on(self, invocation: Invocation, arrays: Sequence[np.ndarray]) -> Call:
        """The Call for these inputs, which need not have the recorded shapes."""
        call, rng = self.call, self._rng(_DRAWS)
        updated = self.updated
        stated = [each.dtype if each else None for each in call.outputs]
        is_from_nothing = arrays and not arrays[0].size and any(each and each.size for each in call.outputs)
        if is_from_nothing and signatures.stem(call.op) not in facts.DEFINED_ON_EMPTY:
            raise NotReplayable("Paddle may leave its result unwritten when its input has no elements")
        case = case_of(invocation, arrays, updated)
        if self.is_backward:
            shapes: list[Any] = [each and each.shape for each in call.outputs]
            is_recorded = all(list(array.shape) == each.shape for array, each in zip(arrays, call.tensors))
            if not is_recorded or any(
                array.dtype.kind in "biu" for array in arrays
            ):  # values may set a shape
                shapes = [np.shape(each) for each in CpuReference(invocation, case, self.accuracy()).values]  # type: ignore[arg-type]
            private = facts.FREE_OUTPUTS.get(signatures.stem(call.op), ())
            upstream = [
                _upstream(shape, np.dtype(each.dtype), rng)
                if each and each.grad and at not in private
                else None
                for at, (each, shape) in enumerate(zip(call.outputs, shapes))
            ]
            # On no plugin can Paddle turn a complex gradient into that of a real operand.
            kinds = "c" if any(array.dtype.kind == "c" for array in arrays) else "fV"
            wrt = tuple(
                at for at, each in enumerate(call.tensors) if each.grad and arrays[at].dtype.kind in kinds
            )
            if not wrt or all(each is None for each in upstream):
                raise NotReplayable("it has no gradient with a single right value")
            case = case_of(invocation, arrays, updated, wrt, upstream)
        origin = replace(call.origin, is_backward=call.origin.is_backward or self.is_backward)
        built = call_of(invocation, case, CpuReference(invocation, case, self.accuracy()), stated, origin)
        is_small = built.elements <= _LARGEST_REPEATED and not invocation.is_random
        built = replace(built, count=self.count, depth=Depth.EVERY_VARIANT if is_small else built.depth)
        if invocation.is_random:
            if (loose := random_operators.loosened(built, invocation)) is None:
                raise NotReplayable("its gradient depends on a random draw that it does not return")
            return loose
        if call.static and not updated:
            return replace(
                _without_unjudged(built), modes=(Mode.DYGRAPH, Mode.STATIC), unconfirmed=(Mode.STATIC,)
            )
        return built

    def _rng(self, attempt: int) -> np.random.Generator:
        return np.random.default_rng([settings.seed(), zlib.crc32(self.call.identity.encode()), attempt])


def load(path: Path, dtype: str = "") -> Capture:
    """The capture as it is to be replayed. Raises SetupError if it holds what no capture would."""
    capture = captures.read(path)
    for number, call in enumerate(capture.calls, 2):
        call.left_out = call.left_out or signatures.refusal(call.op) or ""
        try:
            if call.op in signatures.METHODS and not (call.args or call.left_out):
                raise ValueError(f"{call.op} needs a tensor as its first argument")
            constants = [np.empty(0)] * len(call.constants)
            Invocation(call.op, call.args, call.kwargs, constants).arguments(call.tensors)
        except ValueError as error:
            raise SetupError(f"{path}, line {number}: {error}") from None
    if dtype:
        capture.calls = [_retyped(call, dtype) for call in capture.calls]
    return capture


def replays(capture: Capture) -> Iterator[Replay]:
    for call in (*capture.calls, *_larger_draws(capture.calls)):
        if call.kernels and not call.left_out:
            yield Replay(call, False, capture.data)
        if call.backward_kernels and not call.left_out:
            yield Replay(call, True, capture.data)


def _larger_draws(calls: Sequence[Recorded]) -> list[Recorded]:
    """A few random numbers say nothing of their distribution, so one call of a kind is also made larger."""
    found: dict[tuple[str, ...], Recorded] = {}
    for call in sorted(calls, key=lambda call: sum(each.size for each in call.outputs if each)):
        names = list(signatures.parameters(call.op))[: len(call.args)]
        if "shape" in names and not call.tensors and signatures.is_random(call.op, call.args, call.kwargs):
            found[tuple(call.kernels)] = call
    larger = []
    for call in found.values():
        if call.outputs and (output := call.outputs[0]) and output.size < _TELLING_DRAWS:
            args, outputs = list(call.args), [replace(output, shape=[_TELLING_DRAWS])]
            args[list(signatures.parameters(call.op)).index("shape")] = [_TELLING_DRAWS]
            larger.append(replace(call, count=0, args=args, outputs=list(outputs)))
    return larger


def case_of(
    invocation: Invocation,
    arrays: Sequence[np.ndarray],
    updated: frozenset[int],
    wrt: tuple[int, ...] = (),
    cotangents: Sequence[np.ndarray | None] = (),
) -> Case:
    def function(tensors: Sequence[Any], retype: Mapping[str, str] | None = None) -> list[Any]:
        # A leaf may not be overwritten.
        given = [each.clone() if at in updated and wrt else each for at, each in enumerate(tensors)]
        if invocation.op == "as_strided":
            return _with_offset(invocation, given[0].element_size() / arrays[0].itemsize).apply(given)
        return invocation.apply(given, retype)

    names = list(map(str, range(len(arrays))))
    return Case(function, arrays, names, wrt, cotangents, frozenset() if wrt else updated, keeps_layout=True)


def call_of(
    invocation: Invocation, case: Case, truth: CpuReference, stated: Sequence[str | None], origin: Origin
) -> Call:
    description, outputs = invocation.describe(case.inputs), truth.outputs(stated)

    def other_results(at: int) -> Iterator[Any]:
        for reading in sparse_adam.other_readings(invocation):
            yield CpuReference(reading, case_of(reading, case.inputs, case.updated), truth.accuracy).outputs(
                stated
            )[at]

    for at, each in enumerate(outputs):
        if isinstance(each, RealSize):
            each.others = partial(other_results, at)
    return Call(
        case,
        description,
        (Mode.DYGRAPH,),
        outputs,
        truth.gradients,
        Depth.GUARDED,
        sample=Sample(*case.inputs).named(description).together(),
        origin=origin,
        find_operations=lambda: [invocation.operation(case.inputs)],
    )


def coarsest(operands: Sequence[Any]) -> str:
    """The dtype whose rounding a call's results are allowed."""
    types = [np.dtype(each.dtype) for each in operands]
    return max(
        filter(dtypes.is_inexact, types),
        key=lambda each: float(dtypes.finfo(each).eps),
        default=np.dtype("float64"),
    ).name


def subject_of(launches: Sequence[str]) -> Subject:
    """A test has one dtype: that of the operator's own kernel."""
    pairs = [launch.split() for launch in launches]
    own = [pair for pair in pairs if pair[0] not in facts.PREPARES_OPERANDS] or pairs
    # To test a view's kernel the engine turns views off, and Paddle would then index by other kernels.
    own = [pair for pair in own if not _makes_view(pair[0])] or own
    if not own:
        return Subject()
    return Subject(tuple(dict.fromkeys(kernel for kernel, dtype in own if dtype == own[-1][1])), own[-1][1])


def _without_unjudged(call: Call) -> Call:
    """A program would fetch every output, also one that its kernel has left without memory."""

    def function(tensors: Sequence[Any]) -> list[Any]:
        outputs = call.case.function(tensors)
        return [each if is_judged else None for each, is_judged in zip(outputs, judged)] + outputs[
            len(judged) :
        ]

    judged = list(map(bool, call.outputs))
    return replace(call, case=replace(call.case, function=function))


def _with_offset(view: Any, factor: float) -> Any:
    """The offset of `as_strided` is in bytes, so it has to follow a change of dtype."""
    return replace(view, args=[*view.args[:3], *(int(offset * factor) for offset in view.args[3:])])


def _makes_view(kernel: str) -> bool:
    return any(
        layout == "STRIDED" for _, layout, _ in internals.registry.registered_kernels().get(kernel, ())
    )


def _upstream(shape: Sequence[int], dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
    return values.repeated(lambda size: draw_cotangent((size,), dtype, rng), int(np.prod(shape))).reshape(
        shape
    )


def _retyped(call: Recorded, dtype: str) -> Recorded:
    """The call as mixed precision would make it: an optimizer's step and a norm's parameters stay."""
    is_half = dtype in dtypes.HALVES
    if is_half and signatures.is_update(call.op):
        return call
    kept = 1 if is_half and signatures.stem(call.op) in facts.FLOAT32_PARAMETERS else None

    def operands(given: list[Any]) -> list[Any]:
        changed = [
            replace(each, dtype=dtype, data="")
            if each and each.dtype == "float32" and each.values is None
            else each
            for each in given[:kept]
        ]
        return changed + given[len(changed) :]

    def attribute(value: Any) -> Any:
        return {"dtype": dtype} if value == {"dtype": "float32"} else value

    def kernels(launches: list[str]) -> list[str]:
        return [launch.replace(" float32", f" {dtype}") for launch in launches]

    changed = replace(
        call,
        args=list(map(attribute, call.args)),
        kwargs={key: attribute(value) for key, value in call.kwargs.items()},
        tensors=operands(call.tensors),
    )
    if changed == call:
        return call
    if call.op == "as_strided":
        changed = _with_offset(changed, np.dtype(dtype).itemsize / 4)
    return replace(
        changed,
        outputs=operands(call.outputs),
        kernels=kernels(call.kernels),
        backward_kernels=kernels(call.backward_kernels),
    )
