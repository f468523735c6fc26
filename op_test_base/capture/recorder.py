"""Write down each distinct call of a running model."""

from __future__ import annotations

import hashlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import Device, internals, signatures
from op_test_base.backend.tensors import to_host
from op_test_base.capture import precision, values
from op_test_base.capture.backward_trace import BackwardTrace
from op_test_base.capture.drift import SampleWriter
from op_test_base.capture.invocation import Unwritable, dtype_name
from op_test_base.capture.watcher import BackwardRequest, Function, ModelCall, Watcher
from op_test_base.core.launches import Launch
from op_test_base.core.problem import Origin
from op_test_base.core.vocabulary import Mode
from op_test_base.formats.captures import ANY_DTYPE, Capture, Heading, Operand, Recorded, distinct
from op_test_base.operators import facts

import paddle

# Of a call whose float attributes keep changing, such as a scheduled rate. Further ones count as the last.
_MOST_VARIANTS = 8
_FLOAT = re.compile(r"-?\d+\.\d+(e[-+]\d+)?|-?\d+e[-+]\d+")
_FARTHEST_OFFSET = 1 << 12  # elements; what matters of a larger one is its alignment
_HIGHER_ORDER = "it is in the gradient of a gradient, which is judged only as the model runs"
_GRADIENT_RANGE = [-3.0, 3.0, 0.0, 1.0]


