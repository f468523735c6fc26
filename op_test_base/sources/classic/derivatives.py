"""The gradients, of any order, of a program that a test has built, as Calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import cpu, internals
from op_test_base.backend.modes import static
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.backend.tensors import to_host
from op_test_base.capture.interpreter import Interpreter
from op_test_base.core.call import Call, Case, Depth, flatten
from op_test_base.core.outcome import Outcome
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import Mode, ReferenceKind
from op_test_base.engine import endings
from op_test_base.engine.conclusion import Unproven
from op_test_base.engine.context import Context
from op_test_base.engine.on_cpu import CpuFunction
from op_test_base.operators import facts
from op_test_base.oracle.accuracy import Accuracy
from op_test_base.oracle.compare import Expected
from op_test_base.oracle.expected_gradients import Reference, expected_gradients, true_gradient
from op_test_base.oracle.gradient import Precision, draw_cotangent
from op_test_base.sources.checker import Checker
from op_test_base.sources.source import Source

import paddle

__unittest = __tracebackhide__ = True

_SOURCE = "the test's program"


def case_of_program(
    program: Any, inputs: Sequence[Any], arrays: Sequence[Any], results: Sequence[Any]
) -> Case:
    """From these inputs or parameters to those results. Other parameters keep their first values."""
    names = [value.name for value in inputs]
    parameters = {each.name: each for each in program.global_block().all_parameters()}
    fed = {name: array for name, array in zip(names, arrays) if name not in parameters}
    program, results = internals.programs.as_pir(program, fed, list(results))
    startup = Interpreter(lambda name, _: None, _SOURCE, None)
    first_values = internals.programs.as_pir(paddle.static.default_startup_program(), {}, [])[0]
    with dygraph_on(cpu()):
        startup.evaluate(first_values, [])
        held = {name: to_host(value) for name, value in startup.named.items() if name in parameters}
    given = dict(zip(names, map(np.asarray, arrays)))
    given |= {name: array for name, array in held.items() if name not in given}

    def function(tensors: Sequence[Any]) -> list[Any]:
        by_name = dict(zip(given, tensors))
        return Interpreter(lambda name, _: by_name.get(name), _SOURCE, None).evaluate(program, results)

    trained = [*names, *(name for name, each in parameters.items() if not each.stop_gradient)]
    wrt = tuple(at for at, name in enumerate(given) if name in trained)
    running_statistics = frozenset(range(len(given))).difference(wrt)
    return Case(function, list(given.values()), list(given), wrt, updated=running_statistics)


def case_of_function(function: Callable[[list[Any]], Any], arrays: Sequence[Any]) -> Case:
    names = [f"x[{position}]" for position in range(len(arrays))]
    return Case(
        lambda tensors: flatten(function(list(tensors))),
        list(map(np.asarray, arrays)),
        names,
        tuple(range(len(arrays))),
    )


class Derivatives(Source):
    """Every order up to `order` is a call, so that a fault shows in the lowest that it reaches."""

    subject, reference = Subject(), ReferenceKind.PADDLE_CPU

    def __init__(self, case: Case, order: int, mode: Mode) -> None:
        self._case, self._order, self._mode = case, order, mode
        self._rng = np.random.default_rng(np.random.randint(2**31))
        self._accuracy = Accuracy((), case.inputs[0].dtype.name)

    def calls(self, context: Context) -> Iterable[Call | Outcome]:
        case = self._case
        for order in range(1, self._order + 1):
            context.watchdog.leave_step()
            on_cpu = CpuFunction(case, [Mode.DYGRAPH], ())
            wide = list(map(dtypes.widen, case.inputs))
            outputs = on_cpu.forward(wide)
            dtype = case.inputs[0].dtype
            upstream = [
                None if out is None else draw_cotangent(out.shape, dtype, self._rng) for out in outputs
            ]
            case = replace(case, cotangents=upstream)
            gradients = self._expected(case, on_cpu, wide)
            description = f"the gradient of order {order} of {_SOURCE}"
            yield Call(case, description, (self._mode,), [None] * len(outputs), gradients.copy, Depth.GUARDED)
            case = _gradient_of(case)

    def conclude(self, checker: Checker) -> None:
        """Only now is it known which kernels there are to credit."""
        tally = checker.tally
        if lacking := tuple(tally.result.fallbacks):
            checker.add(Outcome(subject=Subject(lacking)))
            checker.add(endings.unsupported(checker.context, lacking, f"Paddle ran {lacking[0]} on the CPU"))
        kernels = [each for each in tally.launched if each.endswith("_grad")] or [
            each for each in tally.launched if each not in facts.PLUMBING
        ]
        checker.add(Outcome(subject=Subject(tuple(kernels), self._case.inputs[0].dtype.name)))
        checker.conclude(Unproven.GOES_ON)

    def _expected(self, case: Case, on_cpu: CpuFunction, wide: list[np.ndarray]) -> dict[int, Expected]:
        precision = Precision.SINGLE if on_cpu.is_single else Precision.MIXED
        reference = Reference(on_cpu.forward, on_cpu.backward, wide, precision)
        truth = true_gradient(reference, case.wrt, case.cotangents, self._rng)
        return expected_gradients(truth, wide, case, lambda dtype, eps: self._accuracy.rule(dtype, eps=eps))


def _gradient_of(case: Case) -> Case:
    """The gradient is itself an operator, of the inputs and the upstream gradients."""
    count, heads = len(case.inputs), [at for at, array in enumerate(case.cotangents) if array is not None]
    wrt = (*case.wrt, *range(count, count + len(heads)))

    def function(tensors: Sequence[Any]) -> list[Any]:
        for position in wrt:
            tensors[position].stop_gradient = False
        outputs = case.function(tensors[:count])
        live = [(outputs[at], up) for at, up in zip(heads, tensors[count:]) if not outputs[at].stop_gradient]
        results, upstream = map(list, zip(*live)) if live else ([], [])
        found = static.gradients(results, [tensors[at] for at in case.wrt], upstream) if live else []
        return [each for each in found if each is not None]

    upstream = [array for array in case.cotangents if array is not None]
    names = [*case.names, *(f"upstream {at}" for at in range(count, count + len(heads)))]
    return Case(function, [*case.inputs, *upstream], names, wrt, updated=case.updated)
