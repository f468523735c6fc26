"""Judge one pass of a model's call, on the very inputs that the device gave it.

An error that came in with the inputs is thereby never the call's own. Judging ends at the first wrong
call, since all that follows works on spoiled values; the model goes on, to show what becomes of it.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import errors, signatures
from op_test_base.capture.invocation import Invocation
from op_test_base.capture.stopping import Stopper, in_main_thread
from op_test_base.core.attempt import Note, Step
from op_test_base.core.call import Call, Observation
from op_test_base.core.errors import explain
from op_test_base.core.launches import Launch
from op_test_base.core.outcome import Outcome, nearest_to_its_limit
from op_test_base.core.problem import Origin, Problem, call_hash
from op_test_base.core.subject import Subject
from op_test_base.core.traits import traits_of
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Mode, Status, Trait
from op_test_base.engine import outcomes
from op_test_base.engine.judging import judge_call
from op_test_base.engine.limits import limit_on
from op_test_base.formats import device_file
from op_test_base.formats.model import Point
from op_test_base.model import random_draws
from op_test_base.model.ledger import Ledger
from op_test_base.model.random_draws import Draw, Unjudgeable
from op_test_base.operators import facts
from op_test_base.oracle.accuracy import Accuracy
from op_test_base.oracle.judge import Failure, compared, judge
from op_test_base.sources.captured import calls, view_gradients
from op_test_base.sources.captured.reference import CpuReference, CpuRefusal
from op_test_base.sources.checker import Checker
from op_test_base.supervisor import child

import paddle

_MOST_UNCOLLECTED = 1 << 24  # elements of inputs
_ELEMENTS_PER_SECOND = 1e7  # of a reference, which sets the watchdog's patience
_SECONDS_AFTER_A_PROBLEM = 120.0
_AFTER_A_PROBLEM = "it came after the first wrong call"


@dataclass
class Pass:
    """The forward pass of one call, or a backward one."""

    invocation: Invocation
    origin: Origin
    name: str  # the same in the run on the CPU
    arrays: list[np.ndarray]
    index: int = 0
    has_views: bool = False  # among its inputs
    updated: frozenset[int] = frozenset()
    stated: list[str | None] = field(default_factory=list)  # the dtypes of its outputs
    launches: list[Launch] = field(default_factory=list)
    forward_launches: list[Launch] = field(default_factory=list)
    wrt: tuple[int, ...] = ()
    upstream: list[np.ndarray | None] = field(default_factory=list)
    drift: float | None = None
    draw: Draw | None = None  # of a random operator
    mode: Mode = Mode.DYGRAPH
    likely_kernels: list[str] | None = None  # where they do not follow from its operator


class Judge:
    def __init__(self, checker: Checker, ledger: Ledger, stopper: Stopper) -> None:
        self._checker, self._context, self._result = checker, checker.context, checker.tally.result
        self._device, self._ledger, self._stopper = checker.context.device, ledger, stopper
        self._open_step = contextlib.ExitStack()
        self.judged_kernels: set[str] = set()
        # The other threads have the odd numbers, so that a call of the main one has the same in every run.
        self._numbers = {True: itertools.count(0, 2), False: itertools.count(1, 2)}
        self._uncollected, self._is_past_the_wanted = 0, False

    @property
    def is_judging(self) -> bool:
        return not self._result.problems

    def begin(self, this: Pass) -> None:
        """Give the pass its number. A crash from here on is its own."""
        only, this.index = self._context.attempt.only, next(self._numbers[in_main_thread()])
        self._is_past_the_wanted |= this.index == only
        if self.is_judging and device_file.current().limits:
            self._stop_at_a_limit(this)
        self.watch(this)

    def watch(self, this: Pass) -> None:
        self._open_step.close()
        if self.is_judging:
            step = self._step(this)
            self._open_step.enter_context(
                self._context.watchdog.taking(step, step.elements / _ELEMENTS_PER_SECOND)
            )
        else:
            child.allow(_SECONDS_AFTER_A_PROBLEM)

    def leave(self) -> None:
        """A crash from here on is in the model's own code, and no fault of the last call."""
        self._open_step.close()
        if self.is_judging:
            self._context.watchdog.leave_step()

    def stop_after_the_wanted(self) -> None:
        """The runner may repeat the model only to find whom one call's failure is due to."""
        if self._is_past_the_wanted:
            self._stopper.stop()

    def settle(self, this: Pass, seen: Observation) -> Point:
        """Judge what the pass gave, against the CPU."""
        return self.settle_by(this, lambda: self._outcome(this, seen))

    def settle_by(self, this: Pass, check: Callable[[], Outcome]) -> Point:
        """`check` may raise Failure and Unjudgeable."""
        origin = this.origin
        point = Point(origin.step, this.invocation.op, origin.where, origin.is_backward, drift=this.drift)
        if not self.is_judging:
            self._ledger.leave_unjudged(this.launches, _AFTER_A_PROBLEM)
        # What Paddle did on the CPU, or by strides alone, says nothing of the device.
        if not self._wants(this) or not (self._ledger.own(this.launches) or self._context.attempt.isolating):
            return point
        with self._apart(this):
            try:
                outcome = check()
            except Failure as failure:
                outcome = self._failed(this, failure)
            except (CpuRefusal, Unjudgeable) as doubt:
                cause = "Paddle's CPU gives no reference for it: " * isinstance(doubt, CpuRefusal)
                self._ledger.leave_unjudged(this.launches, f"{cause}{doubt}")
                return point
        point.wrong, error = self._report(this, outcome), nearest_to_its_limit(outcome.errors)
        if point.wrong or outcome.status is Status.PASS:
            self.judged_kernels.update(each.kernel for each in this.launches)
            stated = [np.empty(0, name) for name in this.stated if name]
            eps = float(dtypes.finfo(np.dtype(calls.coarsest([*this.arrays, *stated]))).eps)
            point.error = error[0] * eps if error else float(point.wrong)
        else:
            self._ledger.leave_unjudged(this.launches, outcome.reason or "its call could not be made again")
        return point

    def raised(self, this: Pass, error: Exception) -> None:
        """An error that the CPU gives too is the model's own, and the model may be expecting it."""
        self._open_step.close()
        if not self.is_judging or errors.undifferentiable(error):
            return
        with self._apart(this):
            try:
                self._call(this)
            except CpuRefusal:
                return
        if (kernel := errors.missing_kernel(error)) and (absent := self._absent(kernel, this, error)):
            self._ledger.note_missing(absent)
            reason = f"{this.origin} needs {kernel} in {absent[0].dtype}, for which Paddle has no fallback"
            self._end_early(Outcome(Status.UNSUPPORTED, reason))
        kernels = self._device.own_kernels(this.launches)[::-1]
        self._report(this, self._context.failed(self._step(this), Failure.raised(error), kernels))
        origin = this.origin
        self._ledger.write(
            Point(origin.step, this.invocation.op, origin.where, origin.is_backward, wrong=True)
        )

    def made_again(self, this: Pass) -> Outcome:
        """On the device, apart from the model. Raises CpuRefusal."""
        return self._made_again(this, self._call(this))

    def _wants(self, this: Pass) -> bool:
        return self.is_judging and self._context.attempt.only in (None, this.index)

    def _outcome(self, this: Pass, seen: Observation) -> Outcome:
        op = this.invocation.op
        if reason := signatures.refusal(op):
            raise Unjudgeable(reason)
        free = facts.FREE_OUTPUTS.get(signatures.stem(op), ())
        if any(each is not None and each.any() for at, each in enumerate(this.upstream) if at in free):
            raise Unjudgeable(f"the gradient of {op} has no single right value")
        call = self._call(this)
        if this.draw:
            if (certain := this.draw.without_chance()) and (
                plain := self.made_again(replace(this, invocation=certain, draw=None))
            ).problems:
                return plain
            with self._context.watchdog.taking(self._step(this)):
                call = this.draw.held_to(call, seen)
        shown = call.with_case(call.case, outputs=[], verify=None) if call.case.wrt else call
        try:
            found = judge(shown, seen)
        except Failure as failure:
            return self._narrowed(
                this, self._failed(this, failure), this.draw.repeatable(call) if this.draw else call
            )
        return outcomes.passed(compared(shown, seen), found)

    def _narrowed(self, this: Pass, first: Outcome, call: Call | None) -> Outcome:
        """The engine tells a gradient kernel's fault from that of a forward one, if it shows again."""
        problems = self._made_again(this, call).problems if call else ()
        if problems and not problems[0].named and facts.WRITES_INTO_VIEWS in first.problems[0].named:
            culprit = view_gradients.kernel_at_fault(
                self._device, [this.arrays[0].shape], this.arrays[0].dtype
            )
            return replace(first, problems=(first.problems[0].accusing([culprit]),))
        is_telling = problems and (problems[0].named or problems[0].kind is Kind.ERROR)
        return replace(first, problems=problems) if is_telling else first

    def _call(self, this: Pass) -> Call:
        """Raises CpuRefusal."""
        self._uncollected += sum(array.size for array in this.arrays)
        kernels = [each.kernel for each in (*this.launches, *this.forward_launches)]
        accuracy = Accuracy(kernels, calls.coarsest(this.arrays))
        self._checker.add(Outcome(relaxed=tuple(accuracy.reasons)))
        case = calls.case_of(this.invocation, this.arrays, this.updated, this.wrt, this.upstream)
        self._open_step.close()
        with self._context.watchdog.taking(self._step(this, on_cpu=True)):
            truth = CpuReference(this.invocation, case, accuracy)
        return calls.call_of(this.invocation, case, truth, this.stated, this.origin)

    def _made_again(self, this: Pass, call: Call) -> Outcome:
        subject = replace(self._subject(this.launches), forward=self._subject(this.forward_launches).kernels)
        context = replace(self._context, subject=subject, name=f"{self._context.name} {this.name}")
        return judge_call(call, context, this.index)

    def _failed(self, this: Pass, failure: Failure) -> Outcome:
        return self._context.failed(self._step(this), failure, self._device.own_kernels(this.launches))

    def _step(self, this: Pass, on_cpu: bool = False) -> Step:
        """Before the call has run, its kernel is a guess from its operator."""
        guess = [signatures.stem(this.invocation.op) + "_grad" * this.origin.is_backward]
        subject = self._subject(this.launches)
        return Step(
            list(subject.kernels) or (guess if this.likely_kernels is None else this.likely_kernels),
            subject.dtype or next((array.dtype.name for array in this.arrays), None),
            this.invocation.describe(this.arrays),
            call_hash(self._context.name, this.name),
            variant=None if on_cpu else Variant(this.mode),
            call=this.index,
            elements=sum(array.size for array in this.arrays),
            origin=this.origin,
        )

    def _subject(self, launches: Sequence[Launch]) -> Subject:
        return calls.subject_of(
            [f"{each.kernel} {each.dtype}" for each in self._ledger.own(launches) if each.dtype]
        )

    def _absent(self, kernel: str, this: Pass, error: Exception) -> list[Launch]:
        """The launches that the device has no kernel for."""
        names = dict.fromkeys(array.dtype.name for array in this.arrays)
        lacking = [name for name in names if not self._device.has(kernel, name)]
        return [
            Launch(kernel, name, "CPU")
            for name in sorted(lacking, key=lambda name: name not in str(error))[:1]
        ]

    def _stop_at_a_limit(self, this: Pass) -> None:
        traits = traits_of(this.arrays, [], signatures.is_update(this.invocation.op))
        step = self._step(this)
        if limit := limit_on(
            sorted(traits | {Trait.VIEW} if this.has_views else traits),
            step.kernels,
            step.dtype,
            operations=lambda: [this.invocation.operation(this.arrays)],
        ):
            needed = [Launch(kernel, step.dtype or "", "") for kernel in step.kernels]
            self._ledger.list_unjudged(needed, f"the model needs it beyond a limit of the device: {limit}")
            self._end_early(Outcome(Status.LIMITED, f"{this.origin} is beyond a limit: {limit}"))

    def _end_early(self, outcome: Outcome) -> NoReturn:
        self._checker.add(outcome)
        self._stopper.stop()

    def _report(self, this: Pass, outcome: Outcome) -> bool:
        """Returns whether the call was wrong."""
        if outcome.status is Status.PASS:
            self._checker.add(Outcome(Status.PASS, compared=outcome.compared, errors=outcome.errors))
        if not outcome.problems or (problem := outcome.problems[0]).kind is Kind.ERROR:
            return False
        self._checker.add(Outcome.of_problem(problem, nearest_to_its_limit(outcome.errors)))
        self._result.dtype = self._step(this).dtype
        self._open_step.close()
        if self._context.attempt.only is not None:
            self._stopper.stop()
        # Spoiled values may yet crash a kernel that is right. The runner then keeps to this problem.
        child.note(Note(problem=problem))
        return True

    @contextlib.contextmanager
    def _apart(self, this: Pass) -> Iterator[None]:
        """From the model: from its trace, its generators and its `no_grad`.

        An error of ours would else reach the model, which may take it for its own, or swallow it.
        """
        try:
            with (
                paddle.set_grad_enabled(True),
                random_draws.generators_kept(bool(this.draw) or this.invocation.is_random),
            ):
                yield
        except Exception as error:
            text = f"npu-qualify failed as it judged {this.invocation.op} ({this.origin}): {explain(error)}"
            name = call_hash(self._context.name, this.name)
            self._end_early(Outcome.of_problem(Problem.of_test(Kind.ERROR, [], name, text)))
        finally:
            self._ledger.skip()
            # A reference is a cycle of few objects and many bytes, which Python is slow to collect.
            if self._uncollected > _MOST_UNCOLLECTED:
                self._uncollected = 0
                gc.collect()
