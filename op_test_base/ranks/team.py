"""A set of rank processes, as seen from the process that starts them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any

from op_test_base.backend import Device, card
from op_test_base.core import settings
from op_test_base.core.attempt import Attempt
from op_test_base.core.problem import with_output
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.ranks.member import Reply
from op_test_base.ranks.store import HOST, Store
from op_test_base.supervisor import patience, server
from op_test_base.supervisor.process import Died, ready
from op_test_base.supervisor.watchdog import Watchdog

_GRACE = 3.0  # seconds for the others to answer once a rank has dropped out


class Team:
    """The ranks die with this process, however it ends."""

    def __init__(self, device: Device, size: int, watchdog: Watchdog) -> None:
        """Raises SkipTest if a rank does not get its card."""
        with contextlib.ExitStack() as stack:
            store = stack.enter_context(contextlib.closing(Store()))
            self.processes = [
                stack.enter_context(
                    contextlib.closing(
                        card.launch(
                            "op_test_base.ranks.member:serve",
                            _variables(device, rank, size, store.port),
                            watchdog,
                        )
                    )
                )
                for rank in range(size)
            ]
            self.greetings = self._replies(server.START_SECONDS)
            self._resources = stack.pop_all()

    def ask(
        self, given: Attempt, seconds: float, function: Callable[..., Reply], *arguments: Any
    ) -> list[Reply]:
        """Every rank's reply, after it has called the function with its watchdog and the arguments."""
        for process in self.processes:
            process.send(
                (
                    function,
                    Attempt(given.findings, isolating=given.isolating, timeout=given.timeout),
                    arguments,
                )
            )
        return self._replies(seconds * patience.scale(given.timeout))

    def close(self) -> None:
        self.is_usable = False
        self._resources.close()

    def _replies(self, seconds: float) -> list[Reply]:
        self.is_usable = False  # and so it stays if the wait is interrupted
        replies: dict[int, Reply] = {}
        deadline, lost = time.monotonic() + seconds, None
        while waiting := [process for rank, process in enumerate(self.processes) if rank not in replies]:
            for process in ready(waiting, deadline - time.monotonic()) or waiting:
                rank = self.processes.index(process)
                try:
                    replies[rank] = process.receive(0)
                except Died as died:
                    if died.death.hung is not None and lost is not None:
                        replies[rank] = Reply(in_step=False)  # it was only left waiting
                        continue
                    kind, how = (
                        (Kind.CRASH, f"the process {died.death.how}")
                        if died.death.hung is None
                        else (Kind.TIMEOUT, f"did not answer in {seconds:g} s")
                    )
                    replies[rank] = Reply.failure(kind, with_output(how, died.death.output))
                if lost is None and not replies[rank].in_step:
                    is_lacking = replies[rank].result.status is Status.UNSUPPORTED
                    deadline, lost = min(deadline, time.monotonic() + _GRACE * (not is_lacking)), rank
        is_alike = all(reply.skip == replies[0].skip for reply in replies.values())
        self.is_usable = is_alike and all(
            reply.in_step or (reply.skip and reply.result.dtype) for reply in replies.values()
        )
        return [replies[rank] for rank in sorted(replies)]


def _variables(device: Device, rank: int, size: int, port: int) -> dict[str, str]:
    """What Paddle's launcher would set."""
    spec = settings.DeviceSpec(device.name, (device.cards[rank],))
    endpoints = [f"{HOST}:{port + 1 + number}" for number in range(size)]  # names only: nothing listens there
    return {
        settings.DEVICE: str(spec),
        spec.card_flag: str(device.cards[rank]),
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_TRAINERS_NUM": str(size),
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "MASTER_ADDR": HOST,
        "MASTER_PORT": str(port),
        "PADDLE_MASTER": f"{HOST}:{port}",
        "PADDLE_DISTRI_BACKEND": "xccl",
        "PADDLE_XCCL_BACKEND": device.device_type,
    }
