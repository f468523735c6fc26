"""The kernels of a RankTest run in other processes. Plant the fault there, and bring back what they saw."""

from __future__ import annotations

import functools
import unittest
from dataclasses import dataclass, replace
from typing import Any

from op_test_base.ranks import member
from op_test_base.ranks.base import RankTest
from op_test_base.sim import control

_strike_counter = functools.cache(control.strike_counter)


@dataclass
class _Seen:
    calls: list[control.Calls]
    has_struck: bool


def plant(case: unittest.TestCase, mutant: str) -> None:
    """With no mutant, the ranks are only watched."""
    if isinstance(case, RankTest):
        case._run_on_a_rank = functools.partial(_run, mutant)


def calls(case: unittest.TestCase) -> list[control.Calls]:
    return [call for seen in _seen(case) if seen for call in seen.calls]


def has_struck(case: unittest.TestCase) -> bool:
    """A rank that has answered without the fault, and now does not, was struck."""
    return any(seen is None or seen.has_struck for seen in _seen(case))


def _seen(case: unittest.TestCase) -> list[Any]:
    return [reply.notes for reply in case._replies] if isinstance(case, RankTest) else []


def _run(mutant: str, *arguments: Any) -> member.Reply:
    strikes = _strike_counter()
    strikes.value = 0
    with control.planted(mutant), control.trace() as traced:
        reply = member.run_test(*arguments)
    return replace(reply, notes=_Seen(traced, bool(strikes.value)))
