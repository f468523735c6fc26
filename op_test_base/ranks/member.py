"""What happens inside a rank's process: join the others, then do what is asked of it."""

from __future__ import annotations

import functools
import os
import traceback
import unittest
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from op_test_base.backend import current, internals
from op_test_base.backend.errors import missing_callback
from op_test_base.core.outcome import Outcome
from op_test_base.core.problem import Problem, call_hash
from op_test_base.core.result import Result
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.sources.unittest_result import UnittestResult
from op_test_base.supervisor import child
from op_test_base.supervisor.address import ClassAddress
from op_test_base.supervisor.watchdog import Watchdog

import paddle

_MISMATCHES = (Kind.INEXACT, Kind.ONE_ELEMENT, Kind.VALUES, Kind.SHAPE, Kind.DTYPE)
_RING = 4096  # no process group has this id: under one that does, a legacy program crashes

rank: int | None = None  # None in the process that started the ranks


@dataclass
class Reply:
    result: Result = field(default_factory=lambda: Result("", Status.PASS))
    in_step: bool = True  # the body ran to its end, so no other rank is left waiting for this one
    notes: object = None  # for a tool that has its own function run the test

    @classmethod
    def of_problem(cls, problem: Problem) -> Reply:
        return cls(Result("", problem.status, problems=[problem], calls={problem.status: 1}), False)

    @classmethod
    def failure(cls, kind: Kind, message: str) -> Reply:
        return cls.of_problem(Problem.of_test(kind, [], call_hash("rank", ""), message))

    @classmethod
    def unsupported(cls, reason: str) -> Reply:
        return cls(Result("", Status.UNSUPPORTED, message=reason), False)

    @property
    def skip(self) -> str | None:
        """Why the rank left the test out, if it did."""
        return self.result.message if self.result.status in (Status.SKIPPED, Status.UNSUPPORTED) else None


def serve(channel: Connection) -> None:
    global rank
    rank = int(os.environ["PADDLE_TRAINER_ID"])
    try:
        paddle.set_device(current().paddle_name)
        internals.runtime.connect_to_store()
        paddle.distributed.init_parallel_env()
        child.die_at_once()
    except Exception as error:  # in the plugin
        if absent := missing_callback(error):
            return channel.send(Reply.unsupported(f"the plugin's runtime has no {absent}"))
        return channel.send(Reply.failure(Kind.RAISED, f"did not start:\n{traceback.format_exc()}"))
    channel.send(Reply())
    while True:
        function, attempt, arguments = channel.recv()
        child.take_output()
        (watchdog := Watchdog(attempt)).leave_step()
        channel.send(function(watchdog, *arguments))


@functools.cache
def ring_of_all() -> int:
    """`init_parallel_env` makes a process group, but not the communicator that kernels ask for."""
    internals.runtime.open_ring(
        _RING, current().place, paddle.distributed.get_rank(), paddle.distributed.get_world_size()
    )
    return _RING


def run_test(watchdog: Watchdog, address: ClassAddress, method: str) -> Reply:
    try:
        test = address.load()(method)
    except Exception:  # in the user's file
        return Reply.failure(
            Kind.ERROR, f"could not load the test, whose class must be importable:\n{traceback.format_exc()}"
        )
    test._supervise(watchdog)
    unittest.TestSuite([test]).run(told := UnittestResult())
    result = test._tally.result
    has_left_early = bool(told.texts or told.skips) or any(
        each.kind not in _MISMATCHES for each in result.problems
    )
    for text in told.texts:
        test._tally.add(Outcome.of_problem(Problem.of_test(Kind.INVALID, [], call_hash(method, ""), text)))
    if told.skips and result.status is not Status.UNSUPPORTED:
        result.status, result.message = Status.SKIPPED, told.skips[-1]
    return Reply(result, not has_left_early)
