"""The device under test and the kernels that it has."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from op_test_base.backend import internals
from op_test_base.core import settings
from op_test_base.core.errors import SetupError
from op_test_base.core.launches import Launch, own_kernels
from op_test_base.operators import facts

import paddle

CPUPlace = paddle.CPUPlace
_FALLBACK_NOTICE = "No device plugin is installed: only Paddle's CPU kernels were tested."


@dataclass(frozen=True)
class Device:
    name: str  # as the user calls it
    device_type: str  # as Paddle calls it
    cards: tuple[int, ...] = ()
    notice: str | None = None

    @property
    def is_cpu(self) -> bool:
        return self.device_type == "cpu"

    @property
    def backend(self) -> str:
        return "CPU" if self.is_cpu else self.device_type

    @cached_property
    def place(self) -> Any:
        return CPUPlace() if self.is_cpu else paddle.CustomPlace(self.device_type, self.cards[0])

    @cached_property
    def paddle_name(self) -> str:
        return "cpu" if self.is_cpu else f"{self.device_type}:{self.cards[0]}"

    @cached_property
    def kernels(self) -> dict[str, set[str]]:
        """The dtypes of each kernel that this device registered itself."""
        registry = internals.registry
        unusable = {*registry.fatal_cpu_kernels(), *registry.CPU_PLACEHOLDERS, registry.OVERRUNS_ON_THE_CPU}
        found = {
            name: {dtype for backend, _, dtype in keys if backend == self.backend}
            for name, keys in registry.registered_kernels().items()
            if not (self.is_cpu and name in unusable)
        }
        return {name: dtypes for name, dtypes in found.items() if dtypes}

    @cached_property
    def dtypes(self) -> set[str]:
        """Those for which it has any kernel."""
        return set().union(*self.kernels.values())

    @cached_property
    def kernels_from_paddle(self) -> dict[str, set[str]]:
        """Those that Paddle runs on any plugin's device, such as `empty` and `numel`. Views apart."""
        found = {
            name: {dtype for backend, layout, dtype in keys if backend == "CUSTOM" and layout != "STRIDED"}
            for name, keys in internals.registry.registered_kernels().items()
        }
        return {name: dtypes for name, dtypes in found.items() if dtypes}

    def has(self, kernel: str, dtype: str | None = None) -> bool:
        if kernel in self.kernels:
            return dtype is None or dtype in self.kernels[kernel]
        return self.is_custom(kernel)

    @cached_property
    def libraries(self) -> list[Path]:
        root = os.environ.get("CUSTOM_DEVICE_ROOT", "")
        return sorted(Path(root).glob("*.so")) if root and not self.is_cpu else []

    def custom_operators(self) -> list[str]:
        """The plugin's own, and those of the libraries that tests have loaded."""
        _load_custom_operators(*self.libraries)
        return internals.registry.custom_operators()

    def is_custom(self, kernel: str) -> bool:
        return kernel not in internals.registry.registered_kernels() and kernel in self.custom_operators()

    def own_kernels(self, launches: Iterable[Launch], tested: Collection[str] = ()) -> list[str]:
        return own_kernels(launches, self.backend, self.kernels, tested)

    def is_hidden_by_view(self, kernel: str) -> bool:
        """Whether dygraph would make a view, with a kernel of Paddle's own, instead of running this one."""
        keys = internals.registry.registered_kernels().get(kernel, ())
        return any(layout == "STRIDED" for _, layout, _ in keys) and any(
            backend == self.backend and layout != "STRIDED" for backend, layout, _ in keys
        )

    def works_on_views(self, kernel: str) -> bool:
        """Whether it is one that runs only while Paddle makes strided views."""
        keys = internals.registry.registered_kernels().get(kernel, ())
        is_strided = any(backend == self.backend and layout == "STRIDED" for backend, layout, _ in keys)
        return kernel in (facts.GATHERS_VIEWS, facts.WRITES_INTO_VIEWS) or (
            is_strided and not self.is_hidden_by_view(kernel)
        )


@cache
def _load_custom_operators(*libraries: Path) -> None:
    for library in libraries:
        with contextlib.suppress(RuntimeError):  # it was not linked for any
            internals.registry.load_custom_operators(str(library))


def plugins() -> list[str]:
    return sorted(paddle.device.get_all_custom_device_type() or [])


@cache
def cpu() -> Device:
    return Device("cpu", "cpu")


def current() -> Device:
    """The device that NPU_TEST_DEVICE names; unset, the installed plugin, else the CPU."""
    return _resolve(settings.device())


@cache
def _resolve(spec: settings.DeviceSpec | None) -> Device:
    internals.names.require()
    found = plugins()
    if spec is None:
        if not found:
            print(_FALLBACK_NOTICE, file=sys.stderr)
            return Device("cpu", "cpu", notice=_FALLBACK_NOTICE)
        if len(found) > 1:
            raise SetupError(f"Several plugins are installed ({', '.join(found)}): name one with --device")
        spec = settings.DeviceSpec(found[0])
    if spec.name == "cpu":
        return cpu()
    if spec.device_type not in found:
        root = os.environ.get("CUSTOM_DEVICE_ROOT") or "not set"
        raise SetupError(
            f"No plugin provides the device {spec.device_type!r} (found: {', '.join(found) or 'none'}). "
            f"Paddle loads plugins from the folder in CUSTOM_DEVICE_ROOT (now {root}), or else from "
            "the package folder paddle_custom_device. For the simulated NPU, use the device sim."
        )
    count = internals.runtime.card_count(spec.device_type)
    selected = os.environ.get(spec.card_flag, "").strip()
    cards = spec.cards or (settings.DeviceSpec.parse(f"{spec.name}:{selected}").cards if selected else ())
    cards = cards or tuple(range(count))
    if not cards or max(cards) >= count:
        raise SetupError(f"{spec} is not available: the {spec.device_type} plugin reports {count} card(s)")
    return Device(spec.name, spec.device_type, cards)


def NPUPlace(index: int = 0) -> Any:
    """The index-th of the chosen cards, whatever the plugin's device type; CPUPlace if there is no plugin."""
    device = current()
    if device.is_cpu:
        return CPUPlace()
    if not 0 <= index < len(device.cards):
        raise ValueError(f"NPUPlace({index}): only {len(device.cards)} card(s) are in use")
    return paddle.CustomPlace(device.device_type, device.cards[index])


def require_runnable_on_cpu(kernels: Collection[str]) -> None:
    """Raises, as for a missing kernel, where the run could end the process."""
    if collectives := [name for name in kernels if name in facts.COLLECTIVES]:
        raise RuntimeError(f"Paddle's CPU kernel of {collectives[0]} would take the card's ring for its own")
    if (overruns := internals.registry.OVERRUNS_ON_THE_CPU) in kernels:
        raise RuntimeError(f"Paddle's CPU kernel of {overruns} writes outside its result")
    if fatal := internals.registry.fatal_cpu_kernels().intersection(
        name.removesuffix("_grad") for name in kernels
    ):
        raise RuntimeError(f"Paddle's CPU kernel of {min(fatal)} needs AVX-512, which this processor lacks")
