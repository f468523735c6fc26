"""All that judging a call needs to know of the test that it belongs to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from op_test_base.backend import Device
from op_test_base.core.attempt import Attempt, Step
from op_test_base.core.call import Call, NumberedCall, Observation
from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import Mismatch, call_hash
from op_test_base.core.subject import Subject
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Kind, Layout, Trait
from op_test_base.engine.executor import Executor
from op_test_base.oracle.judge import Failure
from op_test_base.supervisor.watchdog import Watchdog

# The reason why a run was expected to end as it has, if it was.
ExpectedFailure = Callable[["Context", Call, Variant, Exception | Observation], str | None]
# Whether a wrong result is due to these particular elements, on which Paddle's CPU is wrong too.
Unlucky = Callable[["Context", Call, Variant, Observation], bool]


@dataclass(frozen=True)
class Context:
    device: Device
    subject: Subject
    name: str = ""  # the test's class and method
    watchdog: Watchdog = field(default_factory=Watchdog)
    runs_on_cpu: bool = True  # off for the vendor's own code, and for samples that crash Paddle's CPU
    expected_failure: ExpectedFailure | None = None
    is_unlucky: Unlucky | None = None

    @property
    def attempt(self) -> Attempt:
        return self.watchdog.attempt

    @property
    def asks_cpu(self) -> bool:
        """Whether Paddle's CPU can give a second opinion."""
        return self.runs_on_cpu and not self.device.is_cpu

    @cached_property
    def executor(self) -> Executor:
        return Executor(self.device, self.subject.kernels)

    def about(self, subject: Subject | None) -> Context:
        return replace(self, subject=subject) if subject and subject != self.subject else self

    def step(self, numbered: NumberedCall, variant: Variant | None, shared: bool = False) -> Step:
        call, name = numbered.call, numbered.hash
        is_view = variant is not None and variant.layout is not Layout.DENSE
        held = call.traits | {Trait.VIEW} if is_view else call.traits
        traits = [trait.value for trait in Trait if trait in held] if held else []
        # A crash has no variant in its fingerprint, and that of the forward kernel may be a known one.
        if variant and variant.given_forward:
            name = call_hash(name, "given forward", name.startswith("r"))
        return Step(
            self.subject.all_kernels,
            self.subject.dtype,
            call.description,
            name,
            traits,
            variant,
            numbered.index,
            shared=shared,
            elements=call.elements,
            origin=call.origin,
            draw=call.draw,
        )

    def on_device(self, numbered: NumberedCall, variant: Variant) -> contextlib.AbstractContextManager[None]:
        """A crash or a hang in the block is the device's, in this call."""
        return self.watchdog.taking(self.step(numbered, variant), numbered.effort)

    def on_cpu(self, numbered: NumberedCall) -> contextlib.AbstractContextManager[None]:
        """A crash in the block is that of the reference."""
        return self.watchdog.taking(self.step(numbered, None))

    def failed(self, step: Step, failure: Failure, kernels: Sequence[str], output: str = "") -> Outcome:
        """`kernels` may be at fault, the likeliest first."""
        if failure.is_forward and self.subject.forward:
            step = replace(step, kernels=list(self.subject.forward))
        problem = step.problem(
            failure.kind, failure.text, [] if failure.kind is Kind.ERROR else kernels, output
        )
        if failure.tensor:
            mismatch = Mismatch(step.sample, problem.variant, failure.tensor, **failure.details)
            problem = replace(problem, mismatch=mismatch)
        return Outcome.of_problem(problem, failure.error)
