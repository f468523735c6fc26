"""What the controller asks of a worker, and what it hears back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from op_test_base.records.results import Result
from op_test_base.runner.targets import Target

# Starting a runtime or importing a file may take longer than a short --timeout allows a test.
START_SECONDS = 600.0
IMPORT_SECONDS = 60.0
NOT_FOUND = "another worker did not find this test; a file must give the same tests each time it is imported"


@dataclass
class Job:
    targets: list[Target] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    keyword: str = ""
    timeout: float = 300.0
    variables: dict[str, str] = field(default_factory=dict)  # the workers' environment
    # If the tests are known already, a file is imported only when its turn comes, to restart quickly.
    tests: list[str] | None = None


@dataclass
class Collection:
    """What a worker found before it ran anything."""

    environment: dict[str, Any]
    tests: dict[str, dict[str, Any]]  # id: kernels, dtype, plain and large
    unloadable: list[Result]  # files that failed, crashed or hung on import
    file_kernels: dict[str, list[str]]  # every kernel that a file tests, where that is known
    sources: list[str]  # the files on which that depends
