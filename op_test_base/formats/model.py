"""What `model` is asked to run, and model.json, its answer. docs/models.md describes the fields."""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from op_test_base.core import settings
from op_test_base.core.errors import SetupError
from op_test_base.formats import files, schema

FORMAT = 1
CALLS_SUFFIX = ".calls"
FILE_NAME, CALLS_NAME = "model.json", f"model{CALLS_SUFFIX}"
SCRIPT_FOLDER = "model-script"
CLASS_NAME = "model"  # of the tests that run the whole model
LIVE_TEST = "test_call_by_call"


@dataclass(frozen=True)
class ScriptFolder:
    """What is kept of one run of a script."""

    path: Path

    @property
    def output(self) -> Path:
        return self.path / "output.txt"

    @property
    def mirror(self) -> Path:
        """The files as the script sees them, while it runs."""
        return self.path / ".mirror"

    @property
    def written(self) -> Path:
        return self.path / "files"

    @property
    def written_elsewhere(self) -> Path:
        return self.path / "files-elsewhere"


@dataclass
class Job:
    """A model, and how it is to be run."""

    source: str  # a path from `working_folder`, or the name of a workload
    arguments: list[str] = field(default_factory=list, repr=False)  # they may be secret
    steps: int | None = None
    shapes: dict[str, list[int]] = field(default_factory=dict)
    working_folder: str = ""
    out: str = ""  # the results folder
    arguments_digest: str = ""  # in a file, in the place of the arguments: a salt, a colon and the digest

    @classmethod
    def current(cls) -> Job | None:
        text = os.environ.get(settings.MODEL)
        return schema.loads(cls, text) if text else None

    @property
    def name(self) -> str:
        """The source, without the folders of this machine."""
        is_local = os.path.isabs(self.source) or self.source.startswith("..")
        return os.path.basename(self.source.rstrip("/")) if is_local else self.source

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

    @property
    def script_folder(self) -> Path:
        return Path(self.out, SCRIPT_FOLDER)

    def kept(self, on_cpu: bool) -> ScriptFolder:
        return ScriptFolder(self.script_folder / ("cpu" if on_cpu else "device"))

    def outline(self, on_cpu: bool) -> Path:
        return Path(self.out, f".{'cpu' if on_cpu else 'device'}-outline.json")

    @property
    def comparison(self) -> Path:
        """Of the two outlines. It outlasts them, since it holds none of the model's data."""
        return Path(self.out, ".comparison.json")

    def options(self) -> list[str]:
        shapes = [f"--shape={name}={','.join(map(str, shape))}" for name, shape in self.shapes.items()]
        steps = [f"--steps={self.steps}"] if self.steps else []
        return [*steps, *shapes, *["--", "ARGUMENTS"] * bool(self.arguments or self.arguments_digest)]

    def without_arguments(self) -> Job:
        if not self.arguments:
            return self
        return replace(self, arguments=[], arguments_digest=_digest(self.arguments, secrets.token_hex(8)))

    def with_arguments(self, arguments: list[str]) -> Job:
        """Raises SetupError unless they are those of the stored job."""
        given = _digest(arguments, self.arguments_digest.partition(":")[0]) if arguments else ""
        if given != self.arguments_digest:
            raise SetupError(
                "cannot resume: the script's arguments are not stored, so give `model --resume` "
                "the same ones again after --"
            )
        return replace(self, arguments=arguments, arguments_digest="")

    def redacted(self, text: str) -> str:
        """Without the values among the arguments, which a script's errors and output may repeat."""
        words = {part for each in self.arguments for part in (each, each.partition("=")[2], repr(each)[1:-1])}
        for word in sorted(words, key=len, reverse=True):
            if not re.fullmatch(r"--?[A-Za-z][\w-]*|.{0,3}|[-.\d]{0,5}|(b?float|u?int)\d+", word):
                text = text.replace(word, "<argument>")
        return text


def _digest(arguments: list[str], salt: str) -> str:
    """A slow one, since a password is easily guessed."""
    digest = hashlib.pbkdf2_hmac("sha256", json.dumps(arguments).encode(), ascii(salt).encode(), 200_000)
    return f"{salt}:{digest.hex()}"


@dataclass
class Missing:
    kernel: str
    dtype: str
    launches: int


@dataclass
class Unjudged:
    kernel: str
    dtype: str
    launches: int
    reason: str


@dataclass
class Sampled:
    values: list[float]
    tolerance: float  # of one call in its dtype, relative to the result


@dataclass
class Outline:
    """One run of a model, as a whole."""

    steps: int = 0
    has_failed: bool = False
    calls: dict[str, dict[str, int]] = field(default_factory=dict)  # by the layer and line, and the operator
    results: dict[str, Sampled] = field(default_factory=dict)  # the losses and outputs of the first step


@dataclass
class FirstStep:
    """Of its losses and outputs, the one that is farthest from the CPU's, for what rounding allows it."""

    result: str
    distance: float
    allowed: float


@dataclass
class Comparison:
    first_step: FirstStep | None = None
    gaps: list[str] = field(default_factory=list)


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
    unjudged: list[Unjudged] = field(default_factory=list)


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
    unjudged: list[Unjudged] = field(default_factory=list)
    first_step: FirstStep | None = None


def read_record(kind: type[schema.Record], path: Path) -> schema.Record | None:
    """None if the process that was to write it has not."""
    return schema.loads(kind, text) if path.exists() and (text := path.read_text("utf-8")) else None


def write(summary: Summary, folder: Path) -> None:
    with files.replacing(folder / FILE_NAME) as file:
        json.dump(summary, file, default=schema.plain, indent=1)


def read(folder: Path) -> Summary | None:
    if not (path := folder / FILE_NAME).exists():
        return None
    try:
        summary = schema.load(Summary, files.parse_json(files.read_text(path, 16 * files.MOST_TEXT)))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not what `model` wrote: {error}") from None
    if summary.format != FORMAT:
        raise SetupError(f"{path} has format {summary.format}, and this version reads only format {FORMAT}")
    return summary
