"""xdist's scheduler for a run in which workers die: each death costs the one step that was under way."""

from __future__ import annotations

import dataclasses
import json
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from op_test_base.records.errors import SetupError
from op_test_base.records.results import Result
from op_test_base.runner.job import NOT_FOUND, Collection, Job
from op_test_base.runner.postmortem import Postmortem
from op_test_base.runner.targets import file_of

Node = Any  # xdist's WorkerController
FRUITLESS_DEATHS = 3  # in a row on one card, with no test or file to blame


class Finished(Exception):
    """No worker is left, and no test: xdist need not replace the last one."""


@dataclass
class WorkerState:
    machine: str | None
    place: str  # the same for a worker and its replacements
    take_remains: Callable[[str], tuple[str, str, str]]
    events: deque[str] = field(default_factory=deque)  # filled by execnet's thread, emptied by ours
    folder: str = ""
    card: int | None = None
    step: dict[str, Any] | None = None  # the import or the test that is under way
    collected: dict[str, Any] | None = None
    positions: dict[str, int] = field(default_factory=dict)
    assigned: list[str] = field(default_factory=list)
    fruitful: bool = False  # it has given a result


class Scheduler:
    """`choose` is given the first collection and returns the ids to run; `record` gets each result."""

    def __init__(
        self, job: Job, choose: Callable[[Collection], list[str]], record: Callable[[Result], None]
    ) -> None:
        self.job, self.choose, self.record = job, choose, record
        self.workers: dict[Node, WorkerState] = {}
        self.environment: dict[str, Any] = {}
        self.tests: dict[str, dict[str, Any]] | None = None
        self.pending: deque[str] = deque()
        self.unloadable: dict[str, Result] = {}
        self.fruitless: dict[str, int] = {}

    def enlist(self, node: Node, worker: WorkerState) -> str:
        """Returns the new worker's job."""
        self.workers[node] = worker
        if self.tests is None:
            targets = [target for target in self.job.targets if target.name not in self.unloadable]
            job = dataclasses.replace(self.job, targets=targets)
        else:
            job = dataclasses.replace(self.job, tests=self._unfinished())
        return json.dumps(job, default=vars)

    def _unfinished(self) -> list[str]:
        return [*self.pending, *(test for worker in self.workers.values() for test in worker.assigned)]

    def _listen(self, worker: WorkerState) -> None:
        while worker.events:
            event, fields = json.loads(worker.events.popleft())
            if event == "hello":
                worker.folder = fields["folder"]
            elif event == "broken":
                raise SetupError(fields["message"])
            elif event == "ready":
                worker.card = fields["card"]
                self._check_environment(fields["environment"])
            elif event == "begin":
                worker.step = fields
            elif event == "subject" and worker.step:
                worker.step.update(fields)
            elif event == "collected":
                worker.step, worker.collected = None, fields
            elif event == "result":
                self._settle(worker, Result(**fields))

    def _check_environment(self, environment: dict[str, Any]) -> None:
        first = self.environment = self.environment or environment
        for key in ("paddle", "kernels"):
            if environment.get(key) != first.get(key):
                hosts = f"{first['host']} and {environment['host']}"
                raise SetupError(f"the workers on {hosts} do not have the same {key}")

    def _settle(self, worker: WorkerState, result: Result) -> None:
        worker.step = None
        result.card, result.machine = worker.card, worker.machine
        if result.id in worker.assigned:
            worker.assigned.remove(result.id)
            worker.fruitful, self.fruitless[worker.place] = True, 0
            self.record(result)
        else:
            self.unloadable.setdefault(result.id, result)

    def _blank(self, test_id: str, status: str, message: str) -> Result:
        test = (self.tests or {}).get(test_id, {})
        return Result(
            test_id, status, test.get("dtype"), test.get("kernels", []), message, test.get("plain", False)
        )

    def _casualty(self, step: dict[str, Any], death: Postmortem) -> Result:
        doing = "this test" if "::" in step["id"] else "the import of this file"
        if death.hung:
            result = self._blank(step["id"], "timeout", f"{doing} did not end within {step['seconds']:g} s")
            result.seconds = step["seconds"]
        else:
            result = self._blank(step["id"], "crash", f"the process {death.how} in {doing}")
        result.kernels, result.dtype = step.get("kernels", result.kernels), step.get("dtype", result.dtype)
        result.signal, result.output = death.signal, death.output
        if operator := death.operator:
            result.message += f", last seen in {operator}"
            # A gradient test runs the forward kernel first, and must not take the blame for it.
            stem = operator.removesuffix("_grad")
            if {operator, f"{operator}_grad", f"{stem}_double_grad"} & set(result.kernels):
                result.blamed = [operator]
        return result

    def bury(self, node: Node, error: str | None) -> None:
        """A worker is gone: in good order, or with an `error` from xdist."""
        worker, died = self.workers.pop(node), error is not None
        try:
            self._listen(worker)
        finally:
            death = (
                Postmortem(*worker.take_remains(worker.folder)) if died and worker.folder else Postmortem()
            )
        if worker.step:
            self._settle(worker, self._casualty(worker.step, death))
        elif died and not worker.fruitful:
            self.fruitless[worker.place] = self.fruitless.get(worker.place, 0) + 1
            if not self.environment or self.fruitless[worker.place] >= FRUITLESS_DEATHS:
                output = death.output or error
                raise SetupError(f"a worker {death.how} before it could run a test:\n{output}")
        self.pending.extendleft(reversed(worker.assigned))
        if died and self.tests_finished and not self.workers:
            raise Finished

    def _feed(self, node: Node) -> None:
        worker = self.workers[node]
        if worker.collected is None or node.shutting_down:
            return
        # A worker starts a test only once it knows the next. Few are held, lest they wait behind a hang.
        depth = max(2, min(8, len(self.pending) // (4 * len(self.workers))))
        batch: list[int] = []
        while self.pending and (len(worker.assigned) < depth or self._follows(worker.assigned[-1])):
            test_id = self.pending.popleft()
            if test_id in worker.positions:
                worker.assigned.append(test_id)
                batch.append(worker.positions[test_id])
            else:
                cause = self.unloadable.get(file_of(test_id))
                self.record(self._blank(test_id, "fail", cause.message if cause else NOT_FOUND))
        if batch:
            with suppress(OSError):  # it has just died, and xdist is about to say so
                node.send_runtest_some(batch)
        if not self.pending:
            node.shutdown()

    def _follows(self, test_id: str) -> bool:
        """Whether the next test must go to the worker that has this one.

        Undeclared tests may count on what their file's earlier tests left behind, so they stay together.
        """
        following = self.pending[0]
        declared = self.tests and self.tests[following].get("kernels")
        return not declared and file_of(following) == file_of(test_id)

    # What follows is the interface that xdist calls.

    collection_is_completed = True

    @property
    def nodes(self) -> list[Node]:
        return list(self.workers)

    @property
    def has_pending(self) -> bool:
        return bool(self._unfinished())

    @property
    def tests_finished(self) -> bool:
        return self.tests is not None and not self.pending and not self.has_pending

    def add_node(self, node: Node) -> None:
        self._listen(self.workers[node])

    def add_node_collection(self, node: Node, *_: Sequence[Any]) -> None:
        worker = self.workers[node]
        self._listen(worker)
        found = worker.collected
        assert found is not None
        worker.positions = {test_id: position for position, test_id in enumerate(found["tests"])}
        if self.tests is None:
            self.tests = found["tests"]
            unloadable = list(self.unloadable.values())
            self.pending.extend(self.choose(Collection(self.environment, unloadable=unloadable, **found)))
        self._feed(node)

    def mark_test_complete(self, node: Node, *_: float) -> None:
        self._listen(self.workers[node])
        self._feed(node)

    def schedule(self) -> None:
        """Nothing waits for the slowest worker: each is fed as soon as it has collected."""

    def remove_node(self, node: Node) -> None:
        """Already done in `bury`, which also knows whether the worker died."""
