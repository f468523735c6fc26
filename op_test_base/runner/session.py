"""A run from its options to its results file: choose the tests, have them run, keep the results."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

from op_test_base.core.errors import SetupError, did_you_mean
from op_test_base.core.findings import Probe
from op_test_base.core.problem import Problem, call_hash
from op_test_base.core.result import Result
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.formats import device_file, files, folder, globs, known
from op_test_base.formats.header import Header, Options
from op_test_base.formats.model import CLASS_NAME
from op_test_base.formats.results import FILE_NAME, PROBES, Run
from op_test_base.runner import digests, keyword, pool, shapes, targets
from op_test_base.runner.explaining import Explanations
from op_test_base.runner.kernel_index import KernelIndex
from op_test_base.runner.orders import Listed, Selection
from op_test_base.runner.pool import Collection, Pool

_MANY_TESTS, _LONG_SECONDS = 100, 60  # a shorter run would not make up for starting more workers
_TURNED_AWAY = "A card takes one process at a time, so {} of the {} workers ran."


class Progress(Protocol):
    def start(self, run: Run) -> None: ...

    def advance(self, result: Result) -> None: ...


class Session:
    def __init__(
        self,
        options: Options,
        out: Path,
        resumed: Run | None,
        progress: Progress,
        paths: Sequence[str] | None = None,
    ) -> None:
        """`paths` are those of the tests, where the options name other files too."""
        self.options, self.out, self._resumed, self._progress = options, out, resumed, progress
        self._variables = pool.worker_variables(**options.variables())
        self._device_file = device_file.current()
        self._known = known.load(options.known_failures) if options.known_failures else known.KnownFailures()
        self._targets = targets.find(options.paths if paths is None else paths)
        self._index = KernelIndex(self._targets, self._variables) if options.kernels else None
        keyword.matcher(options.keyword)  # a mistake in it shows before any worker starts
        self.run: Run | None = None
        self.choose: Callable[[list[Listed], Pool], list[Listed]] = lambda tests, _: tests

    def execute(self) -> None:
        with self.started() as (workers, tests):
            for result in workers.run(tests, Explanations(self.options.explain)):
                self.record(result)

    @contextlib.contextmanager
    def started(self) -> Iterator[tuple[Pool, list[Listed]]]:
        """Begin the results file. Gives the workers, and the tests that are still to be run."""
        options = self.options
        wanted = self._index.candidates(options.kernels) if self._index else self._targets
        if options.only is not None:
            wanted = [target for target in wanted if target.name in set(map(targets.file_of, options.only))]
        # A file that crashes on import has no tests to list, so its own name can be barred.
        barred = {entry.pattern: entry for entry in self._known.entries if not entry.run}
        with pool.started(self._variables, options.workers, options.machines, options.timeout) as workers:
            workers.history.known = self._known
            found = workers.collect(
                [t for t in wanted if t.name not in barred], Selection(options.kernels, options.keyword)
            )
            self._device_file.check_names({*workers.history.kernel_names, *self._tested_kernels(found)})
            self._require_tests_of_kernels(found, workers)
            due = sum(not test.lacking and self._selects(test.id) for test in found.tests.values())
            is_long = options.search >= _LONG_SECONDS if options.search else due >= _MANY_TESTS
            if is_long and not (options.timed or options.model):
                workers.share_cards()
            tests = [
                test for test in self.choose(list(found.tests.values()), workers) if self._selects(test.id)
            ]
            has_ranks = any(test.subject.ranks for test in tests)
            workers.probe(probe for probe in Probe if has_ranks or probe is not Probe.COLLECTIVES)
            settled = [
                *self._wrong_probes(workers),
                *found.unloadable,
                *self._broken_promises(found, workers),
            ]
            settled += [
                _not_run(Result(t.name, Status.KNOWN), barred[t.name]) for t in wanted if t.name in barred
            ]
            settled += [
                _not_run(test.result(), entry) for test in tests if (entry := self._known.barring(test.id))
            ]
            done = {result.id for result in self._resumed.results} if self._resumed else set()
            planned = done | {test.id for test in tests} | {result.id for result in settled}
            header = self._header(found, workers, len(planned))
            if workers.history.backend != "CPU" and not (options.search or options.timed or options.model):
                header.shapes = shapes.estimate(
                    workers, [each for each in tests if each.id not in done], options
                )
            lacking = [
                result
                for test in (() if options.timed else tests)  # `bench` has a line of its own for each
                if test.id not in done and not self._known.barring(test.id) and (result := test.unsupported())
            ]
            done.update(result.id for result in lacking)
            self._begin(header, lacking)
            for result in settled:
                if result.id not in done:
                    done.add(result.id)
                    self.record(result)
            yield workers, [test for test in tests if test.id not in done]

    def record(self, result: Result) -> None:
        assert self.run
        if result.status == Status.PASS and result.plain and not self.run.header.kernels:
            result.status = Status.UNSUPPORTED
            result.message = "the device has no kernels, so whatever this test computed ran on the CPU"
        if (job := self.options.model) and (job.arguments and f"::{CLASS_NAME}::" in result.id):
            result.message, result.output = job.redacted(result.message), job.redacted(result.output)
            result.problems = [replace(each, message=job.redacted(each.message)) for each in result.problems]
        self._known.apply(result)
        self.run.results.append(result)
        folder.append(self.out, result)
        self._progress.advance(result)

    def _selects(self, test_id: str) -> bool:
        only = self.options.only
        if only is not None and test_id not in only and targets.file_of(test_id) not in only:
            return False
        part, parts = self.options.shard or (1, 1)
        # By a hash of the id, so that machines agree whatever else they collect.
        return zlib.crc32(test_id.encode(errors="replace")) % parts == part - 1

    def _tested_kernels(self, found: Collection) -> set[str]:
        """Also in the files that were not imported this time, as far as the index knows."""
        by_file = {**(self._index.file_kernels if self._index else {}), **found.file_kernels}
        by_test = (test.subject.kernels for test in found.tests.values())
        return {name for names in (*by_file.values(), *by_test) for name in names}

    def _require_tests_of_kernels(self, found: Collection, workers: Pool) -> None:
        if not self._index:
            return
        self._index.store(found.file_kernels, found.sources)
        tested = self._tested_kernels(found)
        # A classic file whose set-up failed may test anything, and so may one that could not be imported.
        is_known = not found.unloadable and all(test.declared for test in found.tests.values())
        for name in self.options.kernels:
            if name not in tested and (is_known or name not in workers.history.kernel_names):
                real = name in workers.history.kernel_names
                raise SetupError(
                    f"no test judges `{name}`"
                    + (
                        ""
                        if real
                        else did_you_mean(name, tested) or did_you_mean(name, workers.history.kernel_names)
                    )
                )

    def _wrong_probes(self, workers: Pool) -> Iterator[Result]:
        for finding in workers.history.findings:
            if problem := finding.problem:
                result = Result(
                    f"{PROBES}::{finding.probe}", Status.FAIL, problems=[problem], calls={problem.status: 1}
                )
                yield result.finish(workers.history.environment.device)

    def _broken_promises(self, found: Collection, workers: Pool) -> Iterator[Result]:
        """The tests of a promised kernel fail if it is missing. These are the ones that have no test."""
        environment, promised = workers.history.environment, self._device_file.promised
        offered = environment.kernels
        tested = {name for test in found.tests.values() for name in test.subject.kernels}
        for name in () if self.options.restrictions() else promised:
            if (
                not globs.is_glob(name)
                and name not in (*tested, *environment.custom_operators)
                and not (name in offered and set(promised[name]) <= set(offered[name]))
            ):
                text = f"the device file promises {name}, but the device does not register it"
                problem = Problem.of_test(Kind.MISSING, [name], call_hash("promise", ""), text).accusing(
                    [name]
                )
                yield Result(
                    f"promises::{name}", Status.FAIL, None, [name], problems=[problem], missing=[name]
                ).finish("")

    def _header(self, found: Collection, workers: Pool, planned: int) -> Header:
        options, environment = self.options, workers.history.environment
        part, parts = options.shard or (0, 0)
        listed = [
            *found.tests,
            *(result.id for result in found.unloadable),
            *(target.name for target in self._targets),
        ]
        unmatched = (
            self._known.unmatched([*listed, *(result.id for result in self._wrong_probes(workers))])
            if options.only is None
            else []
        )
        absent = [
            name
            for name in self._device_file.promised
            if not globs.is_glob(name) and name not in (*environment.kernels, *environment.custom_operators)
        ]
        return Header(
            version=version("npu-qualify"),
            started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            device=options.device or environment.device,
            level=options.level,
            seed=options.seed,
            environment=environment,
            planned=planned,
            options=options,
            files={target.name: target.path for target in self._targets},
            sources=digests.digests(self._sources(found)),
            code_sha256=digests.own_digest(),
            device_file_sha256=options.device_file and files.sha256(options.device_file),
            known_failures_sha256=options.known_failures and files.sha256(options.known_failures),
            findings=workers.history.findings,
            relaxations=list(map(str, self._device_file.relax)),
            limits=list(map(str, self._device_file.limits)),
            notes=[
                *[f"Promised, but not registered by the device: {', '.join(absent)}."] * bool(absent),
                *[_TURNED_AWAY.format(workers.size, workers.size + workers.turned_away)]
                * bool(workers.turned_away),
            ],
            unmatched_known=list(map(str, unmatched)),
            shards=[part] if parts else [],
            shard_count=parts,
        )

    def _sources(self, found: Collection) -> set[str]:
        tests, job = [target.path for target in self._targets], self.options.model
        script = [os.path.join(job.working_folder, job.source)] if job else []
        return {*found.sources, *tests, *digests.data_beside(tests), *script}

    def _begin(self, header: Header, lacking: list[Result]) -> None:
        if self._resumed:
            if difference := self._resumed.header.difference(header):
                raise SetupError(f"cannot resume the run in {self.out}: {difference}")
            earlier = self._resumed.header.sources
            for path, digest in digests.digests(earlier).items():
                if digest != earlier[path]:
                    raise SetupError(f"cannot resume the run in {self.out}: {path} has changed")
            header.started = self._resumed.header.started
        elif (self.out / FILE_NAME).exists():  # --last-failed has read it
            folder.set_aside(self.out)
        for result in lacking:
            self._known.apply(result)
        self.run = Run(header, [*(self._resumed.results if self._resumed else []), *lacking])
        folder.save(self.out, self.run)
        self._progress.start(self.run)


def _not_run(result: Result, entry: known.Entry) -> Result:
    result.status, result.known, result.message = Status.KNOWN, entry.reason, f"not run: {entry.reason}"
    return result
