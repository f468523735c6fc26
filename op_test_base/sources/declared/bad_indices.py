"""An index out of range must raise or be harmless: the kernel may touch nothing outside its tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from op_test_base.backend import cpu
from op_test_base.backend.margins import WithMargins
from op_test_base.core.attempt import Step
from op_test_base.core.call import Case, Depth
from op_test_base.core.findings import Probe
from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import call_hash
from op_test_base.core.sample import Sample
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Mode, Status
from op_test_base.engine import endings
from op_test_base.engine.context import Context
from op_test_base.engine.executor import Executor
from op_test_base.engine.judging import judge_call
from op_test_base.oracle.judge import Failure
from op_test_base.sampling.make import Make
from op_test_base.sources.checker import Checker
from op_test_base.sources.declared import defects
from op_test_base.sources.declared.calls import case_of
from op_test_base.sources.declared.defects import Defect
from op_test_base.sources.declared.description import Check, Declared, function_of, kernels_of
from op_test_base.sources.declared.plan import class_seed
from op_test_base.sources.declared.source import DeclaredSource

__unittest = __tracebackhide__ = True

CHECK = "bad_indices"  # its name in the list of Paddle's defects
_VARIANT = Variant(Mode.DYGRAPH, change="with an index out of range")
_NO_MARGINS = "without views, a read just outside an input may go unseen"
_ENDS_THE_CARD = "the error for an index out of range leaves the card unusable, so no other index was tried"


@dataclass(frozen=True)
class _Trial:
    case: Case
    kernels: tuple[str, ...]
    sample: Sample
    description: str


@dataclass(frozen=True)
class _Seen:
    harm: list[str]
    has_raised: bool


class BadIndexSource(DeclaredSource):
    """A valid call shows that the kernel runs on the device. The first harm ends the test."""

    def __init__(self, test: Declared, dtype: str) -> None:
        super().__init__(test, Check.OUTPUT, dtype)

    def judge(self, checker: Checker) -> list[Outcome]:
        context, tally = checker.context, checker.tally
        tally.result.reference = self.reference
        with self.environment():
            for call in itertools.islice(self.plan.calls(), 1):
                valid = judge_call(call.at_depth(Depth.ONE_MODE), context, tally.next_index())
                if valid.problems and not context.attempt.fatal:
                    checker.add(endings.skipped("the kernel is wrong with valid indices too"))
                checker.add(valid)
            if not _has_views(context.executor):
                checker.add(Outcome.of_loss(_NO_MARGINS))
            for outcome in self._outcomes(context) if tally.result.compared else ():
                tally.next_index()
                checker.add(outcome)
                if outcome.status is not Status.PASS or outcome.breaks_device:
                    break
        return []

    def timed_calls(self, context: Context) -> None:
        return None

    def recipe(self, index: int) -> None:
        return None

    def _outcomes(self, context: Context) -> Iterator[Outcome]:
        for sample in self._test.bad_index_samples(Make(self._dtype, class_seed(self._class, CHECK))):
            if (defect := self._listed_defect(sample)) and not _has_views(context.executor):
                yield endings.skipped(f"without views, this cannot be tried safely. {defect.explanation}")
            seen = _Seen([], False)
            for trial in self._trials(context, sample):
                if trial.case.wrt and seen.has_raised:
                    break
                step = self._step(context, trial)
                with context.watchdog.taking(step, 0.0):
                    seen = _run(context.executor, trial.case)
                    is_unusable = seen.has_raised and context.executor.health.still_works() is False
                if seen.harm:
                    yield self._harmful(context, trial, step, seen)
                elif is_unusable:
                    yield replace(Outcome.of_loss(_ENDS_THE_CARD), status=Status.PASS, breaks_device=True)
                else:
                    yield Outcome(Status.PASS)

    def _trials(self, context: Context, sample: Sample) -> Iterator[_Trial]:
        """In place comes first: a stray write then lands in the margins, and spoils nothing."""
        test, forward = self._test, self.subject.kernels
        if test.inplace_api is not None and _has_views(context.executor):
            case = case_of(sample, function_of(test, "inplace_api"), [0])
            yield _Trial(case, forward, sample, f"{forward[0]} in place{sample!r}")
        case = case_of(sample, function_of(test, "api"), test.updates)
        yield _Trial(case, forward, sample, f"{forward[0]}{sample!r}")
        backward = kernels_of(self._class, Check.GRAD)
        if backward and all(context.device.has(kernel, self._dtype) for kernel in backward):
            wrt = tuple(at for at, array in enumerate(case.inputs) if array.dtype == self._dtype)
            yield _Trial(replace(case, wrt=wrt), backward, sample, f"the gradient of {forward[0]}{sample!r}")

    def _step(self, context: Context, trial: _Trial) -> Step:
        """Its kernels answer for a crash: with the forward one on the CPU, no gradient would run."""
        name, kernels = call_hash(context.name, trial.description), list(trial.kernels)
        return Step(kernels, self._dtype, trial.description, name, variant=_VARIANT, callbacks=kernels)

    def _listed_defect(self, sample: Sample) -> Defect | None:
        listed = (each for each in defects.of_class(self._class) if each.concerns(CHECK, self._dtype))
        return next((each for each in listed if each.covers(sample.labels, Mode.DYGRAPH)), None)

    def _harmful(self, context: Context, trial: _Trial, step: Step, seen: _Seen) -> Outcome:
        # Only margins make it safe to let the CPU stray as well.
        is_safe = not trial.case.wrt and (trial.case.updated or self._test.inplace_api is None)
        if is_safe and (defect := self._listed_defect(trial.sample)):
            with context.watchdog.taking(replace(step, variant=None)):
                if _run(Executor(cpu(), trial.kernels), trial.case).harm == seen.harm:
                    return Outcome(Status.EXCUSED, defect.explanation, call=trial.description)
        outcome = context.failed(step, Failure(Kind.BAD_INDEX, seen.harm[0]), trial.kernels)
        return replace(outcome, breaks_device=True)


def _has_views(executor: Executor) -> bool:
    return not executor.spoiled(Probe.VIEWS)


def _run(executor: Executor, case: Case) -> _Seen:
    call = WithMargins(case, executor.device.place, _has_views(executor))
    run = executor.run([(call.case, _VARIANT)], [array.nbytes for array in case.inputs])
    overwritten = [f"overwrote {what}" for seen in run.seen for what in seen.damaged]
    return _Seen([*call.strays, *overwritten], bool(call.error or run.error))
