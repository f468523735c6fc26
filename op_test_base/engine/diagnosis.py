"""After a run has gone wrong: whether a kernel is at fault at all, and which ones may be."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import cpu
from op_test_base.backend.errors import missing_kernel
from op_test_base.backend.modes import dygraph
from op_test_base.backend.modes.guards import dygraph_on, stride_kernels
from op_test_base.backend.modes.run import narrowed
from op_test_base.backend.trace import Trace
from op_test_base.core.call import Call, Case, Observation
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Layout, Mode
from op_test_base.engine.executor import Execution, Executor
from op_test_base.engine.on_cpu import in_float32, require_runnable_on_cpu
from op_test_base.oracle.compare import Difference, Expected
from op_test_base.oracle.gradient import draw_cotangent
from op_test_base.oracle.judge import Failure, judge
from op_test_base.oracle.tolerance import Rule
from op_test_base.probes import basics as probes

import paddle


def on_cpu(case: Case, variant: Variant, kernels: list[str]) -> Execution:
    """The same run on Paddle's CPU, which has few kernels in half precision."""
    return Executor(cpu(), kernels).run([(in_float32(case), variant)])


def raises_on_cpu(call: Call, variant: Variant, kernels: list[str]) -> bool:
    error = on_cpu(call.case, variant, kernels).error
    return error is not None and not missing_kernel(error)


def passes_on_cpu(call: Call, variant: Variant, kernels: list[str], like: Observation | None) -> bool:
    """`like` is the device's own result, whose dtypes the wider run is rounded to."""
    run = on_cpu(call.case, variant, kernels)
    if run.error:
        return False
    half = next((array.dtype for array in call.case.inputs if array.dtype.name in dtypes.HALVES), None)

    def rounded(array: np.ndarray | None, model: np.ndarray | None) -> np.ndarray | None:
        dtype = model.dtype if model is not None and dtypes.is_inexact(model.dtype) else half
        return (
            dtypes.narrow(array, dtype)
            if half and dtype and array is not None and array.dtype == "float32"
            else array
        )

    seen, models = run.seen[0], like.outputs if like else []
    outputs = [
        rounded(array, model) for array, model in zip(seen.outputs, [*models, *[None] * len(seen.outputs)])
    ]
    gradients = {at: rounded(array, call.case.inputs[at]) for at, array in seen.gradients.items()}
    try:
        judge(call, replace(seen, outputs=outputs, gradients=gradients), may_omit=True)
    except Failure:
        return False
    return True


def aliases_by_design(call: Call, variant: Variant, kernels: list[str]) -> bool:
    """Views and no-ops return their input's memory on the CPU as well."""
    run = Executor(cpu(), kernels).run([(call.case, variant)])
    seen = run.seen or on_cpu(call.case, variant, kernels).seen
    return bool(seen and seen[0].aliases)


def wrong_carriers(call: Call, variant: Variant, executor: Executor) -> list[str]:
    """The helpers that spoil tensors like the call's in this variant, when there is no operator in it."""
    case, device = call.case, executor.device
    arrays = [array for array in (*case.inputs, *case.cotangents) if array is not None]
    arrays += [np.ones(output.shape, output.dtype) for output in call.outputs if output]
    if case.operator or device.is_cpu or not (arrays := [array for array in arrays if array.size]):
        return []
    updated = [case.inputs[at] for at in case.updated if case.inputs[at].size and case.inputs[at].ndim]

    def spoils(carry: Callable[[], list[Any]], given: list[np.ndarray]) -> bool:
        try:
            with Trace(is_on=False), dygraph_on(device):
                return not probes.are_same(carry(), given)
        except Exception as error:
            return not missing_kernel(error)

    copies = ["memory_copy_h2d", "memory_copy_d2h"]
    if spoils(lambda: probes.carried(arrays, Variant(Mode.DYGRAPH), device), arrays):
        return copies
    if spoils(lambda: probes.carried(arrays, variant, device), arrays):
        helpers = {Layout.DENSE: ["memcpy_d2h", "memcpy_h2d"], Layout.OFFSET: ["as_strided"]}
        return list(filter(device.has, helpers.get(variant.layout, ["contiguous"]))) or copies
    is_scattered = variant.layout is Layout.STRIDED
    if is_scattered and spoils(lambda: [probes.scattered(array, device) for array in updated], updated):
        return ["strided_copy"]
    return []


