"""bench.jsonl: a header line, then a line for each call. docs/speed.md describes the fields."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from op_test_base.core.errors import SetupError
from op_test_base.core.vocabulary import Layout, Status
from op_test_base.formats import files, schema
from op_test_base.formats.header import Header

FILE_NAME = "bench.jsonl"
FORMAT = 1
KIND = "bench"
BYTES = "bytes"  # among the rates, whose other keys are dtypes


@dataclass
class Timing:
    """One call. Only one whose status is `pass` has times; an `unsupported` one would run on the CPU."""

    REQUIRED: ClassVar[int] = 7

    test: str
    call: str
    kernel: str
    dtype: str
    backward: bool
    status: Status
    layout: Layout
    reason: str = ""
    shapes: list[list[int]] = field(default_factory=list)
    attributes: str = ""
    count: int = 1  # how often the model made it
    launched: list[str] = field(default_factory=list)  # the plugin's kernels
    on_cpu: list[str] = field(default_factory=list)  # helper kernels that fell back
    bytes: int = 0
    operations: int | None = None
    peak_memory: int | None = None
    blocks_host: bool | None = None
    first_seconds: float | None = None
    rounds: list[float] = field(default_factory=list)  # seconds for a call in each round, launch included
    host_seconds: list[float] = field(default_factory=list)  # a fixed piece of work beside each round
    stalled: float = 0.0  # the share of the fastest rounds that another process may have taken
    launch_seconds: float = 0.0
    median_seconds: float | None = None  # this and the interval are without the launch
    interval: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        times = [
            *self.rounds,
            *self.host_seconds,
            *self.interval,
            *[self.median_seconds or 0] * self.is_timed,
        ]
        if any(not 1e-12 < time < 1e9 for time in times):
            raise ValueError("a time must be above 0, and in seconds")
        if not 0 <= self.stalled < 1:
            raise ValueError("stalled must be a share below 1")
        if self.is_timed and not (
            2 <= len(self.rounds) == len(self.host_seconds) and len(self.interval) == 2
        ):
            raise ValueError("a median needs its rounds, the host's time in each, and its interval")

    @property
    def is_timed(self) -> bool:
        return self.median_seconds is not None

    @property
    def seconds(self) -> float:
        return self.median_seconds or 0.0

    @property
    def key(self) -> tuple[str, str, Layout]:
        return self.test, self.call, self.layout

    @property
    def description(self) -> str:
        view = {
            Layout.DENSE: "",
            Layout.OFFSET: ", on views at an offset",
            Layout.STRIDED: ", on strided views",
        }
        return "backward of " * self.backward + self.call + view[self.layout]


@dataclass
class BenchHeader:
    format: int = FORMAT
    kind: str = KIND
    run: Header = field(default_factory=Header)
    measured: dict[str, float] = field(default_factory=dict)  # the best rates per second of the device
    stated: dict[str, float] = field(default_factory=dict)  # those of the device file

    def __post_init__(self) -> None:
        if any(rate <= 0 for rate in (*self.measured.values(), *self.stated.values())):
            raise ValueError("a rate must be above 0")


@dataclass
class Bench:
    header: BenchHeader
    timings: list[Timing] = field(default_factory=list)


def is_at(place: str | Path) -> bool:
    return Path(place, FILE_NAME).is_file() or Path(place).name == FILE_NAME


def read(place: str | Path) -> Bench:
    path = Path(place, FILE_NAME) if Path(place).is_dir() else Path(place)
    lines = files.json_lines(path, may_be_cut=True)
    number, fields = next(lines, (1, None))
    if not isinstance(fields, dict) or fields.get("kind") != KIND:
        raise SetupError(f"{path}, line 1: not the header of a file that `npu-qualify bench` wrote")
    if fields.get("format") != FORMAT:
        raise SetupError(
            f"{path} has format {str(fields.get('format'))[:40]}, and this version reads only format {FORMAT}"
        )
    try:
        bench = Bench(schema.load(BenchHeader, fields))
        for number, fields in lines:  # noqa: B007 (the message needs it)
            bench.timings.append(schema.load(Timing, fields))
    except ValueError as error:
        raise SetupError(f"{path}, line {number}: {error}") from None
    return bench


def save(folder: Path, bench: Bench) -> None:
    with files.replacing(folder / FILE_NAME) as file:
        file.writelines(f"{schema.dumps(record)}\n" for record in (bench.header, *bench.timings))


def append(folder: Path, timings: list[Timing]) -> None:
    files.append(folder / FILE_NAME, "".join(f"{schema.dumps(timing)}\n" for timing in timings))
