"""Bring one test to its result, whatever its calls do to the worker, and find the kernels to blame."""

from __future__ import annotations

import itertools
import re
from dataclasses import replace
from functools import partial

from op_test_base.core.attempt import Attempt, Step
from op_test_base.core.findings import wrong_helpers
from op_test_base.core.launches import launches_in, own_kernels
from op_test_base.core.problem import Problem, call_hash, fingerprint, summary, with_output
from op_test_base.core.result import STATUSES, Result
from op_test_base.core.vocabulary import Kind, Mode, Status
from op_test_base.formats import schema
from op_test_base.runner import blame
from op_test_base.runner.history import DeviceHistory
from op_test_base.runner.orders import Listed, Order, Reply
from op_test_base.runner.slot import Slot
from op_test_base.runner.targets import Target
from op_test_base.supervisor.process import Death

_RAISER = re.compile(r"pd_op\.(\w+?)_? raises")  # as the executor logs it
_TRANSFER = "memcpy_d2h"
_RECENT = 6  # kernels that may have spoiled a process which dies later


class Recovery:
    """`body` stands in for the test's own, as in an Order; `answer` is what it gave."""

    def __init__(
        self, slot: Slot, history: DeviceHistory, target: Target, test: Listed, body: str | None = None
    ) -> None:
        self._body, self.answer = body, ""
        self._slot, self._history, self._target, self._test = slot, history, target, test
        self._fatal: list[Problem] = []
        self._unexplained: dict[int | None, Problem] = {}  # deaths that have not happened again, by call
        self._hung: list[str] = []
        self._is_singly = False
        self._deaths: list[Death] = []

    def result(self, following: str | None = None) -> Result:
        result = None
        while result is None:
            attempt = self._attempt(fatal=self._fatal, singly=self._is_singly or bool(self._unexplained))
            reply = self._ask(attempt, following)
            result = self._after(reply.death) if reply.death else reply.result
            self.answer = reply.answer
            self._history.slowest = max(self._history.slowest, reply.slowest)
        self._slot.tested_kernels += [*result.kernels, *result.callbacks]
        result.id, result.card, result.machine = self._test.id, self._slot.card, self._slot.machine
        if not any(problem.status is not Status.FAIL for problem in result.problems):
            for problem in self._unexplained.values():
                result.problems.append(problem)
                result.calls[problem.status] = result.calls.get(problem.status, 0) + 1
        for problem in result.problems:
            if problem.status is Status.FAIL and problem.sample:
                self._isolate(problem, problem.dtype or result.dtype)
        result.problems = _distinct(result.problems)
        if self._deaths and result.problems:
            result.signal, result.output = self._deaths[-1].signal, self._deaths[-1].output
        return finished(result, self._history.environment.device)

    def perform(self, task: str, argument: str) -> Reply:
        order = Order(
            target=self._target, test=self._test.id, attempt=self._attempt(), task=task, argument=argument
        )
        return self._slot.ask(order, self._test.subject.seconds or 0)

    def casualty(self, death: Death) -> Problem:
        """Of a task that ended the worker."""
        return casualty(step_of(death) or self._whole_test(), death, self._history)

    def _attempt(self, **fields: object) -> Attempt:
        attempt = self._history.attempt()
        return replace(attempt, hung=attempt.hung + self._hung, **fields)  # type: ignore[arg-type]

    def _ask(self, attempt: Attempt, following: str | None = None, on_cpu: list[str] | None = None) -> Reply:
        order = Order(
            target=self._target, test=self._test.id, following=following, attempt=attempt, body=self._body
        )
        return self._slot.ask(order, self._test.subject.seconds or 0, on_cpu)

    def _after(self, death: Death) -> Result | None:
        """The test's result if it cannot go on, or None to run it again."""
        if death.note and "problem" in death.note:  # it left a card that no longer works
            self._fatal.append(schema.load(Problem, death.note["problem"]))
            return None
        self._deaths.append(death)
        step = step_of(death) or self._whole_test()
        budget = max(self._slot.timeout, self._test.subject.seconds or 0)
        if death.hung is not None and death.hung < min(budget / 2, (step.seconds or budget) * 0.9):
            death.hung, step = budget, self._whole_test()  # no call hung: they were too slow together
        problem, recent = casualty(step, death, self._history), self._slot.tested_kernels[::-1][:_RECENT]
        self._hung += step.kernels if problem.status is Status.TIMEOUT else []
        wrong = wrong_helpers(self._history.findings)
        # One that has killed this test before may also have spoiled the heap in a call that survived.
        mode = step.variant and step.variant.mode
        earlier = [each.blamed for each in self._fatal if each.run and mode in (None, each.run.mode)]
        named = itertools.chain(problem.blamed, problem.suspects, *earlier)
        helpers = [name for name in named if name in wrong and name not in step.kernels]
        # Run singly, a call shares its program only with its own warm-up call.
        is_of_one_call = not step.shared or self._is_singly or bool(self._unexplained)
        if helpers and is_of_one_call:  # a probe has reported it, so this only costs the variant
            problem.accuse(helpers[:1])
            self._fatal.append(problem)
            self._unexplained.pop(None, None)
            self._is_singly = True
            return None if step.call is not None else self._test.result("skipped", wrong[helpers[0]].loss)
        if step.shared and None not in self._unexplained:
            problem.blamed, problem.suspects = [], problem.blamed + problem.suspects
            self._unexplained[None] = problem
            return None
        if not self._is_confirmed(problem, step):
            problem.blamed, problem.suspects = [], list(dict.fromkeys([*step.kernels, *recent]))
            problem.message += (
                "\n  It did not happen again in a fresh process: an earlier kernel may have spoiled this one."
            )
            self._unexplained[step.call] = problem
            return None
        self._isolate(problem, step.dtype)
        self._history.harmful.update(
            problem.blamed if death.signal == "SIGABRT" else ()
        )  # glibc found the heap spoiled
        self._history.count_death(self._test.id, step, problem, self._fatal)
        self._fatal.append(problem)
        if step.call is not None:
            return None
        result = self._test.result(problem.status, "")
        result.kernels, result.dtype = result.kernels or step.kernels[:1], result.dtype or step.dtype
        result.problems = self._fatal
        for each in self._fatal:
            result.calls[each.status] = result.calls.get(each.status, 0) + 1
        return result

    def _is_confirmed(self, problem: Problem, step: Step) -> bool:
        """A kernel that spoils the heap kills a later one, so a crash counts only once it is repeated."""
        is_known = len(problem.blamed) == 1 and self._history.has_died(problem.blamed[0], step.traits)
        is_again = step.call in self._unexplained or None in self._unexplained
        if (
            is_known
            or is_again
            or problem.status is Status.TIMEOUT
            or not self._test.subject.kernels
            and not step.variant
        ):
            return True
        if step.call is None:
            return False  # the next attempt is the repetition
        alone = step.variant if step.variant and step.variant.given_forward else None
        death = self._ask(self._attempt(only=step.call, variant=alone, singly=True, isolating=True)).death
        if death and (again := step_of(death)) and again.variant:
            problem.accuse(candidates(again, death, self._history))
        return death is not None

    def _isolate(self, problem: Problem, dtype: str | None) -> None:
        history = self._history
        # Two of the suspects may each have a fault of their own, so only a like failure shares the answer.
        error = re.sub(r"\d+", "", problem.message.partition("\n")[0]) if problem.kind == Kind.RAISED else ""
        way = problem.run and (problem.run.mode, problem.run.given_forward)
        key = frozenset(problem.suspects), dtype, f"{problem.kind} {way} {error}"
        if len(problem.suspects) == 1:  # there is no other kernel to clear
            return
        if problem.suspects and key not in history.verdicts:
            suspects = sorted(problem.suspects, key=lambda name: name not in history.blamed)
            movable = [name for name in suspects if history.can_move(name, dtype)]
            rerun = partial(self._rerun, problem)
            # In a program, the kernels after one on the CPU follow it there, so none can be tried alone.
            raiser = [name for name in _RAISER.findall(problem.message)[:1] if name in movable]
            is_raiser = raiser and rerun(raiser) is blame.Rerun.PASSES
            left = raiser if is_raiser else blame.isolate(suspects, movable, rerun)
            is_found = len(left) == 1
            more = blame.others(left[0], movable, rerun) if is_found and left[0] in movable else []
            history.verdicts[key] = ([*left, *more], []) if is_found else ([], left)
        if problem.suspects:
            problem.blamed, problem.suspects = map(list, history.verdicts[key])
        history.blamed.update(problem.blamed)

    def _rerun(self, problem: Problem, on_cpu: list[str]) -> blame.Rerun:
        # A spoiled heap may kill the process in a later mode, so a crash needs all of them.
        variant = (
            problem.run
            if problem.run and (problem.status is Status.FAIL or problem.run.given_forward)
            else None
        )
        attempt = self._attempt(only=problem.call, variant=variant, singly=True, isolating=True, cut_offs=[])
        reply = self._ask(attempt, on_cpu=on_cpu)
        if death := reply.death:
            if _TRANSFER in wrong_helpers(self._history.findings) and problem.kind != Kind.CRASH:
                return blame.Rerun.UNJUDGED  # every kernel on the CPU needs it
            kind = (
                Kind.RAISED
                if "problem" in (death.note or {})
                else Kind.CRASH
                if death.hung is None
                else Kind.TIMEOUT
            )
            return blame.Rerun.FAILS_ALIKE if kind == problem.kind else blame.Rerun.FAILS_OTHERWISE
        result = reply.result
        if result and result.problems:
            is_alike = _symptom(result.problems[0]) == _symptom(problem)
            return blame.Rerun.FAILS_ALIKE if is_alike else blame.Rerun.FAILS_OTHERWISE
        is_judged = (
            result and result.status == "pass" and result.calls.get(Status.PASS) and not result.omitted
        )
        # A variant that was lost on the way says nothing of the failure that was in it.
        is_lost = result and any(check.startswith(f"{problem.variant} was") for check in result.lost)
        return blame.Rerun.PASSES if is_judged and not is_lost else blame.Rerun.UNJUDGED

    def _whole_test(self) -> Step:
        subject, name = self._test.subject, self._test.id.partition("::")[2]
        return Step(
            [*subject.callbacks, *subject.kernels], subject.dtype, "", call_hash(name.replace("::", "."), "")
        )


