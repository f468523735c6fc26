"""What this process has learnt of a device. It outlives a test, as the device does."""

from __future__ import annotations

from functools import cache

import numpy as np

from op_test_base.backend import Device, waits
from op_test_base.backend.errors import Caught
from op_test_base.backend.modes.run import run
from op_test_base.backend.trace import Trace
from op_test_base.core.call import Case
from op_test_base.core.findings import WAITS, Finding
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Mode
from op_test_base.probes import basics
from op_test_base.probes.carriers import carried
from op_test_base.supervisor.watchdog import Watchdog

_SMALL = 1 << 14  # bytes of a run that is kept, to be tried again as a sign of life


class Health:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._findings: list[Finding] | None = None
        self._unreported: list[Finding] = []
        self._last_good: tuple[Case, Variant, bool] | None = None

    def adopt(self, findings: list[Finding] | None) -> None:
        """Those of the runner, which reports them itself."""
        if findings is not None and not self._device.is_cpu:
            self._findings = findings
            self._heed_waits()

    def _heed_waits(self) -> None:
        if any(each.problem and each.probe in WAITS for each in self.findings()):
            waits.distrusted_cards.add(self._device.paddle_name)

    def findings(self) -> list[Finding]:
        """Without a runner the probes run here, once."""
        if self._findings is None:
            self._findings = []
            for probe in basics.PROBES:
                if probe.can_run_after(self._findings):
                    self._findings.append(basics.probe(probe, self._device, Watchdog()))
            self._unreported = list(self._findings)
            self._heed_waits()
        return self._findings

    def take_unreported(self) -> list[Finding]:
        taken, self._unreported = self._unreported, []
        return taken

    def note_good_run(self, case: Case, variant: Variant, views: bool) -> None:
        if sum(array.nbytes for array in case.inputs) < _SMALL:
            self._last_good = case, variant, views

    def still_works(self) -> bool | None:
        """After an error: whether the last run that raised none still raises none. None if there was none."""
        with Caught(), Trace(is_on=False) as trace:
            carried([np.arange(8, dtype=np.float32)], Variant(Mode.DYGRAPH), self._device)
            if self._last_good is None:
                return None
            case, variant, views = self._last_good
            return bool(run([(case, variant)], self._device, trace, views=views))
        return False


@cache
def health_of(device: Device) -> Health:
    return Health(device)
