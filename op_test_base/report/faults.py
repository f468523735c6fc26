"""The order of work: a run's bad calls as distinct faults, the most harmful first."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from op_test_base.core.findings import Probe, wrong_helpers
from op_test_base.core.problem import Problem
from op_test_base.core.vocabulary import Kind, Status, Trait, Word
from op_test_base.formats import workloads
from op_test_base.formats.header import Header
from op_test_base.operators import facts
from op_test_base.report.kernels import BadCall, Kernel


class Harm(Word):
    """The worst first."""

    RESTED_ON = "other checks rest on it"
    SILENT = "silently wrong"
    CRASH = "ends the process"
    REFUSAL = "raises an error"


class Symptom(Word):
    VALUES = "wrong"
    SHAPE = "gives a wrong shape"
    DTYPE = "gives a wrong dtype"
    MISSING = "gives no result"
    OVERWROTE = "overwrites other memory"
    ALIASED = "returns an input's memory"
    ACCEPTED = "accepts invalid arguments"
    BAD_INDEX = "follows an index out of range"
    RAISED = "raises"
    CRASH = "crashes"
    TIMEOUT = "hangs"

    @classmethod
    def of(cls, problem: Problem) -> Symptom:
        return cls.__members__.get((problem.kind or problem.status).name, cls.VALUES)


_HARMS = {Symptom.CRASH: Harm.CRASH, Symptom.TIMEOUT: Harm.CRASH, Symptom.RAISED: Harm.REFUSAL}
_UNUSUAL = {Trait.EMPTY, Trait.NONFINITE, Trait.ZERO_RANK, Trait.HIGH_RANK}
_USUAL_DTYPES = (None, "float32", "float16", "bfloat16", "int32", "int64", "bool")
_PLAIN_VARIANTS = {"", "dygraph", "legacy"}


@dataclass
class Fault:
    """Bad calls that go wrong in one way, and under one condition if any was found."""

    symptom: Symptom
    when: tuple[str, ...] | None
    kernels: dict[str, Kernel] = field(default_factory=dict)
    calls: list[BadCall] = field(default_factory=list)
    probe: Probe | None = None  # the first that found one of its kernels wrong

    @property
    def harm(self) -> Harm:
        is_unregistered = self.symptom is Symptom.MISSING and not self.example.problem.sample
        if self.probe or any(
            name in facts.CARRIERS or (kernel.is_callback and not name.startswith("xccl_"))
            for name, kernel in self.kernels.items()
        ):
            return Harm.RESTED_ON
        return Harm.REFUSAL if is_unregistered else _HARMS.get(self.symptom, Harm.SILENT)

    @property
    def names(self) -> list[str]:
        return sorted(self.kernels, key=lambda name: (-workloads.launches_of(name), name))

    @cached_property
    def example(self) -> BadCall:
        """Of those that are not known yet, the one that is easiest to look at."""

        def size(bad: BadCall) -> tuple[object, ...]:
            problem = bad.problem
            is_outside = self.when is not None and problem.when is None
            is_known, is_of_no_call = bad.result.status == Status.KNOWN, problem.call is None
            return (
                is_known,
                is_outside,
                is_of_no_call,
                not problem.mismatch,
                problem.size,
                bad.dtype != "float32",
            )

        return min(self.calls, key=size)

    @property
    def smallest(self) -> str:
        """The smallest call that was found to fail so, which shrinking may have made."""
        shrunk = [bad.problem.smallest for bad in self.calls if bad.problem.smallest]
        return min(shrunk, key=lambda text: ("float32" not in text, len(text)), default="") or (
            self.example.problem.sample
        )

    @property
    def sentence(self) -> str:
        """As in: crashes when `x.ndim == 0`, in float32."""
        problems = [bad.problem for bad in self.calls]
        if self.when is not None:
            clauses = " and ".join(f"`{clause}`" for clause in self.when)
            parts = [f"{self.symptom} " + (f"when {clauses}" if clauses else "in every call")]
        else:
            traits = [] if self.symptom is Symptom.BAD_INDEX else explaining_traits(problems)
            calls = " or ".join(f"`{trait}`" for trait in traits)
            parts = [self.symptom + f" in calls that are {calls}" * bool(calls)]
        variants = {problem.variant for problem in problems}
        if len(variants) == 1 and not variants & _PLAIN_VARIANTS and self.symptom is not Symptom.BAD_INDEX:
            parts.append(f"run as {variants.pop()}")
        if 0 < len(dtypes := sorted({bad.dtype for bad in self.calls if bad.dtype})) <= 3:
            parts.append(f"in {', '.join(dtypes)}")
        return ", ".join(parts)

    @property
    def extent(self) -> str:
        """As in: 9 of 212 calls."""
        total = max(len(self.calls), sum(kernel.calls for kernel in self.kernels.values()))
        return f"{len(self.calls):,} of {total:,} {'call' if total == 1 else 'calls'}"

    @property
    def untested(self) -> int:
        """The calls that went wrong in the same way, and were not held against the condition."""
        return sum(bad.problem.when is None for bad in self.calls) if self.when is not None else 0

    def rank(self) -> tuple[object, ...]:
        """Within a harm, by how many of the workloads' launches would be like its ordinary bad calls."""
        launches = sum(map(workloads.launches_of, self.kernels))
        ordinary = sum(
            bad.dtype in _USUAL_DTYPES and _UNUSUAL.isdisjoint(bad.problem.traits) for bad in self.calls
        )
        share = ordinary / max(len(self.calls), sum(kernel.calls for kernel in self.kernels.values()))
        basic = [*Probe, None].index(self.probe)  # a probe rests on those before it
        return (
            list(Harm).index(self.harm),
            basic,
            -share * (1 + launches),
            -launches,
            self.names,
            self.sentence,
        )


