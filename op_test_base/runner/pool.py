"""The slots of a run, each in a thread of its own: open the device, probe it, collect, and run tests."""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import psutil

from op_test_base import bootstrap
from op_test_base.core import settings
from op_test_base.core.attempt import Access
from op_test_base.core.draw import Drawing
from op_test_base.core.errors import SetupError
from op_test_base.core.findings import Finding, Probe
from op_test_base.core.result import Result
from op_test_base.formats.header import first_difference
from op_test_base.runner import deaths, recovery, workers
from op_test_base.runner.explaining import Explanations
from op_test_base.runner.history import DeviceHistory
from op_test_base.runner.orders import IMPORT_SECONDS, Listed, Order, Reply, Selection
from op_test_base.runner.slot import Slot
from op_test_base.runner.targets import Target, file_of
from op_test_base.supervisor.server import Server

Task = TypeVar("Task")
Answer = TypeVar("Answer")

# One thread a worker: the references are small, and workers would only fight over the cores.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_MOST_ON_A_CARD, _BYTES_FOR_A_WORKER = 4, 3 << 30
_ALLOCATOR_FLAG, _GROWING = "FLAGS_allocator_strategy", "auto_growth"
_PROBE_SECONDS = 600.0


@dataclass
class Collection:
    tests: dict[str, Listed] = field(default_factory=dict)
    unloadable: list[Result] = field(default_factory=list)  # files that failed, crashed or hung on import
    file_kernels: dict[str, list[str]] = field(default_factory=dict)  # all that a file tests, where known
    sources: set[str] = field(default_factory=set)  # the files on which that depends


def worker_variables(**chosen: str) -> dict[str, str]:
    """Put the chosen settings into this process's environment, and return what every worker needs."""
    for name, value in chosen.items():
        os.environ[name] = value
        if not value:
            del os.environ[name]
    for name in THREAD_VARIABLES:
        os.environ.setdefault(name, "1")
    shared = ("NPU_TEST_", "NPU_SIM_", "FLAGS_", settings.BLACK_LIST, *THREAD_VARIABLES)
    return {name: value for name, value in os.environ.items() if name.startswith(shared)}


@contextlib.contextmanager
def started(
    variables: Mapping[str, str],
    count: int = 1,
    machines: Sequence[str] = (),
    timeout: float = settings.DEFAULT_TIMEOUT,
) -> Iterator[Pool]:
    """`count` workers on each machine, or on this one; 0 is one for each card that was named."""
    device = settings.device()
    is_chosen, count = bool(count), count or max(1, len(device.cards) if device else 0)
    spare: list[Slot] = []
    with contextlib.ExitStack() as stack:
        if machines:
            import execnet  # only runs on several machines pay for its import

            group = execnet.Group()
            stack.callback(group.terminate, 5)
            gateways = {machine.partition("//")[0]: workers.connect(group, machine) for machine in machines}
            places = [
                (name, workers.RemoteWorkers(gateway, variables))
                for name, gateway in gateways.items()
                for _ in range(count)
            ]
            slots = [
                Slot(each, number % count, name, variables, timeout)
                for number, (name, each) in enumerate(places)
            ]
        else:
            server = stack.enter_context(contextlib.closing(Server.start(variables)))
            bootstrap.prepare()  # once, and where a compiler's complaint can be shown
            slots = [
                Slot(workers.LocalWorkers(server), number, None, variables, timeout)
                for number in range(count)
            ]
            spare = [
                Slot(workers.LocalWorkers(server), number % count, None, variables, timeout)
                for number in range(count, count if is_chosen else _most_workers(count))
            ]
        pool = Pool(slots, spare)
        yield pool
        pool.dismiss()


def _most_workers(cards: int) -> int:
    """Under any other allocator than the default, the first process takes nearly all of a card's memory."""
    if os.environ.get(_ALLOCATOR_FLAG, _GROWING) != _GROWING:
        return cards
    by_memory = psutil.virtual_memory().available // _BYTES_FOR_A_WORKER
    return min(_MOST_ON_A_CARD * cards, len(os.sched_getaffinity(0)), by_memory)


