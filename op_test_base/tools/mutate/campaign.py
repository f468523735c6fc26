"""The controller of `mutate`: try each mutant on the tests of its kernel, until one of them fails."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from tqdm import tqdm

from op_test_base.core.findings import Probe
from op_test_base.core.vocabulary import DTYPES
from op_test_base.formats import schema
from op_test_base.runner.orders import Listed
from op_test_base.runner.pool import Pool
from op_test_base.runner.slot import Slot
from op_test_base.runner.targets import Target, file_of
from op_test_base.sim import faults
from op_test_base.tools.mutate import orders
from op_test_base.tools.mutate.mutants import Mutant
from op_test_base.tools.mutate.orders import Survey, Terms, Trial, TrialResult

# A test under a fault has hung once it takes this much longer than it did without.
_SLOWER, _GRACE_SECONDS = 20, 10.0
_ACCEPTED_CALLS = 60  # from each test
_MAIN_FIRST = ("float32", "int32", "int64", *DTYPES)


class Campaign:
    def __init__(self, workers: Pool, files: Sequence[Target]) -> None:
        found = workers.collect(files)
        workers.probe(probe for probe in Probe if probe is not Probe.COLLECTIVES)
        self._workers = workers
        self.broken = {result.id: result.headline for result in found.unloadable}  # files, and why
        self.baselines: dict[str, TrialResult] = {}  # of the tests that have run with no fault planted
        self.caught: dict[str, str] = {}  # mutant: the id of a test that caught it
        self.struck: set[str] = set()  # mutants that ran in a test which passed all the same
        self._files: dict[str, list[Listed]] = defaultdict(list)
        for test in found.tests.values():
            self._files[file_of(test.id)] += [test] * (not test.subject.large)

    def survey(self) -> set[str]:
        """The kernels that have a test. Only a test that does not declare its own has to run for that."""

        def work(slot: Slot, tests: list[Listed]) -> Iterator[bool]:
            for test in filter(_is_undeclared, tests):
                self._baseline(slot, test)
                yield True

        total = sum(_is_undeclared(test) for tests in self._files.values() for test in tests)
        self._by_file(self._files.values(), work, "reading tests", total)
        return {kernel for tests in self._files.values() for kernel in self._kernels_in(tests)}

    def accepted_calls(self, kernels: Sequence[str], seed: int) -> dict[str, list[Terms]]:
        """Of each kernel, from the declared tests in its main dtype."""
        found: dict[str, list[Terms]] = {kernel: [] for kernel in kernels}

        def work(slot: Slot, tests: list[Listed]) -> Iterator[bool]:
            for kernel in kernels:
                own = [test for test in tests if test.subject.has_space and kernel in test.subject.kernels]
                own = [
                    test for test in own if "::test_inplace" not in test.id and "::test_second" not in test.id
                ]
                dtype = min((test.subject.dtype or "" for test in own), key=_MAIN_FIRST.index, default="")
                for test in [test for test in own if test.subject.dtype == dtype][: 2 * (not found[kernel])]:
                    survey = schema.dumps(Survey(kernel, _ACCEPTED_CALLS, seed))
                    answer = self._workers.recovery(slot, test).perform(orders.SURVEY, survey).answer
                    found[kernel] += schema.loads(list[Terms], answer or "[]")
                    yield True

        files = [tests for tests in self._files.values() if self._kernels_in(tests).intersection(kernels)]
        self._by_file(files, work, "finding calls", len(kernels))
        return found

    def mutate(self, mutants: Sequence[Mutant]) -> None:
        by_kernel = defaultdict(list)
        for mutant in mutants:
            by_kernel[mutant.kernel].append(mutant)

        def work(slot: Slot, tests: list[Listed]) -> Iterator[bool]:
            """Kernel by kernel, while the worker still holds the references of its tests."""
            for kernel in filter(self._kernels_in(tests).__contains__, by_kernel):
                own, killers = [test for test in tests if kernel in self._kernels_in([test])], set[str]()
                for mutant in by_kernel[kernel]:
                    if str(mutant) not in self.caught and (
                        killer := self._killer(slot, mutant, own, killers)
                    ):
                        killers.add(self.caught.setdefault(str(mutant), killer))
                        yield True

        files = sorted(
            self._files.values(), key=lambda tests: -len(self._kernels_in(tests) & by_kernel.keys())
        )
        self._by_file(files, work, "caught", len(mutants))

    def _by_file(
        self,
        files: Iterable[list[Listed]],
        work: Callable[[Slot, list[Listed]], Iterator[bool]],
        title: str,
        total: int,
    ) -> None:
        def in_a_fresh_worker(slot: Slot, tests: list[Listed]) -> Iterator[bool]:
            slot.dismiss()
            return work(slot, tests)

        for _ in tqdm(self._workers.share(files, in_a_fresh_worker), title, total, leave=False, disable=None):
            pass

    def _kernels_in(self, tests: Iterable[Listed]) -> set[str]:
        kernels: set[str] = set()
        for test in tests:
            baseline = self.baselines.get(test.id)
            kernels.update(test.subject.kernels if baseline is None else baseline.kernels * baseline.passed)
        return kernels

    def _killer(self, slot: Slot, mutant: Mutant, tests: Sequence[Listed], killers: set[str]) -> str | None:
        """Tests that caught an earlier mutant go first, then the quickest, then those not yet run."""

        def order(test: Listed) -> tuple[bool, bool, bool, float]:
            baseline = self.baselines.get(test.id)
            is_other_dtype = "float32" not in test.id.partition("::")[2]
            return (
                test.id not in killers,
                baseline is None,
                is_other_dtype,
                baseline.seconds if baseline else 0,
            )

        for test in sorted(tests, key=order):
            baseline = self._baseline(slot, test)
            met = baseline.triggers.get(mutant.kernel)
            if not baseline.passed or met is None or not mutant.may_strike(met):
                continue
            seconds = baseline.seconds * _SLOWER + _GRACE_SECONDS
            result = self._try(slot, test, Trial(seconds, str(mutant), faults.FAULTS[mutant.name].fatal))
            # A failure counts only if the fault struck: otherwise the test is flaky.
            if result.struck or mutant.name == "cpu_fallback":
                if not result.passed:
                    return test.id
                self.struck.add(str(mutant))
        return None

    def _baseline(self, slot: Slot, test: Listed) -> TrialResult:
        if test.id not in self.baselines:
            self.baselines[test.id] = self._try(slot, test, Trial(slot.timeout))
        return self.baselines[test.id]

    def _try(self, slot: Slot, test: Listed, trial: Trial) -> TrialResult:
        reply = self._workers.recovery(slot, test).perform(orders.TRY, schema.dumps(trial), 2 * trial.seconds)
        return (
            schema.loads(TrialResult, reply.answer) if reply.answer else TrialResult(False, bool(reply.death))
        )


def _is_undeclared(test: Listed) -> bool:
    return not (test.subject.kernels or test.subject.callbacks or test.subject.needs)
