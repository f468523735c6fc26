"""Which faults a campaign plants in a kernel, and by which rule the others cannot apply."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import tomli

from op_test_base.sim import faults
from op_test_base.sim.control import Kernel

# One of these a kernel, in turn: any test that runs the kernel meets them all alike.
_ENDINGS = ("error", "sticky_error", "crash", "abort", "hang")
# The faults that take turns under a trigger.
_PLAIN = ("last_element", "zeros")
# garbage is part of other faults, and tf32 adds nothing to `scaled`. Narrow indices and leaks are the
# business of the large and runtime tests.
_NOT_IN_CAMPAIGN = ("garbage", "tf32", "index16", "index32", "leak")
# These try out the runner and the timing, and say nothing about a test's samples.
_FOR_THE_RUNNER = ("explained_error", "unimplemented", "thread_crash")
_SPEED = "E16"
TRIGGERS = ("rank4", "ragged", "large", "dygraph", "static", "second", "nan", "negative")
_FLOATING = {"float16", "bfloat16", "float32", "float64", "complex64", "complex128"}
_FROM_TABLE = {"attribute": "ignored", "negative_axis": "axis", "no_axes": "axes"}


@dataclass(frozen=True)
class Mutant:
    kernel: str
    fault: str  # with its argument and trigger, as NPU_SIM_FAULT takes it after the kernel
    note: str = ""  # the name of an attribute
    left_out: str = ""  # the rule by which it cannot apply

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
        if self.trigger in faults.DTYPES:
            return "one dtype only"
        return (
            f"{'one output' if self.trigger.startswith('output') else self.trigger} only"
            if self.trigger
            else self.name
        )

    @property
    def row(self) -> str:
        """A miss under a trigger shows that no sample met the trigger, so that decides the row."""
        if not self.trigger:
            return faults.FAULTS[self.name].row
        return faults.TRIGGERS.get(self.trigger, "E7" if self.trigger.startswith("output") else "E9")

    @property
    def needs(self) -> set[str]:
        """The triggers, its own and the fault's, that a test must meet for it to strike."""
        return set(filter(faults.is_traced, faults.spell_out_fault(self.fault).split(":")[1:]))


def of_kernel(kernel: Kernel, seed: int) -> Iterator[Mutant]:
    """Every mutant of a campaign, those left out included. The seed decides what takes turns."""
    rng = random.Random(f"{seed} {kernel.name}")
    ending = rng.choice(_ENDINGS)
    for name, fault in faults.FAULTS.items():
        if name in _FOR_THE_RUNNER or fault.row == _SPEED or fault.callbacks:
            continue
        if name in _FROM_TABLE:
            yield from _on_attributes(kernel, name)
        elif name not in _NOT_IN_CAMPAIGN and (name == ending or name not in _ENDINGS):
            yield Mutant(kernel.name, name, left_out=rule_against(kernel, name))
    dtypes = [dtype for dtype in faults.DTYPES if dtype in kernel.dtypes]
    outputs = [f"output{index}" for index in range(len(kernel.outputs))]
    plain = [name for name in _PLAIN if not rule_against(kernel, name)] or ["garbage"]
    for trigger in [*TRIGGERS, rng.choice(dtypes or kernel.dtypes), *outputs]:
        # The right answer to a NaN may well be zero.
        name = rng.choice(plain[:1] if trigger in ("nan", "negative") else plain)
        yield Mutant(kernel.name, f"{name}:{trigger}", left_out=rule_against(kernel, trigger))


def by_name(kernel: Kernel, fault: str) -> Mutant:
    """A mutant that the user spelled out, whether or not a campaign would plant it."""
    mutant = Mutant(kernel.name, fault)
    rules = (rule_against(kernel, subject) for subject in (mutant.name, *mutant.trigger.split(":")))
    return Mutant(kernel.name, fault, left_out=next(filter(None, rules), ""))


def _on_attributes(kernel: Kernel, name: str) -> Iterator[Mutant]:
    found = _attributes(kernel, _FROM_TABLE[name])
    if not found:
        yield Mutant(kernel.name, name, left_out="attributes.toml lists no such attribute for the kernel")
    for note, argument in found.items():
        yield Mutant(kernel.name, f"{name}={argument}", note, rule_against(kernel, name))


def _attributes(kernel: Kernel, table: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for patterns, entry in _read("attributes.toml")[table].items():
        if _matches(kernel.name, patterns):
            found.update(entry if isinstance(entry, dict) else {"": entry})
    return found


def rule_against(kernel: Kernel, subject: str) -> str:
    """Why a fault or trigger cannot apply to the kernel; empty if it can."""
    for reason, holds, subjects in _registration_rules(kernel):
        if holds and _matches(subject, subjects):
            return reason
    for rule in _read("limits.toml")["rule"]:
        if _matches(subject, rule["faults"]) and (
            not _matches(kernel.name, rule["only"])
            if "only" in rule
            else _matches(kernel.name, rule["kernels"])
        ):
            return rule["reason"]
    return ""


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
        (
            "attributes.toml lists no such attribute for the kernel",
            not _attributes(kernel, "ignored"),
            "stale_attributes",
        ),
    ]


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


@functools.cache
def _read(name: str) -> dict[str, Any]:
    return tomli.loads((Path(__file__).parent / name).read_text("utf-8"))