class Pool:
    def __init__(self, slots: Sequence[Slot], spare: Sequence[Slot] = ()) -> None:
        self._spare = spare
        replies = _opened(slots)
        self._slots, self.size = [slot for slot in slots if slot in replies], len(replies)
        self.turned_away = len(slots) - self.size  # by cards that take one process at a time
        self._targets: dict[str, Target] = {}
        first = replies[slots[0]]
        assert first.environment
        self.history = DeviceHistory(first.environment, first.cpu_kernels, first.kernel_names)
        for other in filter(None, (reply.environment for reply in replies.values())):
            if difference := first_difference(first.environment.identity(), other.identity()):
                raise SetupError(
                    f"between the workers on {first.environment.host} and {other.host}, {difference}"
                )

    def share_cards(self) -> None:
        """Most of a test is the host's work, so further workers keep a card busy, where it takes them."""
        if not self.turned_away:
            replies = _gather(self._spare, lambda slot: [(slot, slot.describe(is_beside_another=True))])
            self._slots += [slot for slot, reply in replies if reply]
            for slot in self._slots:
                slot.is_exclusive |= len(self._slots) < self.size + len(self._spare)
            self.size, self._spare = len(self._slots), ()

    def each(self, work: Callable[[Slot], Answer]) -> Iterator[Answer]:
        return self.flowing(lambda slot: [work(slot)])

    def flowing(self, work: Callable[[Slot], Iterable[Answer]]) -> Iterator[Answer]:
        return _gather(self._slots, work)

    def share(
        self, tasks: Iterable[Task], work: Callable[[Slot, Task], Iterable[Answer]], alone: bool = False
    ) -> Iterator[Answer]:
        """Each slot takes the next task as it becomes free. The answers come as they are ready."""
        waiting = deque(tasks)

        def drain(slot: Slot) -> Iterator[Answer]:
            while True:
                try:
                    task = waiting.popleft()
                except IndexError:
                    return
                yield from work(slot, task)

        try:
            yield from _gather(self._slots[:1] if alone else self._slots, drain)
        finally:
            waiting.clear()

    def probe(self, which: Iterable[Probe]) -> None:
        findings, slot = self.history.findings, self._slots[0]
        for probe in which:
            if probe.can_run_after(findings):
                if (reply := self._probed(probe, slot.access)).has_met_a_busy_card:
                    self.dismiss()
                    reply = self._probed(probe, Access.LENT)
                    slot.dismiss()
                findings.append(reply.finding or self._fatal_finding(probe, reply.death))

    def _probed(self, probe: Probe, access: Access) -> Reply:
        slot = self._slots[0]
        attempt = replace(self.history.attempt(), access=access, timeout=max(slot.timeout, IMPORT_SECONDS))
        seconds = _PROBE_SECONDS if probe is Probe.COLLECTIVES else IMPORT_SECONDS
        return slot.ask(Order(probe=probe, attempt=attempt), seconds)

    def dismiss(self) -> None:
        list(self.each(lambda slot: slot.dismiss()))

    def _fatal_finding(self, probe: Probe, death: Any) -> Finding:
        if not (step := death.note.step):
            raise SetupError(f"a worker {death.how} in the probe of {probe.title.lower()}:\n{death.output}")
        if not step.callbacks:  # the kernel that it used has tests of its own
            return Finding(probe, f"{', '.join(step.kernels)} ended the process")
        return Finding(probe, problem=deaths.problem_of(step, death, self.history))

    def collect(self, targets: Sequence[Target], selection: Selection | None = None) -> Collection:
        def ask(slot: Slot, target: Target) -> Iterator[Any]:
            yield target.name, slot.ask(Order(target=target, selection=selection or Selection()))

        self._targets.update({target.name: target for target in targets})
        found, replies = Collection(), dict(self.share(targets, ask))
        for name, reply in ((target.name, replies[target.name]) for target in targets):
            found.tests.update({test.id: test for test in reply.tests})
            found.sources.update(reply.sources)
            if reply.judged is not None:
                found.file_kernels[name] = reply.judged
            if death := reply.death:
                text = f"the process {death.how} in the import of this file"
                found.unloadable.append(
                    Result(name, death.kind.status, message=text, signal=death.signal, output=death.output)
                )
            elif reply.result:
                found.unloadable.append(reply.result.finish(self.history.environment.device))
        return found

    def run(self, tests: Sequence[Listed], explanations: Explanations | None = None) -> Iterator[Result]:
        """Tests that are large, or need cards that other workers hold, run last and one at a time."""

        def work(slot: Slot, batch: list[Listed]) -> Iterator[Result]:
            for test, following in itertools.zip_longest(batch, batch[1:]):
                attempts = self.recovery(slot, test)
                result = attempts.result(following.id if following else None)
                if explanations and self.history.known.unlisted(result):
                    explanations.add_to(result, attempts)
                    result.finish(self.history.environment.device)  # its message now has the conditions
                yield result

        def is_last(test: Listed) -> bool:
            subject = test.subject
            return subject.large or subject.cards != 1 or bool(subject.ranks and not is_shared)

        has_tried_ranks = any(each.probe is Probe.COLLECTIVES for each in self.history.findings)
        is_shared = has_tried_ranks and not self._slots[0].is_exclusive
        yield from self.share(_batches([test for test in tests if not is_last(test)], self.size), work)
        if last := list(filter(is_last, tests)):
            self.dismiss()
            on_ranks = _batches([test for test in last if test.subject.ranks], 1)
            others = ([test] for test in last if not test.subject.ranks)
            yield from self.share([*on_ranks, *others], work, alone=True)

    def recovery(
        self, slot: Slot, test: Listed, body: str | None = None, drawing: Drawing | None = None
    ) -> recovery.Recovery:
        return recovery.Recovery(slot, self.history, self._targets[file_of(test.id)], test, body, drawing)


