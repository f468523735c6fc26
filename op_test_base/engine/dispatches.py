"""Keep account of where a test's kernels ran."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from op_test_base.backend import Device
from op_test_base.core.errors import Unsupported
from op_test_base.core.evidence import Evidence
from op_test_base.core.launches import ATTRIBUTE, CUSTOM, Launch
from op_test_base.core.vocabulary import Mode

__unittest = __tracebackhide__ = True


class Dispatches:
    """A test passes only if each of its kernels was seen on the device, and none of them on the CPU."""

    def __init__(self, device: Device, evidence: Evidence) -> None:
        self._device, self._evidence = device, evidence
        self._seen: dict[Mode, set[str]] = {}
        self.launched: dict[str, None] = {}  # every kernel of the plugin's that has run, in order

    def record(
        self,
        mode: Mode,
        launches: Iterable[Launch],
        kernels: Sequence[str],
        dtype: str | None,
        counts: bool = True,
    ) -> None:
        """Raises Unsupported if one of `kernels` ran on the CPU. `counts`: the run compares something."""
        device, evidence = self._device, self._evidence
        seen = self._seen.setdefault(mode, set()) if counts else set()
        evidence.modes += [mode.value] * (mode not in evidence.modes)
        distinct = list(dict.fromkeys(launches))
        self.launched.update(dict.fromkeys(device.own_kernels(distinct, kernels)))
        for launch in distinct:
            on_device = launch.is_on(device.backend) or device.is_cpu
            if launch.op == ATTRIBUTE and not device.is_cpu:
                continue
            if launch.kernel in kernels and (dtype in (None, launch.dtype) or launch.op == CUSTOM):
                if not on_device:
                    raise Unsupported(
                        f"Paddle ran {launch.kernel} for {launch.dtype} on the CPU in {mode} mode"
                    )
                if not (launch.view and device.is_hidden_by_view(launch.kernel)):
                    seen.add(launch.kernel)
            elif not (
                on_device or launch.view or launch.is_plumbing or device.has(launch.kernel, launch.dtype)
            ):
                evidence.fallbacks += [launch.kernel] * (launch.kernel not in evidence.fallbacks)

    def doubt(self, kernels: Sequence[str], dtype: str | None) -> str | None:
        """Why the trace does not show that these kernels were tested, if it does not."""
        idle = [mode for mode, seen in self._seen.items() if not seen]
        unseen = [kernel for kernel in kernels if not any(kernel in seen for seen in self._seen.values())]
        if not kernels or not (idle or unseen):
            return None
        where = f" in {' and '.join(idle)} mode" if idle else ""
        return (
            f"it declares {', '.join(kernels if idle else unseen)} for {dtype or 'any dtype'}, which did not "
            f"run{where}. These ran instead: {', '.join(sorted(set(self.launched) - set(kernels))) or 'none'}"
        )
