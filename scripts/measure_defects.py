"""Count the entries of `paddle_defects/` whose samples catch a kernel that crashes or gives garbage on them.

Only an entry's own tests are run, so a fault that always strikes is one that strikes on just those samples.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module

from op_test_base.records import results, settings
from op_test_base.runner import targets


@dataclass(frozen=True)
class Trial:
    entry: str
    test: str
    kernels: frozenset[str]
    crashes: bool  # on the CPU too


def trials() -> Iterator[Trial]:
    os.environ[settings.DEVICE] = "sim"
    from op_test_base import OpTest
    from op_test_base.declared import defects

    for target in targets.find([]):
        module = import_module(target.name.removesuffix(".py").replace("/", "."))
        for name, member in list(vars(module).items()):
            is_test = isinstance(member, type) and issubclass(member, OpTest)
            for defect in defects.of_class(member) if is_test else ():
                usual = [
                    f"test_{check}_{dtype}"
                    for check in defect.checks
                    for dtype in defect.dtypes or ["float32"]
                ]
                methods = usual if defect.stays else [f"test_paddle_defect_{defect.name}"]
                for method in [each for each in methods if getattr(member, each, None)][:1]:
                    kernels = frozenset(getattr(member, method).subject.kernels)
                    yield Trial(defect.name, f"{target.name}::{name}::{method}", kernels, defect.crashes)


def caught(batch: list[Trial], fault: str) -> set[Trial]:
    """Those that fail, with one of their own kernels named."""
    planted = {
        kernel: "abort" if trial.crashes and fault == "crash" else fault
        for trial in batch
        for kernel in trial.kernels
    }
    with tempfile.TemporaryDirectory() as out:
        command = [
            sys.executable,
            "-m",
            "op_test_base",
            "run",
            "-n",
            "2",
            "--out",
            out,
            *(each.test for each in batch),
        ]
        faults = ",".join(map(":".join, planted.items()))
        subprocess.run(command, env=os.environ | {"NPU_SIM_FAULT": faults}, stdout=subprocess.DEVNULL)
        named = {each.id: {*each.blamed, *each.suspects} for each in results.read(out).results}
    return {trial for trial in batch if trial.kernels & named[trial.test]}


def main() -> None:
    found: dict[str, Trial] = {}
    for trial in trials():
        found.setdefault(trial.entry, trial)
    # Two trials of one kernel would share its crashes, and one of them would not be run.
    batches: dict[int, list[Trial]] = defaultdict(list)
    for trial in found.values():
        free = (
            at for at in range(len(found)) if not any(trial.kernels & each.kernels for each in batches[at])
        )
        batches[next(free)].append(trial)
    for fault in sys.argv[1:] or ("garbage", "crash"):
        left = [trial for batch in batches.values() for trial in set(batch) - caught(batch, fault)]
        # Another trial's fault may have been in a helper of this one.
        missed = sorted(trial.entry for trial in left if not caught([trial], fault))
        print(
            f"{fault}: {len(found) - len(missed)} of {len(found)} entries fail the run; not {missed}",
            flush=True,
        )


if __name__ == "__main__":
    main()