def _opened(slots: Sequence[Slot]) -> dict[Slot, Reply]:
    """The slots that have got a card. One of its own comes first, since a card may take only one."""

    def described(some: Sequence[Slot], is_beside_another: bool = False) -> dict[Slot, Reply]:
        found = _gather(some, lambda slot: [(slot, slot.describe(is_beside_another))])
        return {slot: reply for slot, reply in found if reply}

    named = len(device.cards) if (device := settings.device()) else 0
    replies = described([slot for slot in slots if slot.number < max(1, named)])
    environment = replies[slots[0]].environment
    cards = len(environment.cards) if environment and environment.cards else len(slots)
    replies |= described([slot for slot in slots if slot.number < cards and slot not in replies])
    replies |= described([slot for slot in slots if slot not in replies], True)
    for slot in replies:
        slot.is_exclusive = len(replies) < len(slots)
    return replies


def _batches(tests: Sequence[Listed], slots: int) -> Iterator[list[Listed]]:
    """Undeclared tests may count on what their file's earlier tests left behind, so they stay together."""
    left = len(tests)
    for (_, is_declared), group in itertools.groupby(
        tests,
        lambda test: (test.id.rpartition("::")[0] if test.declared else file_of(test.id), test.declared),
    ):
        members = list(group)
        while members:
            # Towards the end the batches shrink, so that the slots finish together. Ranks start once a class.
            is_whole = not is_declared or slots == 1 or members[0].subject.ranks
            size = len(members) if is_whole else max(1, left // (4 * slots))
            batch, members = members[:size], members[size:]
            left -= len(batch)
            yield batch


def _gather(slots: Sequence[Slot], work: Callable[[Slot], Iterable[Answer]]) -> Iterator[Answer]:
    answers: queue.SimpleQueue[tuple[bool, Any]] = queue.SimpleQueue()

    def run(slot: Slot) -> None:
        try:
            for answer in work(slot):
                answers.put((True, answer))
            answers.put((False, None))
        except BaseException as error:
            answers.put((False, error))

    for slot in slots:
        threading.Thread(target=run, args=(slot,), daemon=True).start()
    for _ in slots:
        while (item := answers.get())[0]:
            yield item[1]
        if item[1]:
            raise item[1]
