"""What a run was asked to do. It travels in the environment, so every runner and worker reads the same."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from op_test_base.core.errors import SetupError

DEVICE = "NPU_TEST_DEVICE"
LEVEL = "NPU_TEST_LEVEL"
SEED = "NPU_TEST_SEED"
DEVICE_FILE = "NPU_TEST_DEVICE_FILE"
FLUID = "NPU_TEST_FLUID"
REPLAY_DTYPE = "NPU_TEST_REPLAY_DTYPE"
MODEL = "NPU_TEST_MODEL"
KEEP_BASE_CLASS = "NPU_TEST_KEEP_BASE_CLASS"  # under `mutate`: `import op_test` finds the files' own
ON_CPU = "NPU_TEST_ON_CPU"  # the kernels that a worker has Paddle run on the CPU, to find whom to blame
BLACK_LIST = "CUSTOM_DEVICE_BLACK_LIST"  # Paddle's own variable for that
PROCESS_FOLDER = "NPU_TEST_PROCESS_FOLDER"  # of a supervised process, for what must outlive it
TRACE_FILE = "trace.log"
MOST_SHAPES = "NPU_TEST_MAX_SHAPES"
DEFAULT_TIMEOUT = 300.0
LEVELS = ("quick", "full", "large")


@dataclass(frozen=True)
class DeviceSpec:
    """A device as the user names it: `cpu`, `sim`, `npu` or `mlu:0,1`. No cards means all of them."""

    name: str
    cards: tuple[int, ...] = ()

    @classmethod
    def parse(cls, text: str) -> DeviceSpec:
        match = re.fullmatch(r"\s*([\w-]+)\s*(?::\s*(\d+(?:\s*,\s*\d+)*))?\s*", text)
        if not match:
            raise SetupError(f"{text!r} is not a device: write cpu, sim, or a type and cards as in npu:0,1")
        cards = tuple(int(card) for card in match[2].split(",")) if match[2] else ()
        if len(set(cards)) < len(cards):
            raise SetupError(f"{text!r} names a card twice")
        return cls(match[1], cards)

    @property
    def device_type(self) -> str:
        """The name that Paddle knows the device by."""
        return "npu" if self.name == "sim" else self.name

    @property
    def card_flag(self) -> str:
        """The variable in which Paddle and its launcher name the cards that a process may use."""
        return f"FLAGS_selected_{self.device_type}s"

    def __str__(self) -> str:
        return self.name + (":" + ",".join(map(str, self.cards)) if self.cards else "")


def device() -> DeviceSpec | None:
    text = os.environ.get(DEVICE, "").strip()
    return DeviceSpec.parse(text) if text else None


def level() -> str:
    text = os.environ.get(LEVEL) or "full"
    if text not in LEVELS:
        raise SetupError(f"{LEVEL} is {text!r}; it must be one of {', '.join(LEVELS)}")
    return text


def replay_dtype() -> str:
    return os.environ.get(REPLAY_DTYPE, "")


def fluid() -> bool:
    return os.environ.get(FLUID, "").strip() not in ("", "0")


def seed() -> int:
    return _whole_number(SEED)


def most_shapes() -> int:
    """For each test; 0 is no bound."""
    return _whole_number(MOST_SHAPES)


def _whole_number(name: str) -> int:
    text = os.environ.get(name) or "0"
    if not text.strip().isdecimal():
        raise SetupError(f"{name} is {text!r}; it must be a whole number, 0 or more")
    return int(text)