def in_order(broken: Iterable[Kernel], header: Header) -> list[Fault]:
    alike: dict[tuple[Symptom, str], list[tuple[Kernel, BadCall]]] = defaultdict(list)
    for kernel in broken:
        for bad in kernel.bad_calls:
            if bad.result.status != Status.KNOWN:
                alike[Symptom.of(bad.problem), _cause(kernel, bad.problem)].append((kernel, bad))
    found = [fault for (symptom, _), calls in alike.items() for fault in _by_condition(symptom, calls)]
    probed = wrong_helpers(header.findings)
    for fault in found:
        fault.probe = next((finding.probe for name, finding in probed.items() if name in fault.kernels), None)
    return sorted(found, key=Fault.rank)


def _cause(kernel: Kernel, problem: Problem) -> str:
    """Kernels share a fault if they raise the same error. A legacy form shares its operator's code."""
    stem = kernel.name.removesuffix("_raw")
    if problem.kind is not Kind.RAISED:
        return stem
    return re.sub(rf"\[[^\]]*\]|(?<![a-z0-9]){re.escape(stem)}(_raw)?(?![a-z0-9])|\d+", "", problem.headline)


def _by_condition(symptom: Symptom, calls: Sequence[tuple[Kernel, BadCall]]) -> Iterator[Fault]:
    """A drawn call outside every condition is of a further fault, unless its error says otherwise."""
    conditions = Counter(tuple(bad.problem.when) for _, bad in calls if bad.problem.when is not None)
    likeliest = max(conditions, key=conditions.__getitem__, default=None)
    explained = {bad.result.id for _, bad in calls if bad.problem.when is not None}
    faults: dict[tuple[str, ...] | None, Fault] = {}
    for kernel, bad in calls:
        when = None if bad.problem.when is None else tuple(bad.problem.when)
        is_outside = bad.problem.draw and bad.result.id in explained and likeliest != ()
        if when is None and (symptom is Symptom.RAISED or not is_outside):
            when = likeliest
        fault = faults.setdefault(when, Fault(symptom, when))
        fault.kernels[kernel.name] = kernel
        fault.calls.append(bad)
    return iter(faults.values())


def explaining_traits(problems: Iterable[Problem]) -> list[str]:
    """The fewest traits of which each problem has one; none if some problem has no trait."""
    left, chosen = [set(problem.traits) for problem in problems], []
    while left and all(left):
        counts = Counter(trait for traits in left for trait in traits)
        chosen.append(max([*(each.value for each in Trait), *counts], key=counts.__getitem__))
        left = [traits for traits in left if chosen[-1] not in traits]
    return [] if left else chosen
