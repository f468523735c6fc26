"""Run calls on the device as far as its probes allow, and keep what each run showed."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from op_test_base.backend import Device
from op_test_base.backend.modes.run import run
from op_test_base.backend.places import require_runnable_on_cpu
from op_test_base.backend.trace import Trace
from op_test_base.core.call import Case, Observation
from op_test_base.core.findings import WAITS, Finding, Probe, wrong_helpers
from op_test_base.core.launches import Launch
from op_test_base.core.spelling import dtype_name
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Layout, Mode
from op_test_base.operators import facts
from op_test_base.probes.health import health_of


@dataclass(frozen=True)
class Execution:
    seen: list[Observation] = field(default_factory=list)
    error: Exception | None = None
    launches: list[Launch] = field(default_factory=list)
    trace: Trace = field(default_factory=Trace)


class Executor:
    def __init__(self, device: Device, kernels: Sequence[str]) -> None:
        self.device, self._kernels = device, kernels
        self.health = health_of(device)
        self._needs_views = any(map(device.works_on_views, kernels))
        self._shuns_views = any(map(device.is_hidden_by_view, kernels)) and not self._needs_views

    def spoiled(self, *which: Probe, dtypes: Sequence[str] = ()) -> Finding | None:
        return next(
            (each for each in self.health.findings() for one in which if each.spoils(one, dtypes)), None
        )

    def wrong_runtime(self) -> Finding | None:
        """A copy or a wait that a probe has shown to be wrong."""
        probes = Probe.DEVICE_COPIES, *WAITS
        return next((each for each in self.health.findings() if each.problem and each.probe in probes), None)

    def wrong_helper(self, kernels: Iterable[str]) -> Finding | None:
        """A kernel among these that a probe has reported already, unless it is the one under test."""
        wrong = wrong_helpers(self.health.findings())
        return next((wrong[name] for name in kernels if name in wrong and name not in self._kernels), None)

    def obstacle(self, case: Case, variant: Variant) -> Finding | None:
        """What keeps this variant from being run, if anything."""
        dtypes = (
            [dtype_name(array.dtype) for array in case.inputs] if variant.layout is Layout.STRIDED else []
        )
        if variant.mode is not Mode.DYGRAPH and not case.operator:
            return self.spoiled(Probe.PROGRAMS)
        if variant.layout is Layout.DENSE:
            return None
        if variant.layout is Layout.OFFSET:
            return self.spoiled(Probe.VIEWS)
        writes = [Probe.STRIDED_COPY] * bool(case.updated)
        return self.spoiled(Probe.VIEWS, Probe.CONTIGUOUS, *writes, dtypes=dtypes)

    def takes(self, layout: Layout, dtype: str | None) -> bool:
        """Whether inputs can lie so. A plugin's own `as_strided` runs only where Paddle makes no views."""
        if layout is Layout.OFFSET:
            return not (self._shuns_views and facts.MAKES_VIEWS in self._kernels)
        return layout is Layout.DENSE or self.makes_views([dtype or ""])

    def makes_views(self, dtypes: Sequence[str]) -> bool:
        """Whether Paddle may answer an operator with a view, which the plugin then has to gather."""
        if self._needs_views or self._shuns_views:
            return self._needs_views
        return not self.spoiled(Probe.VIEWS, Probe.CONTIGUOUS, dtypes=dtypes)

    def run(
        self, jobs: Sequence[tuple[Case, Variant]], result_sizes: Sequence[int] = (), is_traced: bool = True
    ) -> Execution:
        case, variant = jobs[0]
        may_make_views = not case.operator or variant.layout is Layout.STRIDED
        views = may_make_views and self.makes_views([dtype_name(array.dtype) for array in case.inputs])
        if case.keeps_layout and not views:
            jobs = [(replace(each, keeps_layout=False), how) for each, how in jobs]
        seen, raised = [], None
        with Trace(is_traced) as trace:
            try:
                if self.device.is_cpu:
                    require_runnable_on_cpu(self._kernels)
                seen = run(jobs, self.device, trace, result_sizes=result_sizes, views=views)
            except Exception as error:  # the plugin's or the test's; triage tells which
                traceback.clear_frames(error.__traceback__)  # they hold the call's tensors
                raised = error
        launches = trace.launches()
        if not raised and len(jobs) == 1 and launches:
            self.health.note_good_run(*jobs[0], views)
        return Execution(seen, raised, launches, trace)
