"""Probe the collectives that every test on several cards rests on."""

from __future__ import annotations

import contextlib
import unittest
from dataclasses import replace

import numpy as np

from op_test_base.backend import Device, current
from op_test_base.backend.tensors import to_host
from op_test_base.core.findings import Finding, Probe
from op_test_base.core.problem import call_hash, fingerprint
from op_test_base.core.vocabulary import Kind
from op_test_base.probes.basics import Failed, Prober
from op_test_base.ranks import member
from op_test_base.ranks.member import Reply
from op_test_base.ranks.team import Team
from op_test_base.supervisor.watchdog import Watchdog

import paddle.distributed as dist

_SECONDS = 60.0


def probe(device: Device, watchdog: Watchdog) -> Finding:
    if device.is_cpu or len(device.cards) < 2:
        return Finding(Probe.COLLECTIVES, "fewer than two cards are in use")
    try:
        team = Team(device, 2, watchdog)
    except unittest.SkipTest:
        return Finding(Probe.COLLECTIVES, "two processes did not get a card each")
    with contextlib.closing(team):
        finding = _finding("xccl_comm_init_rank", team.greetings)
        for callback in ("xccl_all_reduce", "xccl_broadcast"):
            finding = finding or _finding(callback, team.ask(watchdog.attempt, _SECONDS, _try, callback))
    return finding or Finding(Probe.COLLECTIVES)


def _finding(callback: str, replies: list[Reply]) -> Finding | None:
    for reply in replies:
        for problem in reply.result.problems:
            # Paddle ends the start of the ranks with a barrier, which is an all_reduce.
            problem = problem.accusing([callback, *["xccl_all_reduce"] * (callback == "xccl_comm_init_rank")])
            name = fingerprint([callback], call_hash("probe", Probe.COLLECTIVES), problem.kind or Kind.ERROR)
            problem = replace(problem, sample=problem.sample or "on two cards", fingerprint=name)
            return Finding(Probe.COLLECTIVES, problem=problem)
    absent = next((reply.skip for reply in replies if reply.skip), None)
    return Finding(Probe.COLLECTIVES, absent) if absent else None


def _try(watchdog: Watchdog, callback: str) -> Reply:
    """On each of two ranks."""
    prober, parts = (
        Prober(current(), Probe.COLLECTIVES, watchdog),
        np.arange(1, 103, dtype=np.float32).reshape(2, 3, 17),
    )
    is_sum = callback == "xccl_all_reduce"

    def act() -> np.ndarray:
        # The collective has to wait for this copy, which is still on the compute stream.
        tensor, source = prober.upload(np.zeros_like(parts[0])), prober.upload(parts[member.rank])
        tensor.copy_(source, False)
        dist.all_reduce(tensor) if is_sum else dist.broadcast(tensor, 1)
        return to_host(tensor)

    try:
        prober.check(
            [callback],
            "a sum over two cards" if is_sum else "a broadcast",
            parts.sum(0) if is_sum else parts[1],
            act,
        )
    except Failed as failure:
        problem = failure.finding.problem
        return Reply.of_problem(problem) if problem else Reply.unsupported(failure.finding.absent)
    return Reply()
