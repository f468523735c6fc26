"""What happens inside a rank's process: join the others, then do what is asked of it."""

from __future__ import annotations

import os
import traceback
import unittest
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from op_test_base.backend import current, internals
from op_test_base.backend.errors import missing_callback
from op_test_base.core.attempt import Attempt
from op_test_base.core.errors import Reported, Unsupported, explain
from op_test_base.core.evidence import Evidence
from op_test_base.core.problem import Problem, call_hash, fingerprint
from op_test_base.core.vocabulary import Kind, Status
from op_test_base.supervisor import child, progress
from op_test_base.supervisor.address import ClassAddress

import paddle

rank: int | None = None  # None in the process that started the ranks


@dataclass
class Reply:
    skip: str | None = None
    in_step: bool = True  # the body ran to its end, so no other rank is left waiting for this one
    evidence: Evidence = field(default_factory=Evidence)

    @classmethod
    def failure(cls, kind: Kind, message: str) -> Reply:
        reply = cls(in_step=False)
        reply.evidence.add(
            Problem(kind.status, fingerprint=fingerprint([], call_hash("rank", ""), kind), message=message)
        )
        return reply


Request = tuple[Callable[..., Reply], Attempt, tuple[Any, ...]]


def serve(channel: Connection) -> None:
    global rank
    rank = int(os.environ["PADDLE_TRAINER_ID"])
    try:
        paddle.set_device(current().paddle_name)
        internals.runtime.connect_to_store()
        paddle.distributed.init_parallel_env()
        child.die_at_once()
    except Exception as error:
        if absent := missing_callback(error):
            return channel.send(
                Reply(f"{Unsupported.PREFIX}the plugin's runtime has no {absent}", in_step=False)
            )
        return channel.send(Reply.failure(Kind.RAISED, f"did not start:\n{traceback.format_exc()}"))
    channel.send(Reply())
    while True:
        function, attempt, arguments = channel.recv()
        child.take_output()
        with progress.attempting(attempt):
            progress.leave_step()
            channel.send(function(*arguments))


class _Result(unittest.TestResult):
    def __init__(self) -> None:
        super().__init__()
        self.skip: str | None = None
        self.texts: list[str] = []

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        self.texts += [] if isinstance(err[1], Reported) else [explain(err[1])]

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err:
            self.addError(subtest, err)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self.skip = reason


def run_test(address: ClassAddress, method: str) -> Reply:
    try:
        test = address.load()(method)
    except Exception:
        return Reply.failure(
            Kind.ERROR, f"could not load the test, whose class must be importable:\n{traceback.format_exc()}"
        )
    result = _Result()
    unittest.TestSuite([test]).run(result)
    evidence = test.evidence
    has_left_early = bool(result.texts or result.skip) or any(
        each.kind not in _MISMATCHES for each in evidence.problems
    )
    for text in result.texts:
        evidence.add(
            Problem(
                Status.FAIL, fingerprint=fingerprint([], call_hash(method, ""), Kind.INVALID), message=text
            )
        )
    return Reply(result.skip, not has_left_early, evidence)


_MISMATCHES = (Kind.INEXACT, Kind.ONE_ELEMENT, Kind.VALUES, Kind.SHAPE, Kind.DTYPE)
