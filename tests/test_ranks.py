"""RankTest brings back any rank's failure and leaves no process; its tests catch wrong collectives."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from npu_tests import test_collective_kernels, test_collectives, test_data_parallel
from op_test_base import RankTest, device_test
from op_test_base.backend import current, internals
from op_test_base.core import settings
from op_test_base.sim import settings as sim_settings

import paddle.distributed as dist


class Bodies(RankTest):
    __test__ = False

    def total(self):
        with self.on_device():
            tensor = self.tensor(np.array([self.rank + 0.5], "float32"))
            tensor = tensor + tensor
            dist.all_reduce(tensor)
        return tensor

    @device_test(["add"])
    def test_right(self, make):
        self.assert_close(self.total(), [4.0])
        self.assertEqual(str(self.total().place), f"Place(npu:{1 - self.rank})")

    @device_test(["add"])
    def test_wrong_on_one_rank(self, make):
        self.assert_close(self.total(), [4.0 + self.rank])
        self.total()

    @device_test(["add"])
    def test_idle_on_one_rank(self, make):
        if self.rank == 0:
            with self.on_device():
                ones = self.tensor(np.ones(1, "float32"))
                self.assert_close(ones + ones, np.full(1, 2.0))

    @device_test(["add", "sparse_attention"])
    def test_missing_kernel(self, make):
        self.total()

    def test_dies(self):
        if self.rank == 1:
            os.abort()
        dist.barrier()

    def test_hangs(self):
        Path(os.environ["MARKS"], str(os.getpid())).touch()
        time.sleep(600 * self.rank)


@pytest.fixture
def run(verdict):
    used = set()
    yield lambda test_class, method: used.add(test_class) or verdict(test_class, method)
    for test_class in used:
        test_class.doClassCleanups()
    assert rank_processes() == []


def rank_processes():
    return [
        rank for server in psutil.Process().children() for rank in server.children() if is_alive(rank.pid)
    ]


def test_outcomes_come_back_from_shared_ranks(run, monkeypatch):
    monkeypatch.setenv(settings.DEVICE, "sim:1,0")
    right = run(Bodies, "test_right_float32")
    assert (right.status, right.result.kernels, right.result.samples) == ("pass", ["add"], 2), right.message
    ranks = rank_processes()
    assert len(ranks) == 2
    sockets = [held for process in [psutil.Process(), *ranks] for held in process.net_connections()]
    assert {address.ip for held in sockets for address in (held.laddr, held.raddr) if address} == {
        "127.0.0.1"
    }

    wrong = run(Bodies, "test_wrong_on_one_rank_float32")
    assert wrong.status == "fail"
    assert "add on sim, float32, dygraph: rank 1: " in wrong.message and "rank 0" not in wrong.message
    assert wrong.result.mismatch.worst[0]["expected"] == "5.0"
    assert rank_processes() == ranks

    died = run(Bodies, "test_dies")
    assert died.status == "fail"
    assert "rank 1: the process was killed by SIGABRT" in died.message and "in test_dies" in died.message
    assert "rank 0" not in died.message
    assert rank_processes() == []

    idle = run(Bodies, "test_idle_on_one_rank_float32")
    assert idle.status == "fail"
    assert "rank 1:" in idle.message and "This test proves nothing" in idle.message


def test_hang_fails_within_the_timeout(run, monkeypatch, tmp_path):
    monkeypatch.setenv("MARKS", str(tmp_path))
    assert run(Bodies, "test_missing_kernel_float32").status == "unsupported"
    monkeypatch.setattr(Bodies, "timeout", 3)
    hung = run(Bodies, "test_hangs")
    assert hung.status == "fail"
    assert "1: did not answer in 3 s" in hung.message
    assert rank_processes() == []


@pytest.mark.parametrize("device", ["cpu", "sim:1"])
def test_too_few_cards_is_a_skip(run, monkeypatch, device):
    monkeypatch.setenv(settings.DEVICE, device)
    test = run(Bodies, "test_right_float32")
    assert test.status == "skipped" and test.message.startswith("needs 2 cards")


def test_ranks_die_with_a_killed_parent(tmp_path):
    environment = {settings.DEVICE: "sim", "MARKS": str(tmp_path / "marks"), "TMPDIR": str(tmp_path)}
    (tmp_path / "marks").mkdir()
    script = "from op_test_base import RankTest; import test_ranks; test_ranks.Bodies('test_hangs').debug()"
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, env=os.environ | environment
    ) as parent:
        while len(marks := list((tmp_path / "marks").iterdir())) < 2:
            assert parent.poll() is None
            time.sleep(0.1)
        parent.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 30
    while any(is_alive(int(mark.name)) for mark in marks):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_caught(run, monkeypatch, test_class, faults):
    """All the faults are planted at once, to save starting ranks: each test has to name its own."""
    monkeypatch.setenv(sim_settings.FAULT, ",".join(set(faults.values())))
    for name, fault in faults.items():
        test = run(test_class, f"test_{name}_float32")
        assert test.status == "fail" and "is wrong in" in test.message, (name, test.message)
        assert fault.partition(":")[0] in test.named, test.message


def test_wrong_collectives_are_caught(run, monkeypatch):
    callbacks = {
        name: name
        for name in ("all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "all_to_all")
    }
    callbacks |= {
        "all_to_all_uneven": "all_to_all",
        "send_and_receive": "recv",
        "grouped_sends_and_receives": "recv",
        "new_groups_beside_the_first": "all_reduce",
        "asynchronous_calls_keep_their_order": "all_reduce",
        "broadcast_of_lazy_parameters": "broadcast",
    }
    faults = {name: f"xccl_{callback}:last_element" for name, callback in callbacks.items()}
    assert_caught(run, monkeypatch, test_collectives.TestCollectives, faults)


def test_wrong_collective_kernels_are_caught(run, monkeypatch):
    kernels = """all_reduce mp_allreduce_sum reduce reduce_scatter all_gather partial_allgather all_to_all
        broadcast c_scatter c_concat global_scatter global_gather c_softmax_with_cross_entropy
        margin_cross_entropy"""
    forward = {name: f"{name}:last_element" for name in kernels.split()}
    forward |= {"p_recv": "p_recv:last_element", "partial_recv": "partial_recv:zeros"}
    others = {
        "margin_cross_entropy": "margin_cross_entropy_grad:scaled",
        "p_send": "p_send:tf32",
        "partial_send": "partial_send:tf32",
    }
    for faults in (forward, others):
        assert_caught(run, monkeypatch, test_collective_kernels.TestCollectiveKernels, faults)
        test_collective_kernels.TestCollectiveKernels.doClassCleanups()


class EachAlone(test_collective_kernels.TestCollectiveKernels):
    __test__ = False

    @property
    def ring_id(self):
        internals.runtime.open_ring(ring := 5000 + self.rank, current().place, 0, 1)
        return ring


def test_a_barrier_that_does_not_wait_is_caught(run):
    test = run(EachAlone, "test_barrier_int32")
    assert test.status == "fail" and "whether it waited" in test.message, test.message


def test_wrong_kernels_and_gradient_sums_are_caught(run, monkeypatch):
    faults = {
        "sync_batch_norm_training": "sync_batch_norm:scaled:output0",
        "sync_batch_norm_inference": "sync_batch_norm:scaled:output0",
        "sync_batch_norm_grad": "sync_batch_norm_grad:scaled:output0",
        "sharded_and_replicated_sum": "add:last_element",
    }
    assert_caught(run, monkeypatch, test_data_parallel.TestSeveralCards, faults)
    test_data_parallel.TestSeveralCards.doClassCleanups()
    assert_caught(
        run, monkeypatch, test_data_parallel.TestSeveralCards, {"sharded_matmul": "xccl_all_reduce:zeros"}
    )
    assert run(test_data_parallel.TestSeveralCards, "test_data_parallel_training_float32").status == "fail"
