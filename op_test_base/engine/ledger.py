"""Keep account of where a test's kernels ran, and word its failures."""

from __future__ import annotations

import re
import unittest
from collections.abc import Iterable, Sequence
from typing import NoReturn

from op_test_base.device import Device
from op_test_base.device.trace import Launch
from op_test_base.records.errors import Unsupported
from op_test_base.records.evidence import Evidence

__unittest = __tracebackhide__ = True

_MISSING_KERNEL = re.compile(
    r"kernel `(\w+)` is not registered|not found kernel for \[(\w+)\]|\((\w+)\) does not have kernel for"
    r"|no kernels which are registered in the (\w+) operator"
    # Registered for the CPU, but only to refuse.
    r"|Do not support (\w+) for cpu kernel|float16 can only be used on [\s\S]*\[operator < (\w+)"
)
# Paddle's own plumbing around every program.
_PLUMBING = re.compile(r"data|feed|fetch(_v2)?|shadow_\w+|memcpy\w*|full_int_array|shape(64)?")


class KernelFailure(AssertionError):
    """A kernel gave a wrong result or raised."""

    mode = ""


class Ledger:
    """A test passes only if each of its kernels was seen on the device, and none of them on the CPU."""

    def __init__(
        self, device: Device, kernels: Sequence[str], dtype: str | None, evidence: Evidence, rerun: str
    ) -> None:
        self.device, self.kernels, self.dtype = device, tuple(kernels), dtype
        self.evidence, self._rerun = evidence, rerun
        self._seen: dict[str, set[str]] = {}
        self._helpers: set[str] = set()
        evidence.kernels = list(dict.fromkeys([*evidence.kernels, *kernels]))
        evidence.dtype = evidence.dtype or dtype

    def require_kernels(self) -> None:
        absent = [kernel for kernel in self.kernels if not self.device.has(kernel, self.dtype)]
        if absent:
            self.evidence.blamed = absent
            dtype = f" for {self.dtype}" if self.dtype else ""
            raise Unsupported(f"{self.device.name} has no kernel {', '.join(absent)}{dtype}")

    def record(self, mode: str, launches: Iterable[Launch]) -> None:
        seen = self._seen.setdefault(mode, set())
        if mode not in self.evidence.modes:
            self.evidence.modes.append(mode)
        for launch in set(launches):
            on_device = launch.backend == self.device.backend or self.device.is_cpu
            if launch.op == "attribute" and not self.device.is_cpu:
                continue
            if launch.kernel in self.kernels and self.dtype in (None, launch.dtype):
                if not on_device:
                    raise Unsupported(
                        f"Paddle ran {launch.kernel} for {launch.dtype} on the CPU in {mode} mode"
                    )
                if not (launch.view and self.device.is_hidden_by_view(launch.kernel)):
                    seen.add(launch.kernel)
            elif launch.view or _PLUMBING.fullmatch(launch.kernel):
                continue
            elif on_device:
                self._helpers.add(launch.kernel)
            elif launch.kernel not in self.evidence.fallbacks and not self.device.has(
                launch.kernel, launch.dtype
            ):
                self.evidence.fallbacks.append(launch.kernel)

    def conclude(self, every_kernel: bool = True) -> None:
        """Raise unless the kernels under test really ran."""
        idle = [mode for mode, seen in self._seen.items() if not seen]
        unseen = [
            kernel for kernel in self.kernels if not any(kernel in seen for seen in self._seen.values())
        ]
        if self.kernels and (idle or not self._seen or (unseen and every_kernel)):
            where = f" in {' and '.join(idle)} mode" if idle else ""
            raise AssertionError(
                f"This test proves nothing: it declares {', '.join(self.kernels if idle else unseen)} for "
                f"{self.dtype or 'any dtype'}, which did not run{where}. "
                f"These ran instead: {', '.join(sorted(self._helpers)) or 'none'}."
            )

    def note_units(self, units: float, allowed: float) -> None:
        """Keep the error that came nearest to its limit."""
        before, allowed_before = self.evidence.units, self.evidence.allowed_units
        if before is None or units / (allowed or 1) > before / (allowed_before or 1):
            self.evidence.units, self.evidence.allowed_units = units, allowed

    def note_relaxed(self, reasons: Iterable[str]) -> None:
        self.evidence.relaxed = list(dict.fromkeys([*self.evidence.relaxed, *reasons]))

    def fail(self, problem: str, mode: str, call: str, blamed: Sequence[str] = ()) -> NoReturn:
        self.evidence.blamed = list(blamed or self.kernels)
        lines = [
            f"{', '.join(self.evidence.blamed) or 'The operator'} on {self.device.name}, "
            f"{self.dtype or 'any dtype'}, {mode}: {problem}",
            f"  call:  {call}",
        ]
        if helpers := sorted(self._helpers.difference(self.evidence.blamed)):
            lines.append(f"  also ran on the device: {', '.join(helpers)}")
        failure = KernelFailure("\n".join([*lines, f"  rerun: {self._rerun}"]))
        failure.mode = mode
        raise failure from None

    def fail_on(self, error: Exception, mode: str, call: str) -> NoReturn:
        if last := re.search(r"The Op (\w+) doesn't have any grad op", str(error)):
            raise unittest.SkipTest(f"this Paddle cannot differentiate {last[1]}, on any device") from None
        if missing := _MISSING_KERNEL.search(str(error)):
            kernel = missing[missing.lastindex or 0]
            raise Unsupported(
                f"the call needs a kernel {kernel} that neither the device nor the CPU has"
            ) from None
        self.fail(f"raised {type(error).__name__}: {str(error).strip()[-1500:]}", mode, call)
