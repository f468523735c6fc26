"""`npu-qualify mutate`: plant faults in the simulated NPU, one at a time, and count those the tests catch."""

from __future__ import annotations

import argparse
import faulthandler
import importlib
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from op_test_base import bootstrap as startup
from op_test_base import compat
from op_test_base.mutation import mutants
from op_test_base.mutation.journal import Baseline, Journal
from op_test_base.mutation.mutants import Mutant
from op_test_base.mutation.score import Campaign
from op_test_base.records import settings
from op_test_base.records.errors import SetupError
from op_test_base.runner import options, targets
from op_test_base.runner.targets import Target
from op_test_base.sim import control, faults
from op_test_base.sim import settings as sim_settings

if TYPE_CHECKING:
    from op_test_base.mutation.file_run import FileRun

SHIPPED_LIST = "ascend_kernels.tsv"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="test files or folders (default: the shipped suite)")
    add("--kernel", action="append", default=[], metavar="NAME", help="only this kernel; may be repeated")
    add("--fault", action="append", default=[], help="only this fault, fault:trigger or row; may be repeated")
    add("--sample", type=options.whole(1), metavar="N", help="only N mutants, drawn at random")
    add("--seed", type=int, default=0, help="decides the sample, and which faults take turns (default: 0)")
    add("-n", dest="workers", type=options.whole(1), help="processes (default: one for each core)")
    add("--timeout", type=options.seconds, default=300.0, metavar="S", help="for a test without a fault")
    add("--keep-base-class", action="store_true", help="let `import op_test` find the files' own, not ours")
    add("--out", type=Path, metavar="JSON", help="write every mutant's verdict to this file")


def main(args: argparse.Namespace) -> int:
    """0 if every mutant was caught, 1 if any was missed."""
    for fault in args.fault:
        if fault not in faults.ROWS and fault not in faults.FAULTS:
            faults.spell_out_fault(fault)
    if args.out and (args.out.is_dir() or not os.access(args.out.parent, os.W_OK)):
        raise SetupError(f"cannot write the file {args.out}")
    files = targets.find(args.paths)
    if not files:
        raise SetupError(f"no test*.py file in {', '.join(args.paths)}")
    kernel_list = os.environ.get(sim_settings.KERNELS)
    command = ["env", f"{sim_settings.KERNELS}={kernel_list}"] if kernel_list else []
    offered = _load_device(args)
    with tempfile.TemporaryDirectory(prefix="npu-mutate-") as folder:
        journal = Journal(Path(folder, "journal"))
        pool = _Pool(journal, args.workers or len(os.sched_getaffinity(0)), args.timeout)
        pool.run(files, lambda run: run.survey(), "reading tests")
        claimed = {
            file: {kernel for test in tests.values() if test.passed is not False for kernel in test.kernels}
            for file, tests in journal.tests.items()
        }
        # The shipped suite answers for every kernel of the device; other files for those that they test.
        names = args.kernel or [
            k for k in offered if not args.paths or any(k in own for own in claimed.values())
        ]
        chosen, left_out = _choose([offered[name] for name in dict.fromkeys(names)], args)
        if not chosen:
            raise SetupError(_why_nothing(left_out, journal))
        kernels = {mutant.kernel for mutant in chosen}
        files.sort(key=lambda file: -len(claimed.get(file.name, set()) & kernels))
        files = [file for file in files if claimed.get(file.name, set()) & kernels]
        pool.run(files, lambda run: run.mutate(chosen), "caught", len(chosen))
    command += ["npu-qualify", "mutate", *args.paths, *["--keep-base-class"] * args.keep_base_class]
    campaign = Campaign(chosen, left_out, journal, command)
    if args.out:
        args.out.write_text(json.dumps(campaign.to_dict(), indent=1) + "\n", "utf-8")
    print(*campaign.lines(), sep="\n")
    return 1 if campaign.missed() else 0


