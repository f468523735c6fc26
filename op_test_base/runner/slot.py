"""One card's share of a run, as the controller sees it: a worker, which is replaced whenever it is lost."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from op_test_base.core import settings
from op_test_base.core.errors import SetupError
from op_test_base.formats import schema
from op_test_base.runner.orders import IMPORT_SECONDS, Order, Reply, Selection
from op_test_base.runner.workers import Workers
from op_test_base.supervisor.server import START_SECONDS

_MAIN, _ASIDE = "main", "aside"
_STARTS = 3  # in a row that may die, once a worker has started on this card


class Slot:
    def __init__(
        self, workers: Workers, number: int, machine: str | None, variables: Mapping[str, str], timeout: float
    ) -> None:
        self.machine, self.timeout = machine, timeout
        self.card: int | None = None
        self.tested_kernels: list[str] = []  # since the worker started
        self._workers, self._number, self._variables = workers, number, variables
        self._loaded: dict[str, set[str]] = {}  # the files that each running process has imported

    def describe(self) -> Reply:
        reply = self._open(_MAIN, self._variables, Order(self._number, selection=Selection()), 1)
        self.card = next(iter(reply.environment.cards), None) if reply.environment else None
        return reply

    def ask(self, order: Order, seconds: float = 0.0, on_cpu: Sequence[str] | None = None) -> Reply:
        """With `on_cpu`, in a process of its own in which Paddle sends these kernels to the CPU."""
        name, variables = _MAIN, dict(self._variables)
        if on_cpu is not None:
            name, variables[settings.ON_CPU] = _ASIDE, ",".join(on_cpu)
        if name not in self._loaded:
            self._open(name, variables, Order(self._number), _STARTS)
        reply = Reply()
        if order.target and (order.selection or order.target.name not in self._loaded[name]):
            self._loaded[name].add(order.target.name)
            importing = Order(target=order.target, selection=order.selection)
            reply = self._send(name, importing, max(self.timeout, IMPORT_SECONDS))
        if (order.test or order.probe or order.task) and not (reply.death or reply.result):
            reply = self._send(name, order, max(self.timeout, seconds))
        if reply.is_spent or name == _ASIDE:
            self.dismiss(name)
        return reply

    def dismiss(self, name: str = _MAIN) -> None:
        if self._loaded.pop(name, None) is not None:
            self._workers.dismiss(name)

    def _open(self, name: str, variables: Mapping[str, str], order: Order, tries: int) -> Reply:
        self.tested_kernels = [] if name == _MAIN else self.tested_kernels
        for _ in range(tries):
            self._loaded[name] = set()
            if not (death := (reply := self._send(name, order, START_SECONDS, variables)).death):
                return reply
        assert death
        raise SetupError(f"a worker {death.how} before it could run a test:\n{death.output}")

    def _send(
        self, name: str, order: Order, seconds: float, variables: Mapping[str, str] | None = None
    ) -> Reply:
        reply = schema.load(
            Reply, json.loads(self._workers.ask(name, schema.dumps(order), seconds, variables or {}))
        )
        if reply.broken:
            raise SetupError(reply.broken)
        if reply.death:
            del self._loaded[name]
        return reply
