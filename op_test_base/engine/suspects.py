"""Narrow down, by further runs on the device, the kernels that may have made a run go wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend.errors import Caught
from op_test_base.backend.modes import dygraph
from op_test_base.backend.modes.guards import dygraph_on, stride_kernels
from op_test_base.backend.modes.run import narrowed
from op_test_base.backend.trace import Trace
from op_test_base.core.call import Call, Case, Observation
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Mode
from op_test_base.engine.executor import Execution, Executor
from op_test_base.engine.on_cpu import run_on_cpu, saved_on_cpu
from op_test_base.operators import facts
from op_test_base.oracle.compare import Difference, Expected
from op_test_base.oracle.gradient import draw_cotangent
from op_test_base.oracle.judge import Failure, is_right, judge
from op_test_base.oracle.tolerance import Rule

import paddle


def candidates(
    call: Call, variant: Variant, run: Execution, failure: Failure, executor: Executor, tested: Sequence[str]
) -> list[str]:
    """The kernels that may have made a run go wrong. Of a gradient's, the forward ones are tried alone."""
    device = executor.device
    launched = device.own_kernels(run.launches, tested)
    if call.case.keeps_layout and facts.GATHERS_VIEWS in launched and facts.GATHERS_VIEWS not in tested:
        # If dense inputs fail too, the kernel that gathers views is cleared.
        dense = call.with_case(replace(call.case, keeps_layout=False))
        again = executor.run([(dense.case, variant)])
        if again.error or not is_right(dense, again.seen[0]):
            return candidates(dense, variant, again, failure, executor, tested)
    if len(launched) < 2 or not call.case.wrt or call.case.forward:
        return launched
    case = replace(narrowed(call.case, variant), wrt=(), cotangents=())
    forward = executor.run([(case, replace(variant, alone=None))], replace(call, case=case).result_sizes())
    in_forward = device.own_kernels(forward.launches, tested)
    if failure.is_forward:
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
    call: Call, variant: Variant, kernels: list[str], executor: Executor, tested: Sequence[str]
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


def _forward_is_right(
    call: Call, variant: Variant, seen: Observation, executor: Executor, tested: Sequence[str]
) -> bool:
    """Also in what only the backward pass reads, such as a saved mean. Raises Failure if plainly not."""
    forward = replace(call, case=replace(call.case, wrt=(), cotangents=()))
    judge(forward, seen)
    if call.case.operator:  # a classic test states no outputs beside its gradients
        others = run_on_cpu(forward.case, replace(variant, alone=None), tested).seen
        difference = _difference(seen.outputs, others[0].outputs) if others else Kind.MISSING
        if difference in (Kind.VALUES, Kind.ONE_ELEMENT):
            raise Failure(difference, "differs from the CPU's", is_forward=True)
        return difference is None
    if Mode.DYGRAPH not in call.modes:
        return True
    with Caught() as caught, Trace(is_on=False), stride_kernels(False), dygraph_on(executor.device):
        hidden = dygraph.hidden_results(call.case, executor.device)
    if caught.error or not hidden:
        return not caught.error
    right = saved_on_cpu(dygraph.hidden_results, call.case, tested)
    return right is not None and not _difference(hidden, right)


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
