"""Bring one test to its result, whatever its calls do to the worker, and find the kernels to blame."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace

from op_test_base.core.attempt import Access, Attempt, Step
from op_test_base.core.draw import Drawing
from op_test_base.core.findings import wrong_helpers
from op_test_base.core.problem import Problem, call_hash
from op_test_base.core.result import Result
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.runner import blame, deaths
from op_test_base.runner.history import DeviceHistory
from op_test_base.runner.orders import Listed, Order, Reply
from op_test_base.runner.slot import Slot
from op_test_base.runner.targets import Target
from op_test_base.supervisor.process import Death

_NOT_AGAIN = "It did not happen again in a fresh process: an earlier kernel may have spoiled this one."
_RECENT = 6  # kernels that may have spoiled a process which dies later


class Recovery:
    """`body` stands in for the test's own, as in an Order; `answer` is what it gave."""

    def __init__(
        self,
        slot: Slot,
        history: DeviceHistory,
        target: Target,
        test: Listed,
        body: str | None = None,
        drawing: Drawing | None = None,
    ) -> None:
        self._drawing, self.has_space = drawing, test.subject.has_space
        self._body, self.answer = body, ""
        self._slot, self._history, self._target, self._test = slot, history, target, test
        self._fatal: list[Problem] = []
        self._unexplained: dict[int | None, Problem] = {}  # deaths that have not happened again, by call
        self._hung: list[str] = []
        self._is_singly = False
        self._deaths: list[Death] = []
        self._is_lent = slot.is_exclusive and bool(test.subject.ranks)

    def result(self, following: str | None = None) -> Result:
        result = None
        while result is None:
            attempt = self._attempt(fatal=self._fatal, singly=self._is_singly or bool(self._unexplained))
            reply = self._ask(attempt, following)
            if reply.has_met_a_busy_card and not self._is_lent:
                self._is_lent = True
                continue
            result = self._after(reply.death) if reply.death else reply.result
            self.answer = reply.answer
            self._history.slowest = max(self._history.slowest, reply.slowest)
        self._slot.tested_kernels += [*result.kernels, *result.callbacks]
        result.id, result.card, result.machine = self._test.id, self._slot.card, self._slot.machine
        if all(problem.status is Status.FAIL for problem in result.problems):
            _add(result, self._unexplained.values())
        result.problems = _distinct(
            self._blamed(each, each.dtype or result.dtype)
            if each.status is Status.FAIL and each.sample
            else each
            for each in result.problems
        )
        if self._deaths and result.problems:
            result.signal, result.output = self._deaths[-1].signal, self._deaths[-1].output
        return result.finish(self._history.environment.device)

    def perform(self, task: str, argument: str, seconds: float = 0.0) -> Reply:
        order = Order(
            target=self._target,
            test=self._test.id,
            attempt=self._attempt(cut_offs=[]),
            task=task,
            argument=argument,
        )
        return self._slot.ask(order, max(seconds, self._test.subject.seconds or 0))

    def problem_of(self, death: Death) -> Problem:
        """Of a task that ended the worker."""
        return deaths.problem_of(death.note.step or self._whole_test(), death, self._history)

    def replace_worker(self) -> None:
        self._slot.dismiss()

    def is_not_the_devices(self, problem: Problem) -> bool:
        """Whether a drawn call goes wrong on Paddle's CPU too, by an error or a crash."""
        if problem.call is None or not problem.draw:
            return False
        if problem.kind is Kind.ERROR or not problem.run:
            return True
        dtype = problem.dtype or self._test.subject.dtype
        kernels = [name for name in problem.named if self._history.can_move(name, dtype)]
        if problem.kind is not Kind.CRASH or kernels != problem.named:
            return False
        attempt = self._attempt(only=problem.call, singly=True, isolating=True, cut_offs=[])
        return self._ask(attempt, on_cpu=kernels).death is not None

    def _attempt(self, **fields: object) -> Attempt:
        access = Access.LENT if self._is_lent else self._slot.access
        timeout = max(self._slot.timeout, self._test.subject.seconds or 0)
        attempt = replace(self._history.attempt(), drawing=self._drawing, access=access, timeout=timeout)
        return replace(attempt, hung=attempt.hung + self._hung, **fields)  # type: ignore[arg-type]

    def _ask(self, attempt: Attempt, following: str | None = None, on_cpu: list[str] | None = None) -> Reply:
        order = Order(
            target=self._target, test=self._test.id, following=following, attempt=attempt, body=self._body
        )
        return self._slot.ask(order, self._test.subject.seconds or 0, on_cpu)

    def _after(self, death: Death) -> Result | None:
        """The test's result if it cannot go on, or None to run it again."""
        if death.note.problem:  # it left a card that no longer works
            self._fatal.append(death.note.problem)
            return None
        step = death.note.step or self._whole_test()
        budget = max(self._slot.timeout, self._test.subject.seconds or 0)
        if death.hung is not None and death.hung < min(budget / 2, (step.seconds or budget) * 0.9):
            death, step = replace(death, hung=budget), self._whole_test()  # no call hung: all were too slow
        self._deaths.append(death)
        problem, recent = (
            deaths.problem_of(step, death, self._history),
            self._slot.tested_kernels[::-1][:_RECENT],
        )
        self._hung += step.kernels if problem.status is Status.TIMEOUT else []
        if helper := self._wrong_helper(
            problem, step
        ):  # a probe has reported it, so it only costs the variant
            self._fatal.append(problem.accusing([helper]))
            self._unexplained.pop(None, None)
            self._is_singly = True
            loss = wrong_helpers(self._history.findings)[helper].loss
            return None if step.call is not None else self._test.result(Status.SKIPPED, loss)
        if step.shared and None not in self._unexplained:
            self._unexplained[None] = problem.suspecting(problem.named)
            return None
        if not (confirmed := self._confirmed(problem, step)):
            problem = replace(problem, message=f"{problem.message}\n  {_NOT_AGAIN}")
            self._unexplained[step.call] = problem.suspecting([*step.kernels, *recent])
            return None
        problem = self._blamed(confirmed, step.dtype)
        if death.signal == "SIGABRT":  # glibc found the heap spoiled
            self._history.harmful.update(problem.blamed)
        if not self._drawing:  # a search leaves out the calls of a crash by its condition
            self._history.count_death(self._test.id, step, problem, self._fatal)
        self._fatal.append(problem)
        if step.call is not None:
            return None
        result = self._test.result(problem.status)
        result.kernels, result.dtype = result.kernels or step.kernels[:1], result.dtype or step.dtype
        _add(result, self._fatal)
        return result

    def _wrong_helper(self, problem: Problem, step: Step) -> str | None:
        # Run singly, a call shares its program only with its own warm-up call.
        if step.shared and not (self._is_singly or self._unexplained):
            return None
        # One that has killed this test before may also have spoiled the heap in a call that survived.
        mode, wrong = step.variant and step.variant.mode, wrong_helpers(self._history.findings)
        earlier = [each.blamed for each in self._fatal if each.run and mode in (None, each.run.mode)]
        named = itertools.chain(problem.named, *earlier)
        return next((name for name in named if name in wrong and name not in step.kernels), None)

    def _confirmed(self, problem: Problem, step: Step) -> Problem | None:
        """A kernel that spoils the heap kills a later one, so a crash counts only once it is repeated."""
        is_known = len(problem.blamed) == 1 and self._history.has_died(problem.blamed[0], step.traits)
        is_again = step.call in self._unexplained or None in self._unexplained
        is_plain = not self._test.subject.kernels and not step.variant
        if is_known or is_again or is_plain or problem.status is Status.TIMEOUT:
            return problem
        if step.call is None:
            return None  # the next attempt is the repetition
        alone = step.variant if step.variant and step.variant.given_forward else None
        death = self._ask(self._attempt(only=step.call, variant=alone, singly=True, isolating=True)).death
        if death and (again := death.note.step) and again.variant:
            return problem.accusing(deaths.candidates(again, death, self._history))
        return problem if death else None

    def _blamed(self, problem: Problem, dtype: str | None) -> Problem:
        # A spoiled heap may kill the process in a later mode, so a crash needs all of them.
        is_of_one_mode = problem.run and (problem.status is Status.FAIL or problem.run.given_forward)
        variant = problem.run if is_of_one_mode else None

        def rerun(on_cpu: list[str]) -> Reply:
            attempt = self._attempt(
                only=problem.call, variant=variant, singly=True, isolating=True, cut_offs=[]
            )
            return self._ask(attempt, on_cpu=on_cpu)

        return blame.narrowed(problem, dtype, self._history, rerun)

    def _whole_test(self) -> Step:
        subject, name = self._test.subject, self._test.id.partition("::")[2]
        return Step(
            [*subject.callbacks, *subject.kernels], subject.dtype, "", call_hash(name.replace("::", "."), "")
        )


def _add(result: Result, problems: Iterable[Problem]) -> None:
    for problem in problems:
        result.problems.append(problem)
        result.calls[problem.status] = result.calls.get(problem.status, 0) + 1


def _distinct(problems: Iterable[Problem]) -> list[Problem]:
    """A call that has gone wrong in two modes may turn out to show one fault twice."""
    found: dict[object, Problem] = {}
    for at, problem in enumerate(problems):
        is_call = problem.call is not None and problem.blamed and problem.status is Status.FAIL
        found.setdefault((problem.call, problem.kind, *problem.blamed) if is_call else at, problem)
    return list(found.values())
