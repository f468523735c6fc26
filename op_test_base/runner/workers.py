"""The worker processes of one slot: one card's share of the work, on this machine or on another."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from op_test_base.core.errors import SetupError
from op_test_base.formats import schema
from op_test_base.runner.orders import Reply
from op_test_base.supervisor.process import Died, Process
from op_test_base.supervisor.server import Server

_RELEASE_SECONDS = 2.0  # to let a runtime release its card


class Workers(Protocol):
    def ask(self, name: str, order: str, seconds: float, variables: Mapping[str, str]) -> str:
        """The reply of the process of this name, which is started with `variables` if it is not running."""

    def dismiss(self, name: str) -> None: ...


class LocalWorkers:
    def __init__(self, server: Server, give_up: Callable[[], bool] = bool) -> None:
        self._server, self._give_up = server, give_up
        self._processes: dict[str, Process] = {}

    def ask(self, name: str, order: str, seconds: float, variables: Mapping[str, str]) -> str:
        if name not in self._processes:
            self._processes[name] = self._server.launch("op_test_base.runner.worker:serve", variables)
        self._processes[name].send(order)
        try:
            return self._processes[name].receive(seconds, self._give_up, may_compile=True)
        except Died as died:
            del self._processes[name]
            return schema.dumps(Reply(death=died.death))

    def dismiss(self, name: str) -> None:
        if process := self._processes.pop(name, None):
            process.close(_RELEASE_SECONDS)


class RemoteWorkers:
    """The same, through an execnet gateway."""

    def __init__(self, gateway: Any, variables: Mapping[str, str]) -> None:
        self._machine = str(gateway.spec)
        self._channel = gateway.remote_exec(f"from {__name__} import relay; relay(channel)")
        self._call("start", dict(variables))

    def ask(self, name: str, order: str, seconds: float, variables: Mapping[str, str]) -> str:
        return self._call("ask", name, order, seconds, dict(variables))

    def dismiss(self, name: str) -> None:
        self._call("dismiss", name)

    def _call(self, *request: Any) -> Any:
        try:
            self._channel.send(json.dumps(request))
            return self._channel.receive()
        except (OSError, EOFError, self._channel.RemoteError) as error:
            raise SetupError(f"lost the machine {self._machine}: {str(error).strip()[-2000:]}") from None


def connect(group: Any, machine: str) -> Any:
    """A gateway of this execnet group. It only starts workers, so that a crash ends no socket server."""
    if machine.startswith("socket="):  # its server is running already, so execnet refuses the key
        machine = re.sub("//python=.*?(?=//|$)", "", machine)
    try:
        return group.makegateway(f"{machine}//execmodel=thread")
    except Exception as error:
        raise SetupError(f"cannot start workers on {machine}: {error}") from None


def relay(channel: Any) -> None:
    """On the other machine."""
    _, variables = json.loads(channel.receive())
    with contextlib.closing(Server.start(variables)) as server, contextlib.suppress(OSError):
        workers = LocalWorkers(server, channel.isclosed)
        channel.send(None)
        for method, *arguments in map(json.loads, channel):
            try:
                answer = getattr(workers, method)(*arguments)
            except SetupError as error:
                answer = schema.dumps(Reply(broken=f"{os.uname().nodename}: {error}"))
            channel.send(answer)