class Recorder(Watcher):
    """`samples` takes a sample of every result, for a later run on a device to be held against."""

    def __init__(
        self,
        device: Device,
        most_steps: int | None = None,
        with_data: bool = False,
        samples: SampleWriter | None = None,
    ) -> None:
        super().__init__(device, most_steps, is_outlined=bool(samples))
        self.samples, self._backward = samples, BackwardTrace(self, self._leave_out_higher_orders)
        self._has_differentiable_gradients = False
        self.scattering: set[int] = set()  # the calls whose gradient Paddle copies into a view
        self._with_data = with_data
        self._calls: dict[Any, Recorded] = {}
        self._data: dict[str, np.ndarray] = {}
        self._variants: dict[Any, list[Recorded]] = {}
        self._blank: dict[int, int] = {}  # calls that were first made on zeros, with the step
        self._reached: Counter[Any] = Counter()  # the tensors that have been sent a gradient

    def capture(self, source: str) -> Capture:
        heading = Heading(
            source=source, paddle=paddle.__version__, device=self.device.name, steps=self.position.steps
        )
        calls = [
            call for call in self._calls.values() if call.kernels or call.backward_kernels or call.left_out
        ]
        used = {each.data for call in calls for each in (*call.tensors, *call.constants)}
        return Capture(
            heading, distinct(calls), {name: self._data[name] for name in self._data if name in used}
        )

    def forget(self) -> None:
        for table in (self._calls, self._data, self._variants, self._blank, self._reached, self.scattering):
            table.clear()

    def forward(self, made: ModelCall) -> None:
        self._backward.interrupt()
        call = self._known(key := _key(made))
        is_new = call is None
        if call is None:
            call = self._describe(made)
        elif (
            self._blank.get(id(call), math.inf) < self.position.step
        ):  # an optimizer's state has filled since
            self._summarise(call, made)
            del self._blank[id(call)]
        self.run(made, is_traced=is_new)
        if is_new:
            self._complete(call, made)
            self._calls[key] = call
            self._variants.setdefault(_blurred(key), []).append(call)
        call.count += 1
        call.static |= self.position.here.is_static
        if call.op != signatures.CONTIGUOUS:
            self._imply_gathering(call, made)
        name = self.samples.note(made.origin, call.op, made.outputs) if self.samples else None
        if made.sources:
            self._backward.follow(made, _Counting(self, call, made, name), in_full=not call.backward_count)

    def opaque(self, name: str, reason: str, function: Function, args: Any, kwargs: Any) -> Any:
        launches: list[Launch] = []
        with self.busy():
            act, call = partial(function, *args, **kwargs), self._calls.get((name, reason))
            result = act() if call else self.traced(act, launches, list(Mode))
        self.leave_out(name, reason, launches or self.unseen_launch(name, args))
        return result

    def leave_out(self, name: str, reason: str, launches: Sequence[Launch] = ()) -> None:
        call = Recorded(name, 0, kernels=_names(launches), origin=self.position.origin(), left_out=reason)
        self._calls.setdefault((name, reason), call).count += 1

    def differentiate(self, request: BackwardRequest) -> Any:
        with self._backward.during():
            result = request.run(request.upstream)
        self._has_differentiable_gradients |= request.is_differentiable and self.position.step == 1
        return result

    def _leave_out_higher_orders(self, launches: list[Launch]) -> None:
        for launch in launches if self._has_differentiable_gradients else ():
            if launch.kernel not in facts.SUMS_GRADIENTS and launch.kernel not in facts.FILLS_GRADIENTS:
                self.leave_out(f"{launch.kernel}({launch.dtype})", _HIGHER_ORDER, [launch])

    def backward_began(self, roots: Sequence[Any], loss: float | None) -> None:
        if self.samples and loss is not None:
            self.samples.note_loss(self.position.step, loss)
        for root in roots:
            self._imply_full(root, 1.0, self.position.origin())

    def backward_ended(self) -> None:
        self._reached = Counter(key for key in self._reached if key[0])

    def step_ended(self) -> None:
        self._reached.clear()
        self._backward.is_on = self._has_differentiable_gradients = False

    def clear_gradient(self, function: Function, args: Any, kwargs: Any) -> Any:
        self._imply_full(args[0], 0.0, self.position.origin(args[:1]))
        return function(*args, **kwargs)

    def reach(self, target: Any, operand: Operand, origin: Origin) -> None:
        """A gradient is on its way to a tensor. Paddle adds it to any that came before."""
        self._reached[target] += 1
        if self._reached[target] > 1:
            terms = [Operand(operand.dtype, operand.shape, range=_GRADIENT_RANGE) for _ in range(2)]
            self.imply("add", [{"tensor": 0}, {"tensor": 1}], terms, operand, origin)

    def imply(
        self, op: str, args: list[Any], tensors: list[Operand], result: Operand, origin: Origin
    ) -> None:
        """Count a launch that Paddle makes by itself, as the call that makes the same one."""
        key = (
            op,
            str(args),
            result.dtype,
            str(result.shape),
            str([(each.shape, each.strides) for each in tensors]),
            None,
        )
        if key not in self._calls:
            outputs: list[Operand | None] = [Operand(result.dtype, result.shape)]
            kernels = [f"{signatures.stem(op)} {result.dtype}"]
            self._calls[key] = Recorded(op, 0, 0, args, {}, tensors, [], outputs, kernels, origin=origin)
        self._calls[key].count += 1

    def imply_strided_copy(self, part: Operand, origin: Origin) -> None:
        """No operator launches it alone but the gradient of `as_strided`."""
        args = [{"tensor": 0}, part.shape, part.strides, part.offset * np.dtype(part.dtype).itemsize]
        buffer = Operand(part.dtype, [part.extent], grad=True, range=_GRADIENT_RANGE)
        call = Recorded("as_strided", 0, 0, args, {}, [buffer], origin=origin)
        call.outputs = [Operand(part.dtype, part.shape, grad=True)]
        call.backward_kernels = [f"strided_copy {part.dtype}"]
        self._calls.setdefault((call.op, str(args), part.dtype, None), call).backward_count += 1

    def _imply_full(self, like: Any, value: float, origin: Origin) -> None:
        if like.is_dense() and (result := _result(like)):
            self.imply(
                "full", [result.shape, value, {"dtype": result.dtype}, {"place": True}], [], result, origin
            )

    def _imply_gathering(self, call: Recorded, made: ModelCall) -> None:
        """Paddle closes the gaps of a view before any kernel sees it, and not always says so."""
        for operand in call.tensors:
            if operand.strides and all(each is None or each.is_contiguous() for each in made.outputs):
                plain = replace(operand, grad=False, updated=False)
                self.imply(signatures.CONTIGUOUS, [{"tensor": 0}], [plain], operand, call.origin)

    def _known(self, key: Any) -> Recorded | None:
        if call := self._calls.get(key):
            return call
        variants = self._variants.get(_blurred(key), [])
        return variants[-1] if len(variants) >= _MOST_VARIANTS else None

    def _describe(self, made: ModelCall) -> Recorded:
        invocation = made.invocation
        call = Recorded(invocation.op, 0, 0, invocation.args, invocation.kwargs)
        call.origin, call.left_out = made.origin, signatures.refusal(call.op) or ""
        call.constants = [Operand(array.dtype.name, list(array.shape)) for array in invocation.constants]
        for at, tensor in enumerate(made.tensors):
            operand = layout_of(tensor)
            operand.grad = at in made.sources
            call.tensors.append(operand)
        self._summarise(call, made)
        if any(each.size > 1 and each.shares == {"0": 1} for each in call.tensors):
            self._blank[id(call)] = self.position.step
        return call

    def _summarise(self, call: Recorded, made: ModelCall) -> None:
        arrays = [*map(to_host, made.tensors), *made.invocation.constants]
        for at, (operand, array) in enumerate(zip([*call.tensors, *call.constants], arrays)):
            if at in made.attributes and array.dtype.kind != "c" and np.isfinite(array).all():
                operand.values = (dtypes.widen(array) + 0).ravel().tolist()
            elif self._with_data:
                held = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                operand.data = hashlib.sha256(held.data).hexdigest()[:16]
                self._data[operand.data] = held.copy()
            if operand.values is None:
                values.summarise(operand, array)

    def _complete(self, call: Recorded, made: ModelCall) -> None:
        for at in made.updated():
            call.tensors[at].updated = True
        call.outputs = [None if each is None else _result(each) for each in made.outputs]
        call.kernels = _names(made.launches, _imitated(made))
        if call.op == signatures.CONTIGUOUS and call.tensors[0].strides:
            call.kernels = [f"contiguous {call.tensors[0].dtype}"]


