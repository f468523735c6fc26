"""What the processes of a mutation campaign tell each other: a file of events that outlives any of them."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Baseline:
    """One test, with no fault planted."""

    kernels: list[str] = field(default_factory=list)
    passed: bool | None = None  # None until it has run
    seconds: float = 0.0
    triggers: dict[str, list[str]] = field(default_factory=dict)  # those that it met, by kernel


class Journal:
    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0
        path.touch()
        self.tests: dict[str, dict[str, Baseline]] = {}  # by file, then by Class::method
        self.caught: dict[str, str] = {}  # mutant: the id of a test that caught it
        self.struck: set[str] = set()  # mutants that ran in a test which passed all the same
        self.tried: set[tuple[str, str]] = set()  # file, mutant
        self.broken: dict[str, str] = {}  # file: why it could not be imported
        self.step: dict[str, tuple[str, str]] = {}  # file: the test and mutant that its process last began

    def write(self, event: str, file: str, **fields: Any) -> None:
        # One short append is atomic, so writers need no lock.
        with self._path.open("ab", buffering=0) as stream:
            stream.write(json.dumps({"event": event, "file": file, **fields}).encode() + b"\n")
        self.read()

    def write_baseline(self, file: str, test: str, baseline: Baseline) -> None:
        self.write("baseline", file, test=test, baseline=asdict(baseline))

    def read(self) -> None:
        with self._path.open("rb") as stream:
            stream.seek(self._position)
            for line in stream:
                if not line.endswith(b"\n"):
                    break  # still being written
                self._position += len(line)
                self._apply(**json.loads(line))

    def _apply(self, event: str, file: str, test: str = "", mutant: str = "", **fields: Any) -> None:
        self.step.pop(file, None)
        if event == "begin":
            self.step[file] = test, mutant
        elif event == "baseline":
            self.tests.setdefault(file, {})[test] = Baseline(**fields["baseline"])
        elif event == "broken":
            self.broken[file] = fields["reason"]
        elif event == "caught":
            self.caught.setdefault(mutant, f"{file}::{test}")
        elif event == "survived":
            self.tried.add((file, mutant))
            if fields["struck"]:
                self.struck.add(mutant)
