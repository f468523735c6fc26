"""Count the entries of `paddle_defects/` whose samples catch a kernel that crashes or gives garbage on them.

Only an entry's own test is run, so a fault that always strikes is one that strikes on just those samples.
Each runs under unittest in a process of its own. Where the CPU crashes too, the planted crash is an abort.
"""

from __future__ import annotations

import os
import sys
import unittest
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from op_test_base import bootstrap
from op_test_base.core import settings
from op_test_base.runner import targets
from op_test_base.sim import control
from op_test_base.sim import settings as sim_settings


def trials() -> Iterator[tuple[Any, Any]]:
    """Each entry, with each test that has its samples."""
    from op_test_base import OpTest
    from op_test_base.sources.declared import defects

    for target in targets.find([]):
        module = import_module(target.name.removesuffix(".py").replace("/", "."))
        for member in list(vars(module).values()):
            is_test = isinstance(member, type) and issubclass(member, OpTest)
            for defect in defects.of_class(member) if is_test else ():
                usual = [
                    f"test_{check}_{dtype}"
                    for check in defect.checks
                    for dtype in defect.dtypes or ["float32"]
                ]
                for method in usual if defect.stays else [f"test_paddle_defect_{defect.name}"]:
                    if getattr(member, method, None):
                        yield defect, member(method)


def fails(test: Any, fault: str) -> bool:
    tested = getattr(test, test._testMethodName).subject.kernels
    second_order = {kernel.replace("_grad", "_double_grad") for kernel in tested}
    kernels = {*tested, *second_order.intersection(control.kernels())}
    planted = ",".join(f"{kernel}:{fault}" for kernel in kernels)
    if not (pid := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.environ[sim_settings.FAULT] = planted  # for the processes that the test starts
        with control.planted(planted):
            test.run(unittest.TestResult())
        named = {name for problem in test._tally.result.problems for name in problem.named}
        os._exit(bool(named.intersection(kernels)))
    return os.waitpid(pid, 0)[1] != 0


def main() -> None:
    os.environ.update({settings.DEVICE: "sim", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})
    bootstrap.load_paddle()
    from op_test_base.backend import current
    from op_test_base.probes.health import health_of

    health_of(current()).findings()
    found: dict[str, tuple[Any, Any]] = {}
    for defect, test in trials():
        found.setdefault(defect.name, (defect, test))
    for fault in sys.argv[1:] or ("garbage", "crash"):
        missed = [
            name
            for name, (defect, test) in found.items()
            if not fails(test, "abort" if defect.crashes and fault == "crash" else fault)
        ]
        print(f"{fault}: {len(found) - len(missed)} of {len(found)} entries fail; not {missed}", flush=True)


if __name__ == "__main__":
    main()