def _distinct(problems: list[Problem]) -> list[Problem]:
    """A call that has gone wrong in two modes may turn out to show one fault twice."""
    found: dict[object, Problem] = {}
    for problem in problems:
        is_call = problem.call is not None and problem.blamed and problem.status is Status.FAIL
        found.setdefault((problem.call, problem.kind, *problem.blamed) if is_call else id(problem), problem)
    return list(found.values())


def _symptom(problem: Problem) -> tuple[str, str]:
    return problem.kind, problem.mismatch.tensor if problem.mismatch else ""


def step_of(death: Death) -> Step | None:
    return schema.load(Step, death.note["step"]) if death.note and "step" in death.note else None


def candidates(step: Step, death: Death, history: DeviceHistory) -> list[str]:
    """The kernels that a dead process had launched in its last step, the last one first."""
    if step.variant is None:
        return []
    if step.callbacks:
        return step.callbacks
    offered, launches = history.environment.kernels, launches_in(death.trace, Mode)
    if not launches:  # the run was not traced, or died before its first kernel
        return [name for name in step.kernels if name in offered]
    # A legacy executor does not say when it fetches an operand for a kernel that falls back to the CPU.
    has_transfer = step.variant.mode is Mode.LEGACY and any(each.backend == "CPU" for each in launches)
    transfers = [_TRANSFER] * (has_transfer and history.backend != "CPU" and _TRANSFER in offered)
    return list(
        dict.fromkeys(own_kernels(launches, history.backend, offered, step.kernels)[::-1] + transfers)
    )


