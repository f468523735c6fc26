"""Where each kernel stands after a run, dtype by dtype."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from op_test_base.core.problem import Problem
from op_test_base.core.result import Result
from op_test_base.core.vocabulary import Status, Word
from op_test_base.formats.header import Header
from op_test_base.formats.results import Run


class Standing(Word):
    """Worst first: a kernel stands as the worst of its dtypes that were tested."""

    FAIL = "fail"
    KNOWN = "known to fail"
    INCOMPLETE = "incomplete"
    LIMITED = "pass with limits"
    PASS = "pass"
    UNTESTED = "untested"
    MISSING = "missing"


_ORDER = list(Standing)


@dataclass(frozen=True)
class BadCall:
    result: Result
    problem: Problem

    @property
    def dtype(self) -> str | None:
        return self.problem.dtype or self.result.dtype


@dataclass
class Kernel:
    """Or a callback of the runtime."""

    name: str
    is_callback: bool = False
    dtypes: dict[str, Standing] = field(default_factory=dict)  # "" stands for tests without one
    bad_calls: list[BadCall] = field(default_factory=list)
    suspected: list[str] = field(default_factory=list)  # tests in which it is one of several suspects
    calls: int = 0
    spared: int = 0  # calls that were not run, for fear of another crash
    limits: dict[str, None] = field(default_factory=dict)
    limited: set[str] = field(default_factory=set)  # the dtypes that have any
    unjudged: dict[str, None] = field(default_factory=dict)  # why some of its calls were not judged
    references: dict[str, None] = field(default_factory=dict)
    nearest: dict[str, tuple[float, float]] = field(
        default_factory=dict
    )  # by dtype: units, and units allowed

    @property
    def standing(self) -> Standing:
        return min(self.dtypes.values(), key=_ORDER.index, default=Standing.UNTESTED)

    def mark(self, dtype: str | None, standing: Standing) -> None:
        self.dtypes[dtype or ""] = min(standing, self.dtypes.get(dtype or "", standing), key=_ORDER.index)


def standings(run: Run) -> dict[str, Kernel]:
    """Of every kernel that the device registers or a test names."""
    offered = run.header.kernels
    kernels = {
        name: Kernel(name, False, dict.fromkeys(dtypes, Standing.UNTESTED))
        for name, dtypes in offered.items()
    }

    def kernel(name: str, result: Result) -> Kernel:
        if name not in kernels:
            kernels[name] = Kernel(name, name not in result.kernels)
        return kernels[name]

    given = run.header.environment.kernels_from_paddle  # a plugin that does without these lacks nothing
    for result in run.results:
        for name in (
            () if result.plain else dict.fromkeys([*result.kernels, *result.callbacks, *result.at_fault])
        ):
            if name in run.header.kernels or name not in given or name in result.at_fault:
                _count(kernel(name, result), result, run.header)
    for name in run.header.environment.custom_operators:
        kernels.setdefault(name, Kernel(name, False, {"": Standing.UNTESTED}))
    for result in run.results:
        for name in kernels.keys() & result.suspects if result.suspects else ():
            kernels[name].suspected.append(result.id)
    for each in kernels.values():  # a test that was limited as a whole has marked nothing
        each.dtypes.update(
            {dtype: Standing.LIMITED for dtype in each.limited if each.dtypes.get(dtype) is Standing.PASS}
        )
    asked = run.header.options.kernels  # a test of one of them may need others too
    return {
        name: each
        for name, each in sorted(kernels.items())
        if not (asked and each.standing is Standing.MISSING and name not in asked)
    }


def _count(kernel: Kernel, result: Result, header: Header) -> None:
    name, dtype, offered = kernel.name, result.dtype, header.kernels
    is_own = name in result.kernels or name in result.callbacks
    if is_own:
        kernel.calls += sum(result.calls.values())
    if name in result.at_fault:
        problems = [each for each in result.problems if name in each.blamed] or [as_problem(result)]
        kernel.bad_calls += [BadCall(result, problem) for problem in problems]
        kernel.calls += 0 if is_own else len(problems)
        for each in {problem.dtype or dtype for problem in problems}:
            is_registered = each in offered.get(name, ()) or name not in offered
            standing = Standing.KNOWN if result.status == Status.KNOWN else Standing.FAIL
            kernel.mark(each if is_registered else None, standing)
    if not is_own:
        return
    for problem in result.problems:
        if not problem.blamed and (name in problem.suspects or not problem.suspects):
            kernel.mark(problem.dtype or dtype, Standing.INCOMPLETE)
    limits = [each for each in result.relaxed if each in header.relaxations]
    limits += [result.message] * (result.status == Status.KNOWN and not result.was)
    for omission in result.omitted:
        if omission.status == Status.LIMITED:
            limits.append(omission.reason)
        elif name in (omission.kernels or [name]):
            kernel.unjudged[omission.reason] = None
        if omission.status == Status.SKIPPED:
            kernel.mark(omission.dtype or dtype, Standing.INCOMPLETE)
            kernel.spared += len(omission.fingerprints) * (omission.fatal_kernel == name)
    kernel.limits.update(dict.fromkeys(limits))
    kernel.limited.update([dtype or ""] if limits else ())
    if result.status == Status.PASS or (result.status == Status.SKIPPED and result.compared and limits):
        if _is_incidental(result):
            return
        kernel.mark(dtype, Standing.PASS)
        kernel.references.update(dict.fromkeys([result.reference] if result.reference else ()))
        if result.units is not None and result.allowed_units:
            pairs = [(result.units, result.allowed_units), kernel.nearest.get(dtype or "", (0.0, 1.0))]
            kernel.nearest[dtype or ""] = max(pairs, key=lambda pair: pair[0] / pair[1])
    elif result.status == Status.UNSUPPORTED and (
        name in result.missing or (name not in offered and not kernel.is_callback)
    ):
        kernel.mark(dtype, Standing.MISSING)


def _is_incidental(result: Result) -> bool:
    """A test written by hand about several operators is about something else, and makes a call of each."""
    operators = {re.sub(r"(_(double|triple|grad|raw))+$", "", name) for name in result.kernels}
    return result.reference is None and bool(result.calls) and len(operators) > 1


def as_problem(result: Result) -> Problem:
    """For results of the first release, which have one failure and no calls."""
    mismatch = result.mismatch
    sample, variant = (mismatch.sample, mismatch.mode) if mismatch else ("", "")
    return Problem(
        Status(result.was or result.status), sample, [], variant, message=result.message, mismatch=mismatch
    )