def candidates(
    call: Call, variant: Variant, run: Execution, wrong: Failure, executor: Executor, tested: list[str]
) -> list[str]:
    """The kernels that may have made a run go wrong. Of a gradient's, the forward ones are tried alone."""
    device = executor.device
    launched = device.own_kernels(run.launches, tested)
    if call.case.keeps_layout and "contiguous" in launched and "contiguous" not in tested:
        # If dense inputs fail too, the kernel that gathers views is cleared.
        dense = replace(call, case=replace(call.case, keeps_layout=False))
        again = executor.run([(dense.case, variant)])
        if _fails(dense, again):
            return candidates(dense, variant, again, wrong, executor, tested)
    if len(launched) < 2 or not call.case.wrt or call.case.forward:
        return launched
    case = replace(narrowed(call.case, variant), wrt=(), cotangents=())
    forward = executor.run([(case, replace(variant, alone=None))], replace(call, case=case).result_sizes())
    in_forward = device.own_kernels(forward.launches, tested)
    if wrong.is_forward:
        return in_forward or launched
    try:
        if forward.error or not _forward_is_right(call, variant, forward.seen[0], executor, tested):
            return launched
    except Failure:  # the forward pass overwrites its input, say
        return in_forward or launched
    # Of a program that several calls shared, only the names can be compared.
    later = (
        Counter(run.launches) - Counter(forward.launches)
        if len(run.seen) < 2
        else set(run.launches) - set(forward.launches)
    )
    backward = device.own_kernels([launch for launch in run.launches if launch in later], tested)
    return _after_trying_the_sum(call, variant, backward, executor, tested) or launched


def _after_trying_the_sum(
    call: Call, variant: Variant, kernels: list[str], executor: Executor, tested: list[str]
) -> list[str]:
    """Paddle adds up the gradients of a tensor that is several operands. That sum can be tried alone."""
    sources = call.sample.sources() if call.sample else []
    shared = [at for at in call.case.wrt if sources.count(at) > 1]
    if not shared or len(kernels) < 2:
        return kernels
    like, rng = call.case.inputs[shared[0]], np.random.default_rng(0)
    terms = [draw_cotangent(like.shape, like.dtype, rng) for _ in range(2)]

    def added(pair: Sequence[Any]) -> list[Any]:
        if variant.mode is Mode.DYGRAPH:
            return [pair[0] + pair[1], pair[0].add_(pair[1])]
        return [paddle.add_n(list(pair))]

    run = executor.run([(Case(added, terms, ["0", "1"], updated=frozenset({0})), Variant(variant.mode))])
    adders = set(executor.device.own_kernels(run.launches, tested)).difference(tested)
    total = sum(map(dtypes.widen, terms[1:]), dtypes.widen(terms[0]))
    is_wrong = bool(run.error or any(_difference([got], [total]) for got in run.seen[0].outputs))
    return [kernel for kernel in kernels if (kernel in adders) == is_wrong] or kernels


def _fails(call: Call, run: Execution) -> bool:
    try:
        if not run.error:
            judge(call, run.seen[0])
    except Failure:
        return True
    return bool(run.error)


def _forward_is_right(
    call: Call, variant: Variant, seen: Observation, executor: Executor, tested: list[str]
) -> bool:
    """Also in what only the backward pass reads, such as a saved mean. Raises Failure if plainly not."""
    forward = replace(call, case=replace(call.case, wrt=(), cotangents=()))
    judge(forward, seen)
    if call.case.operator:  # a classic test states no outputs beside its gradients
        others = on_cpu(forward.case, replace(variant, alone=None), tested).seen
        difference = _difference(seen.outputs, others[0].outputs) if others else Kind.MISSING
        if difference in (Kind.VALUES, Kind.ONE_ELEMENT):
            raise Failure(difference, "differs from the CPU's", is_forward=True)
        return difference is None
    if Mode.DYGRAPH not in call.modes:
        return True
    with contextlib.suppress(Exception), Trace(is_on=False), stride_kernels(False):
        with dygraph_on(executor.device):
            hidden = dygraph.hidden_results(call.case, executor.device)
        if not hidden:
            return True
        require_runnable_on_cpu(tested)
        with dygraph_on(cpu()):
            return not _difference(hidden, dygraph.hidden_results(in_float32(call.case), cpu()))
    return False


def _difference(got: list[np.ndarray | None], wider: list[np.ndarray | None]) -> Kind | None:
    coarsest = [array.dtype for array in got if array is not None]
    try:
        for array, values in zip(got, wider):
            if array is not None and values is not None:
                rule = Rule.of(*coarsest) if dtypes.is_inexact(array.dtype) else Rule()
                Expected(values.shape, array.dtype, dtypes.widen(values), rule).judge(array)
    except Difference as difference:
        return difference.kind
    return None if len(got) == len(wider) else Kind.MISSING
