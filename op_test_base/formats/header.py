"""The first line of a results file: what was run, and on what."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field, replace
from typing import Any

from op_test_base.core import settings
from op_test_base.core.findings import Finding
from op_test_base.formats import schema
from op_test_base.formats.model import Job

FORMAT = 1
SUITE = "npu_tests"
MOST_SHARDS = 10_000
# They choose the card or the amount of logging, and change no result.
_FREE_FLAGS = re.compile(r"FLAGS_(selected_\w+|call_stack_level)|NPU_SIM_CARDS")


@dataclass
class Environment:
    """What a worker finds as it opens the device."""

    device: str = ""
    device_type: str = ""
    cards: list[int] = field(default_factory=list)
    notice: str | None = None
    paddle: str = ""
    paddle_commit: str = ""
    missing_internals: list[str] = field(default_factory=list)
    plugins: list[str] = field(default_factory=list)
    plugin_root: str = ""
    plugin_libraries: dict[str, str] = field(default_factory=dict)  # file name: SHA-256
    driver_version: str = ""
    runtime_version: str = ""
    flags: dict[str, str] = field(default_factory=dict)
    python: str = ""
    numpy: str = ""
    host: str = ""
    platform: str = ""
    kernels: dict[str, list[str]] = field(default_factory=dict)
    kernels_from_paddle: dict[str, list[str]] = field(default_factory=dict)  # no plugin needs to bring these
    custom_operators: list[str] = field(default_factory=list)

    def identity(self) -> dict[str, Any]:
        """All that must be the same for two results to be of one thing."""
        flags = [f"{name}={value}" for name, value in self.flags.items() if not _FREE_FLAGS.fullmatch(name)]
        return {
            "Paddle version": self.paddle,
            "Paddle commit": self.paddle_commit,
            "plugin's list of kernels": self.kernels,
            "plugin's SHA-256": ", ".join(sorted(digest[:12] for digest in self.plugin_libraries.values())),
            "driver version": self.driver_version,
            "runtime version": self.runtime_version,
            "setting of flags": " ".join(sorted(flags)),
        }


@dataclass
class Options:
    """The options of `run`, stored so that a run can be resumed from any folder."""

    paths: list[str] = field(default_factory=list)
    device: str = ""
    kernels: list[str] = field(default_factory=list)
    keyword: str = ""
    level: str = "full"
    seed: int = 0
    timeout: float = settings.DEFAULT_TIMEOUT
    workers: int = 0
    machines: list[str] = field(default_factory=list)
    shard: list[int] | None = None
    known_failures: str = ""
    device_file: str = ""
    fluid: bool = False
    dtype: str = ""  # in which captured calls are replayed
    only: list[str] | None = None  # under --last-failed: the ids to run again
    model: Job | None = None
    timed: bool = False  # the run is of `bench`, which checks only the calls that it times
    explain: int = 20  # seconds for each kernel
    search: float = 0.0  # the seconds of a `search`
    elements: int = 1 << 25  # its bound on the size of a call
    most_shapes: int = 0  # for each test; 0 is no bound

    def variables(self) -> dict[str, str]:
        return {
            settings.DEVICE: self.device,
            settings.LEVEL: self.level,
            settings.SEED: str(self.seed),
            settings.MOST_SHAPES: str(self.most_shapes or ""),
            settings.DEVICE_FILE: self.device_file,
            settings.FLUID: "1" if self.fluid else "",
            settings.REPLAY_DTYPE: self.dtype,
            settings.MODEL: schema.dumps(self.model) if self.model else "",
        }

    def restrictions(self) -> list[str]:
        """The arguments, shards apart, that leave out some of the tests."""
        parts = [path for path in self.short_paths if "::" in path or path.startswith(f"{SUITE}/")]
        kernels = [f"--kernel {kernel}" for kernel in self.kernels]
        keyword = [f"-k {shlex.quote(self.keyword)}"] if self.keyword else []
        return (
            ["bench"] * self.timed
            + ["search"] * bool(self.search)
            + parts
            + kernels
            + keyword
            + [f"--max-shapes {self.most_shapes}"] * bool(self.most_shapes)
            + ["--last-failed"] * (self.only is not None)
        )

    @property
    def short_paths(self) -> list[str]:
        """Wherever the shipped suite is installed, it is the same."""
        return [re.sub(rf"^.*/(?={SUITE}(/|$))", "", path) for path in self.paths]


@dataclass
class Header:
    format: int = FORMAT
    version: str = ""
    started: str = ""
    device: str = ""
    level: str = "full"
    seed: int = 0
    environment: Environment = field(default_factory=Environment)
    planned: int = 0  # a file with fewer results than this is of a run that did not finish
    shapes: int = 0  # about how many distinct ones its tests have, each counted for itself
    options: Options = field(default_factory=Options)
    files: dict[str, str] = field(default_factory=dict)  # the file part of an id: where that file was
    sources: dict[str, str] = field(
        default_factory=dict
    )  # the tests and all that they read: a digest of each
    code_sha256: str = ""  # of npu-qualify itself
    device_file_sha256: str = ""
    known_failures_sha256: str = ""
    partial: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    relaxations: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(
        default_factory=list
    )  # what keeps it from being a pass, though no test went wrong
    unmatched_known: list[str] = field(default_factory=list)
    shards: list[int] = field(default_factory=list)
    shard_count: int = 0
    missing_shards: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not 0 <= self.shard_count <= MOST_SHARDS:
            raise ValueError(f"shard_count must be 0 to {MOST_SHARDS}")
        if self.options.model:
            self.options = replace(self.options, model=self.options.model.without_arguments())
        self.partial = self.partial or self.options.restrictions()

    @property
    def device_name(self) -> str:
        """The device without its cards."""
        return self.device.partition(":")[0]

    @property
    def kernels(self) -> dict[str, list[str]]:
        return self.environment.kernels

    @property
    def absent_shards(self) -> list[int]:
        return [shard for shard in range(1, self.shard_count + 1) if shard not in self.shards]

    @property
    def selection(self) -> tuple[list[str], list[str]]:
        return sorted(self.partial), sorted(self.files)

    def identity(self) -> dict[str, Any]:
        return {
            "command": "bench" if self.options.timed else "search" if self.options.search else "run",
            "version of npu-qualify": f"{self.version} {self.code_sha256[:12]}".strip(),
            "device": self.device_name,
            "level": self.level,
            "seed": self.seed,
            **self.environment.identity(),
            "device file": self.device_file_sha256[:12],
            "known-failures file": self.known_failures_sha256[:12],
            "bound on shapes": self.options.most_shapes,
            "dtype of the replay": self.options.dtype,
        }

    def difference(self, other: Header) -> str | None:
        """Why results under the two headers may not be joined into one run, if they may not."""
        return first_difference(self.identity(), other.identity())


def first_difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    for what, value in ours.items():
        if value != theirs[what]:
            pair = ("none" if each == "" else str(each) for each in (value, theirs[what]))
            return f"the {what} differs" + ("" if isinstance(value, dict) else f" ({' and '.join(pair)})")
    return None
