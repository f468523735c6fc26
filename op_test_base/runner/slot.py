"""One card's share of a run, as the controller sees it: a worker, which is replaced whenever it is lost."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence

from op_test_base.core import settings
from op_test_base.core.attempt import Access
from op_test_base.core.errors import SetupError
from op_test_base.formats import schema
from op_test_base.runner.orders import IMPORT_SECONDS, Order, Reply, Selection
from op_test_base.runner.workers import Workers
from op_test_base.supervisor import patience
from op_test_base.supervisor.server import START_SECONDS

_MAIN, _ASIDE, _WITHOUT_CARD = "main", "aside", "without the card"
_FIRST_PATIENCE = (
    1 / 3
)  # of the usual: an earlier command may have had the card, but more likely it is broken


class Slot:
    def __init__(
        self, workers: Workers, number: int, machine: str | None, variables: Mapping[str, str], timeout: float
    ) -> None:
        self.number, self.machine, self.timeout = number, machine, timeout
        self.card: int | None = None
        self.is_exclusive = False  # its card was seen to refuse a second process
        self.tested_kernels: list[str] = []  # since the worker started
        self._workers, self._variables = workers, variables
        self._loaded: dict[str, set[str]] = {}  # the files that each running process has imported

    @property
    def access(self) -> Access:
        return Access.EXCLUSIVE if self.is_exclusive else Access.SHARED

    def describe(self, is_beside_another: bool = False) -> Reply | None:
        """None if another slot has the card, and it takes no second process."""
        order = Order(self.number, selection=Selection())
        if is_beside_another:
            reply = self._open_beside(_MAIN, self._variables, order)
        else:
            reply = self._open(_MAIN, self._variables, order, patience.tries(_FIRST_PATIENCE * self.timeout))
        self.card = next(iter(reply.environment.cards), None) if reply and reply.environment else None
        return reply

    def ask(self, order: Order, seconds: float = 0.0, on_cpu: Sequence[str] | None = None) -> Reply:
        """With `on_cpu`, in a process of its own in which Paddle sends these kernels to the CPU."""
        is_lent = bool(order.attempt and order.attempt.access is Access.LENT)
        name, variables = _WITHOUT_CARD if is_lent else _MAIN, dict(self._variables)
        if on_cpu is not None:
            name, variables[settings.ON_CPU] = _ASIDE, ",".join(on_cpu)
        if name not in self._loaded:
            self._start(name, variables, Order(self.number, takes_card=not is_lent))
        reply = Reply()
        if order.target and (order.selection or order.target.name not in self._loaded[name]):
            self._loaded[name].add(order.target.name)
            importing = Order(target=order.target, selection=order.selection)
            reply = self._send(name, importing, max(self.timeout, IMPORT_SECONDS))
        if (order.test or order.probe or order.task) and not (reply.death or reply.result):
            reply = self._send(name, order, max(self.timeout, seconds))
        self.is_exclusive |= reply.has_met_a_busy_card
        if reply.is_spent or name == _ASIDE:
            self._dismiss(name)
        return reply

    def dismiss(self) -> None:
        for name in list(self._loaded):
            self._dismiss(name)

    def _dismiss(self, name: str) -> None:
        if self._loaded.pop(name, None) is not None:
            self._workers.dismiss(name)

    def _start(self, name: str, variables: Mapping[str, str], order: Order) -> None:
        if self._loaded and not self.is_exclusive and self._open_beside(name, variables, order):
            return
        self.is_exclusive |= bool(self._loaded)
        self.dismiss()
        self._open(name, variables, order, patience.tries(self.timeout))

    def _open_beside(self, name: str, variables: Mapping[str, str], order: Order) -> Reply | None:
        seconds = patience.BESIDE_ANOTHER_SECONDS * patience.scale(self.timeout)
        reply = self._try(name, variables, order, seconds)
        return reply if name in self._loaded else None

    def _open(self, name: str, variables: Mapping[str, str], order: Order, tries: Iterable[None]) -> Reply:
        for _ in tries:
            reply = self._try(name, variables, order, START_SECONDS * patience.scale(self.timeout))
            if name in self._loaded:
                return reply
        if reply.death:
            raise SetupError(f"a worker {reply.death.how} before it could run a test:\n{reply.death.output}")
        raise SetupError(f"a worker could not open its card, which another process may hold: {reply.no_card}")

    def _try(self, name: str, variables: Mapping[str, str], order: Order, seconds: float) -> Reply:
        self.tested_kernels = [] if name == _MAIN else self.tested_kernels
        self._loaded[name] = set()
        if (reply := self._send(name, order, seconds, variables)).no_card:
            self._dismiss(name)
        return reply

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
