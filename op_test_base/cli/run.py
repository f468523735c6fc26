"""`npu-qualify run`: choose the tests, have the workers run them, and keep the results."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import difflib
import signal
import zlib
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path

from op_test_base import report
from op_test_base.records import device_file, known, results
from op_test_base.records.errors import SetupError
from op_test_base.records.results import WRONG, Header, Result, Run
from op_test_base.report import terminal as display
from op_test_base.report.verdict import Verdict
from op_test_base.runner import folder, options, pool, targets
from op_test_base.runner.job import Collection, Job
from op_test_base.runner.kernel_index import KernelIndex
from op_test_base.runner.options import Options

add_arguments = options.add_arguments


def main(args: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with folder.claim(args.out):
        earlier = _earlier_run(args)
        stored = earlier.header.options if earlier and (args.resume or args.last_failed) else None
        chosen = options.resolve(args, stored, earlier.header.files if earlier else {})
        if earlier and args.last_failed:
            chosen.only, chosen.shard = [r.id for r in earlier.results if r.status in WRONG], None
            if not chosen.only:
                display.say(f"Nothing went wrong in {args.out}, so nothing was run again.")
                return display.closing(earlier, args.out)
        session = Session(chosen, args.out, earlier if args.resume else None)
        try:
            session.execute()
        except KeyboardInterrupt:
            if session.run is None:
                raise
        finally:
            session.progress.close()
            if session.run:
                report.write(session.run, args.out)
        assert session.run
        return display.closing(session.run, args.out)


def _earlier_run(args: argparse.Namespace) -> Run | None:
    """Otherwise than under --resume and --last-failed, it only helps to find the files of test ids."""
    exists = (args.out / results.FILE_NAME).exists()
    if args.last_failed or args.resume and exists:
        return results.read(args.out)
    if args.resume:
        display.say(f"There is no run in {args.out} to resume; starting one.")
    elif exists and args.paths:
        with contextlib.suppress(SetupError):
            return results.read(args.out)
    return None


class Session:
    def __init__(self, chosen: Options, out: Path, resumed: Run | None) -> None:
        self.options, self.out, self.resumed = chosen, out, resumed
        variables = pool.worker_variables(**chosen.variables())
        self.device_file = device_file.current()
        self.known = known.load(chosen.known_failures) if chosen.known_failures else known.KnownFailures()
        self.targets = targets.find(chosen.paths)
        self.job = Job(self.targets, chosen.kernels, chosen.keyword, chosen.timeout, variables)
        self.index = KernelIndex(self.job) if chosen.kernels else None
        self.progress = display.Progress()
        self.run: Run | None = None
        self.large: list[str] = []
        self.barred_files: list[str] = []

    def execute(self) -> None:
        wanted = self.index.candidates() if self.index else self.targets
        if self.options.only is not None:
            files = {targets.file_of(test_id) for test_id in self.options.only}
            wanted = [target for target in wanted if target.name in files]
        # A file that crashes on import has no tests to list, so its own name can be barred.
        barred = {entry.pattern for entry in self.known.entries if not entry.run}
        self.barred_files = [target.name for target in wanted if target.name in barred]
        job = dataclasses.replace(self.job, targets=[t for t in wanted if t.name not in barred])
        machines = self.options.machines
        pool.run(job, self.plan, self.record, self.options.workers or pool.default_workers(), machines)
        if self.large:
            files = {targets.file_of(test_id) for test_id in self.large}
            job = dataclasses.replace(job, targets=[t for t in job.targets if t.name in files])
            pool.run(job, lambda _: self.large, self.record, 1, machines[:1])

    def selects(self, test_id: str, only: set[str] | None) -> bool:
        if only is not None and test_id not in only and targets.file_of(test_id) not in only:
            return False
        part, parts = self.options.shard or (1, 1)
        # By a hash of the id, so that machines agree whatever else they collect.
        return zlib.crc32(test_id.encode(errors="replace")) % parts == part - 1

    def plan(self, found: Collection) -> list[str]:
        """Start the results file, and return the tests for the workers that are already up."""
        if self.index:
            self.index.store(found)
        only = None if self.options.only is None else set(self.options.only)
        done = self.resumed.results if self.resumed else []
        finished = {result.id for result in done}
        tests = [test for test in found.tests if test not in finished and self.selects(test, only)]
        unloadable = [result for result in found.unloadable if result.id not in finished]
        tests += [name for name in self.barred_files if name not in finished]
        header = self.header(found, planned=len(done) + len(tests) + len(unloadable))
        if self.resumed:
            if difference := self.resumed.header.difference(header):
                raise SetupError(f"cannot resume the run in {self.out}: {difference}")
            header.started = self.resumed.header.started
            header.relaxations = list(dict.fromkeys(self.resumed.header.relaxations + header.relaxations))
        elif kept := folder.set_aside(self.out):
            display.say(f"Earlier results were moved to {kept}")
        self.run = Run(header, done)
        folder.save(self.out, self.run)
        display.opening(Verdict(self.run))
        self.progress.start(header.planned, len(done))
        for result in unloadable:
            self.record(result)
        ordinary = []
        for test_id in tests:
            test = found.tests.get(test_id, {})
            if entry := self.known.barring(test_id):
                result = Result(
                    test_id, "known", test.get("dtype"), test.get("kernels", []), known=entry.reason
                )
                result.message, result.plain = f"not run: {entry.reason}", test.get("plain", False)
                self.record(result)
            elif test["large"]:
                self.large.append(test_id)
            else:
                ordinary.append(test_id)
        return ordinary

    def header(self, found: Collection, planned: int) -> Header:
        part, parts = self.options.shard or (0, 0)
        listed = [*found.tests, *(result.id for result in found.unloadable), *self.barred_files]
        unmatched = self.known.unmatched(listed) if self.options.only is None else []
        return Header(
            version=version("npu-qualify"),
            started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            device=self.options.device or found.environment["device"],
            level=self.options.level,
            seed=self.options.seed,
            environment=found.environment,
            planned=planned,
            options=dataclasses.asdict(self.options),
            files={target.name: target.path for target in self.targets},
            relaxations=[str(relaxation) for relaxation in self.device_file.relax],
            notes=self.notes(found),
            unmatched_known=[str(entry) for entry in unmatched],
            shards=[part] if parts else [],
            shard_count=parts,
        )

    def notes(self, found: Collection) -> list[str]:
        notes = []
        offered = found.environment.get("kernels") or {}
        if self.index:
            tested = {
                k for kernels in {**self.index.file_kernels, **found.file_kernels}.values() for k in kernels
            }
            tested.update(kernel for test in found.tests.values() for kernel in test["kernels"])
            for kernel in self.options.kernels:
                if kernel not in tested:
                    close = difflib.get_close_matches(kernel, tested, n=1)
                    notes.append(
                        f"No test exercises {kernel}." + "".join(f" Did you mean {k}?" for k in close)
                    )
        absent = [name for name in self.device_file.promised if name.isidentifier() and name not in offered]
        if absent:
            notes.append(f"Promised, but not registered by the device: {', '.join(absent)}.")
        return notes

    def record(self, result: Result) -> None:
        assert self.run
        offered = self.run.header.kernels
        if result.status == "pass" and result.plain and not offered:
            result.status = "unsupported"
            result.message = "the device has no kernels, so whatever this test computed ran on the CPU"
        elif result.status == "unsupported":
            lacking = [kernel for kernel in result.kernels if result.dtype not in offered.get(kernel, ())]
            result.blamed = result.blamed or lacking
            if broken := [k for k in result.judged if self.device_file.promises(k, result.dtype)]:
                result.status, result.blamed = "fail", broken
                result.message = f"the device file promises {', '.join(broken)}, but {result.message}"
        self.known.apply(result)
        self.run.results.append(result)
        folder.append(self.out, result)
        self.progress.advance(result)
