"""What `model` is asked to run, and model.json, its answer. docs/models.md describes the fields."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from op_test_base.records import files, schema, settings
from op_test_base.records.errors import SetupError

FORMAT = 1
FILE_NAME, CALLS_NAME = "model.json", "model.calls"
CLASS_NAME = "model"  # of the tests that run the whole model


@dataclass
class Job:
    """A model, and how it is to be run."""

    source: str  # a path from `working_folder`, or the name of a workload
    arguments: list[str] = field(default_factory=list)
    steps: int | None = None
    shapes: dict[str, list[int]] = field(default_factory=dict)
    working_folder: str = ""
    out: str = ""  # the results folder

    @classmethod
    def current(cls) -> Job | None:
        text = os.environ.get(settings.MODEL)
        return schema.load(cls, json.loads(text)) if text else None

    @property
    def calls(self) -> Path:
        return Path(self.out, CALLS_NAME)

    @property
    def cpu_samples(self) -> Path:
        """Of every result of the run on the CPU."""
        return Path(self.out, ".cpu-samples.jsonl")

    @property
    def points(self) -> Path:
        """A Point on each line, written as the model runs on the device, so that a crash loses none."""
        return Path(self.out, ".points.jsonl")

    def options(self) -> list[str]:
        shapes = [f"--shape={name}={','.join(map(str, shape))}" for name, shape in self.shapes.items()]
        steps = [f"--steps={self.steps}"] if self.steps else []
        return [*steps, *shapes, *["--"] * bool(self.arguments), *self.arguments]


@dataclass
class Missing:
    kernel: str
    dtype: str
    launches: int


@dataclass
class Divergence:
    kernel: str | None  # None if no single one was shown to be at fault
    step: int
    where: str
    backward: bool = False
    suspects: list[str] = field(default_factory=list)
    call: str = ""
    message: str = ""
    replayed: bool = False  # seen only in the replay, and not as the model itself ran


@dataclass
class Point:
    """One call of the model on the device. Both errors are relative to the size of its result."""

    REQUIRED: ClassVar[int] = 3

    step: int
    op: str
    where: str
    backward: bool = False
    error: float | None = None  # against the reference on the call's own inputs; None if it was not judged
    drift: float | None = None  # against the same call in the run on the CPU
    wrong: bool = False
    own_draw: bool = False  # its random numbers could not be made those of the CPU
    loss: str = ""  # as text, since it may be NaN
    cpu_loss: str = ""
    fell_back: list[str] = field(default_factory=list)  # `kernel dtype` of launches that went to the CPU


@dataclass
class Loss:
    step: int
    device: float | None  # None if it is not finite
    cpu: float | None


@dataclass
class Summary:
    format: int = FORMAT
    source: str = ""
    missing: list[Missing] = field(default_factory=list)
    first_divergence: Divergence | None = None
    wrong: list[str] = field(default_factory=list)
    steps: int = 0
    judged: int = 0  # calls, as the model ran on the device
    own_draws: list[str] = field(default_factory=list)  # operators, as in a Point
    launches: int = 0
    left_out: dict[str, int] = field(default_factory=dict)  # launches that are not replayed, by the reason
    depth: list[Point] = field(default_factory=list)  # of one step
    losses: list[Loss] = field(default_factory=list)


def write(summary: Summary, folder: Path) -> None:
    with files.replacing(folder / FILE_NAME) as file:
        json.dump(summary, file, default=schema.plain, indent=1)


def read(folder: Path) -> Summary | None:
    if not (path := folder / FILE_NAME).exists():
        return None
    try:
        summary = schema.load(Summary, json.loads(files.read_text(path, 16 * files.MOST_TEXT)))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not what `model` wrote: {error}") from None
    if summary.format != FORMAT:
        raise SetupError(f"{path} has format {summary.format}, and this version reads only format {FORMAT}")
    return summary
