"""Which faults a campaign plants in a kernel, and by which rule it leaves the others out."""

from __future__ import annotations

import functools
import importlib
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import tomli

from op_test_base.core.vocabulary import Word
from op_test_base.sim import faults
from op_test_base.sim.control import Kernel
from op_test_base.tools.mutate.conjunctions import conjunction
from op_test_base.tools.mutate.orders import Terms

# One of these a kernel, in turn: any test that runs the kernel meets them all alike.
_ENDINGS = ("error", "sticky_error", "crash", "abort", "hang")
# The faults that take turns under a trigger.
_PLAIN = ("last_element", "zeros")
# garbage is part of other faults, and tf32 adds nothing to `scaled`. Narrow indices and leaks are the
# business of the large and runtime tests.
_NOT_IN_CAMPAIGN = ("garbage", "tf32", "index16", "index32", "leak")
# These imitate one formula of one kernel, and field_bugs.toml plants them there.
_OF_THE_FIELD = (
    *("nan_between", "through_one", "coarse_angle", "from_zero", "through_float"),
    *("one_pass_variance", "small_variance_lost", "rounded_quotient"),
)
# These try out the runner and the timing, and say nothing about a test's samples.
_FOR_THE_RUNNER = ("explained_error", "unimplemented", "thread_crash")
# These imitate other devices, in a few kernels.
_OF_OTHER_DEVICES = ("like_gpu", "unchecked_index", "clamped_index", "trapped_index")
_SPEED = "E16"
TRIGGERS = ("rank4", "dygraph", "static", "second", "nan", "negative")
_AXES = (0, 1, -2, -1)
FIELD = "field"
_FLOATING = {"float16", "bfloat16", "float32", "float64", "complex64", "complex128"}
_FROM_TABLE = {"attribute": "ignored", "negative_axis": "axis", "no_axes": "axes"}


class Exclusion(Word):
    IMPOSSIBLE = "impossible"  # no kernel of this operator can have the fault
    NOT_SIMULATED = "not_simulated"  # a real one can, but the campaign cannot plant it


@dataclass(frozen=True)
class LeftOut:
    kind: Exclusion
    reason: str


_NO_ATTRIBUTE = LeftOut(Exclusion.IMPOSSIBLE, "the kernel has no attribute")
_UNLISTED = LeftOut(Exclusion.NOT_SIMULATED, "attributes.toml lists no such attribute for the kernel")
_NO_CONJUNCTION = LeftOut(Exclusion.NOT_SIMULATED, "too few different calls of the kernel were found")


@dataclass(frozen=True)
class Mutant:
    kernel: str
    fault: str  # with its argument and trigger, as NPU_SIM_FAULT takes it after the kernel
    note: str = ""  # the name of an attribute
    left_out: LeftOut | None = None
    source: str = ""  # the public report of a bug that it imitates

    def __str__(self) -> str:
        return f"{self.kernel}:{self.fault}"

    @property
    def name(self) -> str:
        return self.fault.partition(":")[0].partition("=")[0]

    @property
    def trigger(self) -> str:
        return self.fault.partition(":")[2]

    @property
    def group(self) -> str:
        """Its line in the report: the fault, or else the kind of trigger."""
        if self.source or not self.trigger:
            return FIELD if self.source else self.name
        if count := self.trigger.count("where="):
            return f"where {count} conditions meet"
        if self.trigger in faults.DTYPES:
            return "one dtype only"
        return f"{'one output' if self.trigger.startswith('output') else self.trigger.partition('=')[0]} only"

    @property
    def row(self) -> str:
        """A miss under a trigger shows that no sample met the trigger, so that decides the row."""
        if self.source or not self.trigger:
            return faults.FAULTS[self.name].row
        other = "E1" if "=" in self.trigger else "E7" if self.trigger.startswith("output") else "E9"
        return faults.TRIGGERS.get(self.trigger, other)

    def may_strike(self, met: Sequence[str]) -> bool:
        """In a test whose calls of the kernel met these triggers, as the simulator's trace gives them."""
        needed = faults.spell_out_fault(self.fault).split(":")[1:]
        longest = _lengths(met)
        return set(filter(faults.is_traced, needed)) <= set(met) and all(
            longest.get(axis, 0) >= length for axis, length in _lengths(needed).items() if axis in _AXES
        )


def _lengths(triggers: Sequence[str]) -> dict[int, int]:
    found = filter(None, (re.fullmatch(r"length=(\d+)/(-?\d)", trigger) for trigger in triggers))
    return dict(sorted((int(match[2]), int(match[1])) for match in found))  # the longest of an axis stays


def of_the_field() -> Iterator[Mutant]:
    for source, planted in _read("field_bugs.toml").items():
        kernel, _, fault = planted.partition(":")
        yield Mutant(kernel, fault, source=source)


def _size_triggers(kernel: Kernel, rng: random.Random) -> list[str]:
    """Thresholds come from the seed, so that no sample can be fitted to them."""
    elements, length = (round(2 ** rng.uniform(8, 16)) for _ in range(2))
    axis = f"/{rng.choice(_AXES)}" if kernel.inputs else ""
    return [f"ragged={2 ** rng.randint(2, 8)}", f"elements={elements}", f"length={length}{axis}"]


