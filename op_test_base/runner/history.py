"""What a run has learnt of its device so far. Every slot reads it and adds to it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from op_test_base.core.attempt import Attempt, CutOff, Step
from op_test_base.core.findings import Finding, wrong_helpers
from op_test_base.core.problem import Problem
from op_test_base.core.vocabulary import Kind, Status, Trait
from op_test_base.formats.header import Environment
from op_test_base.formats.known import KnownFailures
from op_test_base.operators import facts

_DEATHS = 3  # of one kernel on one trait, after which its calls with that trait are not run
_HALVES = ("float16", "bfloat16")


@dataclass
class DeviceHistory:
    environment: Environment = field(default_factory=Environment)
    cpu_kernels: dict[str, list[str]] = field(default_factory=dict)
    kernel_names: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    slowest: float = 0.0
    harmful: set[str] = field(default_factory=set)
    blamed: set[str] = field(default_factory=set)
    # For each way of failing, who was to blame, or else still suspect.
    blame_found: dict[object, tuple[list[str], list[str]]] = field(default_factory=dict)
    known: KnownFailures = field(default_factory=KnownFailures)
    _has_died: set[tuple[str, str]] = field(default_factory=set)  # kernel and trait
    _hung: set[str] = field(default_factory=set)
    _deaths: Counter[tuple[str, str]] = field(default_factory=Counter)
    _cut_offs: list[CutOff] = field(default_factory=list)

    @property
    def backend(self) -> str:
        return "CPU" if self.environment.device_type == "cpu" else self.environment.device_type

    def attempt(self) -> Attempt:
        return Attempt(
            self.findings,
            cut_offs=list(self._cut_offs),
            slowest=self.slowest,
            hung=sorted(self._hung.copy()),
            harmful=[*self.harmful.copy(), *wrong_helpers(self.findings)],
        )

    def can_move(self, kernel: str, dtype: str | None) -> bool:
        """Whether Paddle can run the kernel on the CPU instead."""
        dtypes = (
            self.cpu_kernels.get(kernel, [])
            if self.backend != "CPU" and kernel not in facts.VIEW_HELPERS
            else []
        )
        return dtype in dtypes or (bool(dtypes) and dtype not in _HALVES)

    def has_died(self, kernel: str, traits: list[str]) -> bool:
        return any((kernel, trait) in self._has_died for trait in traits or [""])

    def count_death(self, test: str, step: Step, problem: Problem, earlier: list[Problem]) -> None:
        """`earlier` are the test's other fatal calls. If one had no trait, none explains this one."""
        if not problem.blamed or problem.status is Status.FAIL:
            return
        kernel = problem.blamed[0] if problem.blamed[0] in step.kernels else step.kernels[0]
        self._hung.update(problem.blamed if problem.status is Status.TIMEOUT else ())
        is_explained = step.traits and all(
            other.traits for other in earlier if other.status is problem.status
        )
        trait = (
            step.traits[0] if is_explained else ""
        )  # the narrowest: an empty operand is often broadcast too
        self._has_died.add((kernel, trait))
        if any(entry.covers(problem.fingerprint) for entry in self.known.matches(test)):
            return  # else a run could pass with other calls left out
        self._deaths[kernel, trait] += 1
        if trait and self._deaths[kernel, trait] == _DEATHS:
            self._cut_offs.append(CutOff(kernel, Kind(problem.status), Trait(trait)))
        is_known = any(each.kernel == kernel and each.only_drawn for each in self._cut_offs)
        if step.draw and not is_explained and len(earlier) + 1 >= (1 if is_known else _DEATHS):
            self._cut_offs.append(CutOff(kernel, Kind(problem.status), dtype=step.dtype, only_drawn=True))
        # A kernel that dies on each call from the first is given up, the sooner if it was in another dtype.
        is_given_up = any(
            each.kernel == kernel and not (each.trait or each.only_drawn) for each in self._cut_offs
        )
        if (
            not is_explained
            and step.call == len(earlier)
            and len(earlier) + 1 >= (1 if is_given_up else _DEATHS)
        ):
            self._cut_offs.append(CutOff(kernel, Kind(problem.status), dtype=step.dtype))
