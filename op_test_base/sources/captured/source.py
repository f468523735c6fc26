"""The calls of a capture that have one kernel, pass and dtype, as a Source."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from op_test_base.backend import current, signatures
from op_test_base.core import settings
from op_test_base.core.attempt import Step
from op_test_base.core.call import Call
from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import call_hash
from op_test_base.core.sample import Sample
from op_test_base.core.spelling import Code
from op_test_base.core.vocabulary import ReferenceKind
from op_test_base.engine.conclusion import Unproven, unseen_kernels
from op_test_base.engine.context import Context
from op_test_base.operators import facts
from op_test_base.sources.captured import view_gradients
from op_test_base.sources.captured.calls import NotReplayable, Replay
from op_test_base.sources.checker import Checker
from op_test_base.sources.python_writer import PythonWriter
from op_test_base.sources.source import Recipe, Source

__unittest = __tracebackhide__ = True


class CapturedSource(Source):
    reference, checks_names, is_a_model = ReferenceKind.PADDLE_CPU, False, True

    def __init__(self, _: object, replays: Sequence[Replay]) -> None:
        forward = dict.fromkeys(kernel for replay in replays for kernel in replay.forward_kernels)
        self._replays, self.seed = replays, settings.seed()
        self.subject = replace(replays[0].subject, forward=tuple(forward))

    def calls(self, context: Context) -> Iterator[Call | Outcome]:
        return (call for _, call in self._built(context))

    timed_calls = calls

    def relaxed(self) -> list[str]:
        return [reason for replay in self._replays for reason in replay.accuracy().reasons]

    def conclude(self, checker: Checker) -> None:
        doubt, lost = unseen_kernels(checker.tally), checker.tally.result.lost
        # Paddle does not log a gathering that is asked for. It raises rather than fall back.
        if self.subject.kernels == (facts.GATHERS_VIEWS,):
            makes_views = checker.context.executor.makes_views([self.subject.dtype or ""])
            doubt = None if makes_views else "Paddle makes no views with gaps on this device"
        result = checker.tally.result
        if self.subject.kernels == (facts.WRITES_INTO_VIEWS,) and result.problems:
            shapes, dtype = (
                [each.call.tensors[0].shape for each in self._replays],
                np.dtype(self.subject.dtype),
            )
            culprit = [view_gradients.kernel_at_fault(checker.context.device, shapes, dtype)]
            result.problems = [
                each.accusing(culprit) if each.mismatch and each.blamed == [facts.WRITES_INTO_VIEWS] else each
                for each in result.problems
            ]
        checker.conclude(Unproven.IS_SKIPPED, doubt, lost[0] if lost else "its results have no elements")

    def recipe(self, index: int) -> Recipe:
        built = self._built(Context(current(), self.subject))
        recipes = (CapturedRecipe(replay, call) for replay, call in built if isinstance(call, Call))
        return next(itertools.islice(recipes, index, None))

    def _built(self, context: Context) -> Iterator[tuple[Replay, Call | Outcome]]:
        for number, replay in enumerate(self._replays):
            # Calls are counted from 0 upwards, and a reference comes before its call has a number.
            step = Step([], None, replay.call.op, call_hash(replay.call.identity, ""), call=-1 - number)
            try:
                if any(problem.call == step.call for problem in context.attempt.fatal):
                    raise NotReplayable("the inputs that were drawn for it kill Paddle's CPU")
                with context.watchdog.taking(step):
                    call = replay.build()
                yield replay, call
            except NotReplayable as reason:
                yield replay, Outcome.of_loss(f"a call of {replay.call.op} was not replayed, since {reason}")


class CapturedRecipe(Recipe):
    def __init__(self, replay: Replay, call: Call) -> None:
        self._replay, self._invocation = replay, replay.draw()[0]
        self.call, self.kernels = call, replay.forward_kernels or replay.subject.kernels

    def like(self, model: Call, sample: Sample, warm_up: Sample | None) -> Call:
        return self._replay.on(self._invocation, sample.args)

    def body(self, call: Call, writer: PythonWriter) -> str:
        case, op = call.case, self._invocation.op
        tensors = [Code(f"x[{position}]") for position in range(len(case.inputs))]
        args, kwargs = self._invocation.arguments(tensors, spelled=Code)
        if op in signatures.METHODS:
            made = (
                f"({writer.expression(args[0])}).{op.removeprefix('Tensor.')}({writer.arguments(*args[1:])})"
            )
        else:
            made = f"paddle._C_ops.{op}({writer.arguments(*args, **kwargs)})"
        # A leaf may not be overwritten.
        copies = [f"x[{at}] = x[{at}].clone()" for at in self._replay.updated if case.wrt]
        ending = [made, "return [x[0]]"] if op == signatures.SETITEM else [f"return flatten({made})"]
        return "\n    ".join(["x = list(x)"] * bool(copies) + copies + ending)