def of_kernel(kernel: Kernel, seed: int) -> Iterator[Mutant]:
    """Every mutant of a campaign, those left out included. The seed decides what takes turns."""
    rng = random.Random(f"{seed} {kernel.name}")
    ending = rng.choice(_ENDINGS)
    for name, fault in faults.FAULTS.items():
        if (
            name in (*_FOR_THE_RUNNER, *_OF_THE_FIELD, *_OF_OTHER_DEVICES)
            or fault.row == _SPEED
            or fault.callbacks
        ):
            continue
        if name in _FROM_TABLE:
            yield from _on_attributes(kernel, name)
        elif name not in _NOT_IN_CAMPAIGN and (name == ending or name not in _ENDINGS):
            yield Mutant(kernel.name, name, left_out=rule_against(kernel, name))
    dtypes = [dtype for dtype in faults.DTYPES if dtype in kernel.dtypes]
    outputs = [f"output{index}" for index in range(len(kernel.outputs))]
    plain = [name for name in _PLAIN if not rule_against(kernel, name)] or ["garbage"]
    sizes = list(_size_triggers(kernel, rng))
    one_dtype = [rng.choice(dtypes)] if dtypes else []  # a trigger cannot name a float8 dtype
    for trigger in [*TRIGGERS, *sizes, *one_dtype, *outputs]:
        # The right answer to a NaN may well be zero.
        name = rng.choice(plain[:1] if trigger in ("nan", "negative") else plain)
        yield Mutant(kernel.name, f"{name}:{trigger}", left_out=rule_against(kernel, trigger))


def on_conditions(
    calls: Mapping[str, Sequence[Terms]], count: int, total: int, seed: int
) -> Iterator[Mutant]:
    """The kernels take turns. One whose accepted calls allow no such fault is left out, once."""
    rng = random.Random(f"{seed} {count}")
    waiting, made = rng.sample(sorted(calls), len(calls)), 0
    while waiting and made < total:
        kernel = waiting.pop(0)
        if found := conjunction(calls[kernel], count, rng):
            made += 1
            waiting.append(kernel)
            yield Mutant(kernel, ":".join(["garbage", *map(str, found)]))
        else:
            yield Mutant(kernel, "garbage", left_out=_NO_CONJUNCTION)


def by_name(kernel: Kernel, fault: str) -> Mutant:
    """A mutant that the user spelled out, whether or not a campaign would plant it."""
    mutant = Mutant(kernel.name, fault)
    rules = (rule_against(kernel, subject) for subject in (mutant.name, *mutant.trigger.split(":")))
    return Mutant(kernel.name, fault, left_out=next(filter(None, rules), None))


def _on_attributes(kernel: Kernel, name: str) -> Iterator[Mutant]:
    found = _attributes(kernel, _FROM_TABLE[name])
    if not found:
        yield Mutant(kernel.name, name, left_out=_without_attribute(kernel))
    for note, argument in found.items():
        yield Mutant(kernel.name, f"{name}={argument}", note, rule_against(kernel, name))


def _without_attribute(kernel: Kernel) -> LeftOut:
    return _UNLISTED if "has_attributes" in kernel.kinds else _NO_ATTRIBUTE


def _attributes(kernel: Kernel, table: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for patterns, entry in _read("attributes.toml")[table].items():
        if _matches(kernel.name, patterns):
            found.update(entry if isinstance(entry, dict) else {"": entry})
    return found


def rule_against(kernel: Kernel, subject: str) -> LeftOut | None:
    """Why a fault or trigger is not planted in the kernel, if it is not."""
    for reason, holds, subjects in _registration_rules(kernel):
        if holds and _matches(subject, subjects):
            return LeftOut(Exclusion.IMPOSSIBLE, reason)
    for kind in Exclusion:
        for rule in _read("limits.toml")[kind]:
            is_listed = _matches(kernel.name, rule.get("only") or rule["kernels"])
            if _matches(subject, rule["faults"]) and is_listed != ("only" in rule):
                return LeftOut(kind, rule["reason"])
    if subject == "stale_attributes" and not _attributes(kernel, "ignored"):
        return _without_attribute(kernel)
    return None


@functools.cache
def _registration_rules(kernel: Kernel) -> list[tuple[str, bool, str]]:
    """Reason, whether it holds for this kernel, and the faults and triggers that it rules out."""
    dtypes, is_gradient = set(kernel.dtypes), kernel.name.endswith("_grad")
    special = "nan nan_lost infinity zero_unsigned flush_denormals"
    return [
        (
            "the kernel has no input",
            not kernel.inputs,
            f"{special} negative offset_ignored input_overwritten",
        ),
        ("the kernel has no floating dtype", not dtypes & _FLOATING, f"{special} scaled"),
        ("the kernel has no signed dtype", dtypes <= {"bool", "uint8"}, "negative"),
        ("the kernel is not registered for that dtype", "int64" not in dtypes, "through_int32"),
        ("the kernel is not registered for that dtype", "float64" not in dtypes, "through_float32"),
        (
            "the kernel is not registered for that dtype",
            not dtypes & {"float16", "bfloat16"},
            "half_accumulator",
        ),
        ("the kernel computes no gradient", not is_gradient, "upstream_* lone_gradient"),
        ("the kernel has one output", kernel.outputs in ("t", "x"), "lone_gradient"),
        ("the kernel has one output", len(kernel.outputs) == 1, "output0"),
        ("the kernel takes no list", "l" not in kernel.inputs, "list_of_one"),
        (
            "one changed draw, or 0.2 %, leaves a valid sample",
            "random" in kernel.kinds,
            "last_element scaled",
        ),
        ("the kernel only moves data", "moves_data" in kernel.kinds, "half_accumulator"),
        (
            "Paddle has no in-place form of the operator",
            not (is_gradient or hasattr(importlib.import_module("paddle._C_ops"), f"{kernel.name}_")),
            "in_place",
        ),
    ]


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


@functools.cache
def _read(name: str) -> dict[str, Any]:
    return tomli.loads((Path(__file__).parent / name).read_text("utf-8"))
