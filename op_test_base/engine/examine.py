"""Put Trials through every mode on the device, and judge what comes back."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from op_test_base import dtypes
from op_test_base.checks.compare import Difference, Expected
from op_test_base.device import cpu
from op_test_base.device.trace import Launch
from op_test_base.engine.ledger import KernelFailure, Ledger
from op_test_base.engine.trial import Trial
from op_test_base.modes import dygraph, static
from op_test_base.modes.guards import dygraph_on
from op_test_base.records.case import Case, Observation
from op_test_base.records.evidence import Mismatch

__unittest = __tracebackhide__ = True

# A kernel sees the real sizes whatever the graph declared, so a few samples with -1 are enough.
_DYNAMIC_SAMPLES = 2
_REPEATED_SAMPLES = 2
_BYTES_PER_PROGRAM = 1 << 22


class Examiner:
    def __init__(self, ledger: Ledger, forward_kernels: Sequence[str] = (), thorough: bool = True) -> None:
        """In a gradient test a wrong output is blamed on `forward_kernels`."""
        self._ledger, self._device = ledger, ledger.device
        self._forward_kernels, self._thorough = forward_kernels, thorough
        self._views = not any(map(self._device.is_hidden_by_view, ledger.kernels))

    def examine(self, trials: Sequence[Trial]) -> None:
        with dygraph_on(self._device):
            for trial in trials:
                if "dygraph" in trial.modes:
                    self._in_dygraph(trial)
        self._in_programs(self._static_jobs(trials), "static")
        self._in_programs(self._jobs(trials, "legacy"), "legacy")
        self._ledger.evidence.samples += len(trials)

    def _in_dygraph(self, trial: Trial) -> None:
        if trial.decoy and self._thorough:
            with contextlib.suppress(Exception):  # the real call is judged, and will raise as well
                dygraph.run(trial.decoy, self._device, views=self._views, watch_memory=False)
        self._eagerly(trial, "dygraph", result_sizes=trial.result_sizes() if self._thorough else ())
        if not self._thorough or trial.form == "overflow":
            return
        self._eagerly(trial, "dygraph, on the second call", witnessed=False, watch_memory=False)
        for alone in _each_gradient_alone(trial):
            self._eagerly(alone, f"dygraph, {_alone_text(alone)}")
        if not any(array.size and array.ndim for array in trial.case.inputs):
            return
        self._eagerly(trial, "dygraph, inputs as views at an offset", witnessed=False, view_step=1)
        if self._views:
            before = dict(vars(self._ledger.evidence))
            try:
                self._eagerly(trial, "dygraph, inputs as strided views", view_step=2)
            except KernelFailure:
                if self._can_gather(trial.case):
                    raise
                vars(self._ledger.evidence).update(before)

    def _can_gather(self, case: Case) -> bool:
        """Broken copies of views fail their own tests; they must not fail every other kernel too."""
        return bool({"contiguous", "strided_copy"}.intersection(self._ledger.kernels)) or all(
            dygraph.can_copy_views(array, self._device, write_back=position in case.updated)
            for position, array in enumerate(case.inputs)
            if array.size and array.ndim
        )

    def _eagerly(self, trial: Trial, mode: str, witnessed: bool = True, **options: Any) -> None:
        launches: list[Launch] = []
        try:
            seen = dygraph.run(
                trial.case,
                self._device,
                launches=launches if witnessed else None,
                views=self._views,
                **options,
            )
        except Exception as error:
            self._ledger.record("dygraph", launches)
            self._ledger.fail_on(error, mode, trial.description)
        self._ledger.record("dygraph", launches)
        self._judge(trial, seen, mode)
        if seen.aliases and not self._aliases_by_design(trial.case, options.get("view_step", 0)):
            self._ledger.fail(seen.aliases[0], mode, trial.description)

    def _aliases_by_design(self, case: Case, view_step: int) -> bool:
        """Views and no-ops return their input's memory on the CPU as well."""
        if self._device.is_cpu:
            return True
        for retype in (lambda array: array, _as_float32):
            twin = replace(
                case,
                inputs=[retype(array) for array in case.inputs],
                cotangents=[None if array is None else retype(array) for array in case.cotangents],
            )
            with contextlib.suppress(Exception), dygraph_on(cpu()):  # the CPU may lack the dtype
                return bool(dygraph.run(twin, cpu(), views=self._views, view_step=view_step).aliases)
        return False

    def _jobs(self, trials: Sequence[Trial], mode: str) -> list[tuple[Trial, str]]:
        """A kernel that dygraph never reaches gets its decoy and its second call in the program."""
        jobs = [(trial, mode) for trial in trials if mode in trial.modes]
        if self._thorough and not any("dygraph" in trial.modes for trial in trials):
            for trial, _ in jobs[:_REPEATED_SAMPLES]:
                if trial.decoy:
                    unjudged = replace(
                        trial, case=trial.decoy, outputs=[], gradients={}, verify=lambda _: None
                    )
                    jobs = [(unjudged, mode), *jobs, (trial, f"{mode}, on the second call")]
        return jobs

    def _static_jobs(self, trials: Sequence[Trial]) -> list[tuple[Trial, str]]:
        jobs = self._jobs(trials, "static")
        if self._thorough:
            for trial, _ in [job for job in jobs if _each_gradient_alone(job[0])][:1]:
                jobs += [(alone, f"static, {_alone_text(alone)}") for alone in _each_gradient_alone(trial)]
            free = [
                trial
                for trial in trials
                if "dynamic" in trial.modes
                and any(first.ndim and first.size for first in trial.case.inputs[:1])
            ]
            jobs += [(trial, "static with -1") for trial in free[:_DYNAMIC_SAMPLES]]
        return jobs

    def _in_programs(self, jobs: list[tuple[Trial, str]], kind: str) -> None:
        batch: list[tuple[Trial, str]] = []
        size = 0
        for job in jobs:
            batch.append(job)
            size += sum(array.nbytes for array in job[0].case.inputs)
            if size > _BYTES_PER_PROGRAM or job is jobs[-1]:
                self._in_one_program(batch, kind)
                batch, size = [], 0

    def _in_one_program(self, jobs: list[tuple[Trial, str]], kind: str) -> None:
        launches: list[Launch] = []
        try:
            observations = static.run(
                [trial.case for trial, _ in jobs],
                self._device,
                launches=launches,
                dynamic=[mode.endswith("-1") for _, mode in jobs],
                legacy=kind == "legacy",
                result_sizes=[size for trial, _ in jobs for size in trial.result_sizes() if self._thorough],
            )
        except Exception as error:
            self._ledger.record(kind, launches)
            if len(jobs) > 1:
                for job in jobs:  # to name the sample
                    self._in_one_program([job], kind)
            calls = "; ".join(trial.description for trial, _ in jobs)
            self._ledger.fail_on(error, jobs[0][1], calls)
        self._ledger.record(kind, launches)
        for (trial, mode), seen in zip(jobs, observations):
            self._judge(trial, seen, mode)

    def _judge(self, trial: Trial, seen: Observation, mode: str) -> None:
        if len(seen.outputs) < len(trial.outputs) or (
            len(seen.outputs) > len(trial.outputs) and not trial.verify
        ):
            problem = f"returned {len(seen.outputs)} tensors, expected {len(trial.outputs)}"
            self._ledger.fail(problem, mode, trial.description, self._forward_kernels)
        for position, (expected, got) in enumerate(zip(trial.outputs, seen.outputs)):
            if expected:
                name = trial.output_names[position] if trial.output_names else position
                self._compare(expected, got, f"output {name}", trial, mode, self._forward_kernels)
        if trial.verify:
            try:
                trial.verify(seen.outputs)
            except AssertionError as error:
                problem = f"is not a valid result: {str(error).strip()}"
                self._ledger.fail(problem, mode, trial.description, self._forward_kernels)
        for position, expected in trial.gradients.items():
            got = seen.gradients[position]
            if got is None and expected.values is not None and not expected.values.any():
                continue  # Paddle leaves out a gradient that is zero by construction
            self._compare(expected, got, f"the gradient of input {trial.case.names[position]}", trial, mode)
        if seen.damaged:
            self._ledger.fail(f"overwrote {seen.damaged[0]}", mode, trial.description)

    def _compare(
        self, expected: Expected, got: Any, name: str, trial: Trial, mode: str, blamed: Sequence[str] = ()
    ) -> None:
        try:
            units = expected.judge(got)
        except Difference as difference:
            if difference.units is not None and not blamed:
                self._ledger.note_units(difference.units, expected.rule.allowed)
            self._ledger.evidence.mismatch = Mismatch(trial.description, mode, name, **difference.details)
            self._ledger.fail(f"{name} {difference}", mode, trial.description, blamed)
        if not blamed:
            self._ledger.note_units(units, expected.rule.allowed)


def _each_gradient_alone(trial: Trial) -> list[Trial]:
    if len(trial.gradients) < 2 or (trial.sample and trial.sample.is_together):
        return []
    # Of a long list of inputs, the ends are enough.
    positions = list(trial.gradients)
    return [
        replace(
            trial, case=replace(trial.case, wrt=(position,)), gradients={position: trial.gradients[position]}
        )
        for position in (positions if len(positions) <= 4 else (positions[0], positions[-1]))
    ]


def _alone_text(trial: Trial) -> str:
    return f"asked only for the gradient of input {trial.case.names[trial.case.wrt[0]]}"


def _as_float32(array: Any) -> Any:
    return array.astype("float32") if dtypes.is_inexact(array.dtype) else array