class _Counting:
    def __init__(self, recorder: Recorder, call: Recorded, made: ModelCall, name: str | None) -> None:
        self._recorder, self._call, self._name, self._half = recorder, call, name, _imitated(made)
        # An address alone may be used again by another tensor; a parameter is known in every backward pass.
        self._targets = {
            at: (made.tensors[at].is_leaf, node, made.tensors[at].data_ptr())
            for at, node in made.sources.items()
        }
        self._is_counted = self._is_first = False
        self._is_composed = made.composition is not None
        self._part = (
            layout_of(made.outputs[0])
            if call.outputs and call.outputs[0] and made.outputs[0] is not None
            else None
        )

    def receive(self, output: int, upstream: Any) -> None:
        recorder, call = self._recorder, self._call
        if head := call.outputs[output]:
            head.grad = True
        if recorder.samples and self._name:
            recorder.samples.note_upstream(recorder.position.step, f"{self._name} {output}", upstream)
        if self._is_counted:
            self._is_first &= not call.backward_kernels  # a later pass through the same graph adds none
            return
        self._is_counted, self._is_first = True, not call.backward_count
        call.backward_count += 1
        for at, target in self._targets.items():
            recorder.reach(target, call.tensors[at], replace(call.origin, is_backward=True))
        if not self._is_first:
            self._imply_scattering()

    def launched(self, launches: list[Launch]) -> None:
        if self._is_composed:
            self._call.backward_kernels = [f"{self._call.op}_grad {self._call.tensors[0].dtype}"]
        elif self._is_first:
            self._call.backward_kernels += _names(launches, self._half)
            if any(map(scatters, launches)):
                self._recorder.scattering.add(id(self._call))
                self._imply_scattering()

    def _imply_scattering(self) -> None:
        call, recorder = self._call, self._recorder
        if id(call) not in recorder.scattering or not self._part:
            return
        origin, dtype = replace(call.origin, is_backward=True), call.tensors[0].dtype
        whole = Operand(dtype, call.tensors[0].shape, updated=True, range=_GRADIENT_RANGE)
        recorder.imply("fill_", [{"tensor": 0}, 0.0], [whole], whole, origin)
        if self._part.strides:
            recorder.imply_strided_copy(self._part, origin)


def scatters(launch: Launch) -> bool:
    return launch.view and launch.kernel in facts.PARTIAL_VIEW_GRADIENTS


def layout_of(tensor: Any) -> Operand:
    operand = Operand(dtype_name(tensor.dtype), list(tensor.shape))
    if operand.size and operand.shape:
        is_plain = tensor.is_contiguous() or min(tensor.strides) < 0
        operand.strides = None if is_plain else list(tensor.strides)
        operand.offset = internals.tensors.offset(tensor) // tensor.element_size() % _FARTHEST_OFFSET
    return operand


def _result(tensor: Any) -> Operand | None:
    try:
        return Operand(dtype_name(tensor.dtype), list(tensor.shape))
    except (Unwritable, ValueError):
        return None


def _imitated(made: ModelCall) -> str | None:
    """The dtype of the kernel that a device would have run, where the CPU has widened the call."""
    return made.half and ("float32" if precision.is_promoted(made.invocation, made.tensors) else made.half)


def _names(launches: Sequence[Launch], half: str | None = None) -> list[str]:
    """Gathering is counted as a call of its own."""
    hidden = ("contiguous", "cast", "assign", "empty") if half else ("contiguous",)
    return [
        f"{launch.kernel} {half if half and launch.dtype == 'float32' else launch.dtype or ANY_DTYPE}"
        for launch in launches
        if launch.kernel not in hidden and not launch.is_plumbing
    ]


def _key(made: ModelCall) -> tuple[Any, ...]:
    invocation = made.invocation
    layouts = [
        (each.dtype, *each.shape, each.is_contiguous() or str(each.strides), at in made.sources)
        for at, each in enumerate(made.tensors)
    ]
    fixed = [made.tensors[at].tolist() for at in made.attributes] + [
        each.shape for each in invocation.constants
    ]
    return invocation.op, repr((invocation.args, invocation.kwargs, fixed)), *layouts


def _blurred(key: tuple[Any, ...]) -> tuple[Any, ...]:
    return key[0], _FLOAT.sub("", key[1]), *key[2:]