def _load_device(args: argparse.Namespace) -> dict[str, control.Kernel]:
    if os.environ.get(sim_settings.FAULT):
        raise SetupError(f"mutate plants the faults itself: unset {sim_settings.FAULT}")
    shipped = targets.suite_folder() / SHIPPED_LIST
    if not args.paths and set(args.kernel) <= set(sim_settings.read_kernel_list(shipped)):
        os.environ.setdefault(sim_settings.KERNELS, str(shipped))
    # A pool of OpenMP threads does not survive a fork.
    os.environ.update({settings.DEVICE: "sim", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})
    os.environ.setdefault("GLOG_minloglevel", "1")
    startup.prepare()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not args.keep_base_class:
            compat.install()
        importlib.import_module("paddle").disable_signal_handler()
        importlib.import_module("op_test_base.op_test")
        importlib.import_module("op_test_base.mutation.file_run")  # once, not in every fork
    offered = control.kernels()
    if unknown := [name for name in args.kernel if name not in offered]:
        raise SetupError(f"the simulated NPU has no kernel {', '.join(unknown)}")
    return offered


def _choose(kernels: Sequence[control.Kernel], args: argparse.Namespace) -> tuple[list[Mutant], list[Mutant]]:
    """The mutants to run, and those that cannot apply."""
    found: dict[str, Mutant] = {}
    for kernel in kernels:
        own = list(mutants.of_kernel(kernel, args.seed))
        for fault in args.fault:
            named = [mutant for mutant in own if fault in (mutant.row, mutant.fault, mutant.group)]
            # One that this seed does not give the kernel can still be asked for in full.
            if not named and fault not in faults.ROWS:
                named = [mutants.by_name(kernel, fault)]
            found.update({str(mutant): mutant for mutant in named})
        if not args.fault:
            found.update({str(mutant): mutant for mutant in own})
    chosen = [mutant for mutant in found.values() if not mutant.left_out]
    if args.sample and args.sample < len(chosen):
        drawn = set(random.Random(args.seed).sample(chosen, args.sample))
        chosen = [mutant for mutant in chosen if mutant in drawn]
    return chosen, [mutant for mutant in found.values() if mutant.left_out]


def _why_nothing(left_out: Sequence[Mutant], journal: Journal) -> str:
    if left_out:
        return f"no such mutant can apply: {left_out[0].left_out}"
    broken = [f"; {file} could not be imported: {reason}" for file, reason in journal.broken.items()]
    return "no passing test runs a kernel of the simulated NPU" + "".join(broken)


class _Pool:
    """A forked process for each file. If one dies, its successor goes on from the journal."""

    def __init__(self, journal: Journal, workers: int, timeout: float) -> None:
        self._journal, self._workers, self._timeout = journal, workers, timeout

    def run(
        self, files: Sequence[Target], work: Callable[[FileRun], None], title: str, mutants: int = 0
    ) -> None:
        waiting = deque(files)
        running: dict[multiprocessing.context.ForkProcess, Target] = {}
        tqdm.monitor_interval = 0  # no thread in a process that forks
        progress = tqdm(desc=title, total=mutants or len(files), leave=False, disable=None)
        try:
            while waiting or running:
                while waiting and len(running) < self._workers:
                    file = waiting.popleft()
                    process = multiprocessing.get_context("fork").Process(
                        target=self._work, args=(file, work)
                    )
                    process.start()
                    running[process] = file
                wait([process.sentinel for process in running], timeout=0.5)
                ended = [process for process in running if process.exitcode is not None]
                self._journal.read()
                for process in ended:
                    file = running.pop(process)
                    if process.exitcode and self._account_for_death(file.name):
                        waiting.appendleft(file)
                done = len(self._journal.caught) if mutants else len(files) - len(waiting) - len(running)
                progress.update(done - progress.n)
        finally:
            progress.close()
            for process in running:
                os.killpg(process.pid or 0, signal.SIGKILL)

    def _work(self, file: Target, work: Callable[[FileRun], None]) -> None:
        from op_test_base.mutation.file_run import FileRun  # needs Paddle, which --help does not

        os.setpgid(0, 0)  # so that an interrupted campaign can end this process's children with it
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        silence = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(silence, descriptor)
        try:
            work(FileRun(file, self._journal, self._timeout))
        except BaseException as error:
            if not self._journal.step.get(file.name, ("", ""))[0]:
                self._journal.write("broken", file.name, reason=f"{type(error).__name__}: {error}")
            sys.exit(1)

    def _account_for_death(self, file: str) -> bool:
        """Put the death down to the step that was under way. False if the file cannot go on."""
        test, mutant = self._journal.step.get(file, ("", ""))
        if mutant:
            self._journal.write("caught", file, test=test, mutant=mutant)
        elif test:
            self._journal.write_baseline(file, test, Baseline(passed=False))
        elif file not in self._journal.broken:
            self._journal.write("broken", file, reason="the process died")
        return bool(test)