def casualty(step: Step, death: Death, history: DeviceHistory) -> Problem:
    kind = Kind.CRASH if death.hung is None else Kind.TIMEOUT
    where = (
        ""
        if step.variant
        else " while Paddle's CPU computed the reference"
        if step.sample
        else " in this test"
    )
    problem = Problem(
        kind.status,
        step.sample,
        step.traits,
        str(step.variant or ""),
        fingerprint=fingerprint(step.kernels, step.hash, kind),
        message=with_output(f"the process {death.how}{where}", death.output),
        call=step.call,
        run=step.variant,
        elements=step.elements,
        origin=step.origin,
        dtype=step.dtype,
    )
    problem.accuse(candidates(step, death, history))
    return problem


def finished(result: Result, device: str) -> Result:
    """Derive from a result's problems its status, message and blame. Only the smallest keeps its map."""
    if not result.problems:
        return result
    result.status = min((problem.status.value for problem in result.problems), key=STATUSES.index)
    result.message = summary(result.problems, device, result.dtype)
    result.derive_blame()
    mapped = [problem for problem in result.problems if problem.mismatch]
    result.mismatch = mapped[0].mismatch if mapped else None
    for problem in sorted(mapped, key=lambda each: (not each.mismatch or not each.mismatch.wrong, each.size))[
        1:
    ]:
        problem.mismatch = None
    if result.units is not None and result.units <= (result.allowed_units or 0):
        result.units = result.allowed_units = None  # they are of the calls that passed
    return result
