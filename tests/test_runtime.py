"""Each test of the runtime catches a fault in the callback that it is about."""

import os
import subprocess
import sys
from unittest import mock

import pytest
from runner_support import run_on_sim

from npu_tests import test_runtime as suite


@pytest.mark.parametrize(
    ("test_class", "method", "fault"),
    [
        ("TestCopies", "test_to_device_and_back_float16", "memory_copy_h2d:last_element"),
        ("TestCopies", "test_to_device_and_back_int64", "memory_copy_d2h:last_element"),
        ("TestCopies", "test_blocking_copy_frees_its_source_float32", "memory_copy_h2d:zeros"),
        ("TestCopies", "test_within_a_card_float32", "memory_copy_d2d:last_element"),
        ("TestCopies", "test_between_cards_float32", "memory_copy_p2p:last_element"),
        ("TestStreams", "test_wait_for_event_float32", "stream_wait_event:no_wait"),
        ("TestStreams", "test_wait_for_stream_float32", "stream_wait_event:no_wait"),
        ("TestStreams", "test_synchronize_event_float32", "synchronize_event:no_wait"),
        ("TestStreams", "test_synchronize_event_float32", "query_event:error"),
        ("TestStreams", "test_synchronize_stream_float32", "query_stream:error"),
        ("TestMemory", "test_set_changes_only_its_bytes_float32", "device_memory_set:last_element"),
        ("TestMemory", "test_statistics_have_room_for_a_tensor_float32", "device_memory_stats:zeros"),
        ("TestMemory", "test_no_growth_over_copies_and_sums_float32", "add:leak"),
        ("TestMemory", "test_no_growth_over_backward_passes_float32", "matmul_grad:leak"),
    ],
)
def test_fault_is_caught_and_blamed(verdict, test_class, method, fault):
    honest = verdict(getattr(suite, test_class), method)
    assert (honest.status, honest.result.samples > 0) == ("pass", True), honest.message
    faulty = verdict(getattr(suite, test_class), method, fault)
    assert faulty.status == "fail", faulty.message
    assert fault.partition(":")[0] in faulty.named


def test_wrong_kernel_is_not_blamed_on_the_runtime(verdict):
    assert verdict(suite.TestCopies, "test_between_cards_float32", "add:garbage").result.blamed == ["add"]


@pytest.mark.parametrize("callback", ["reduce", "reduce_scatter", "all_to_all", "send"])
def test_a_collective_that_does_not_wait_for_its_operand_is_blamed_alone(tmp_path, callback):
    test = f"TestCollectives::test_{callback.replace('send', 'send_and_receive')}_float32"
    fault = f"xccl_{callback}:unordered"
    run = run_on_sim(tmp_path, f"npu_tests/test_collectives.py::{test}", NPU_SIM_FAULT=fault)
    assert (run.status, run.blamed) == (1, {f"xccl_{callback}"}), run.stdout


def test_an_impossible_allocation_that_is_granted_is_caught():
    """In a process of its own, whose memory pool the fault spoils."""
    test = "npu_tests.test_runtime.TestMemory.test_failed_allocation_is_an_error_float32"
    environment = os.environ | {"NPU_TEST_DEVICE": "sim", "NPU_SIM_FAULT": "device_memory_allocate:overrun"}
    run = subprocess.run(
        [sys.executable, "-m", "unittest", test], env=environment, capture_output=True, text=True
    )
    assert run.returncode and "whether a request for 1 PiB is refused is wrong" in run.stderr


def test_a_profiler_that_fails_to_start_is_blamed(tmp_path):
    """In a process of its own, in which Paddle's profiler can then never start again."""
    test = "npu_tests/test_runtime.py::TestProfiler"
    run = run_on_sim(tmp_path, test, NPU_SIM_FAULT="profiler_start_tracing:error")
    (result,) = run.results.values()
    assert run.status == 1 and "profiler_start_tracing" in result.get("blamed", []) + result.get(
        "suspects", []
    )


def test_a_profiler_that_fails_to_start_is_stopped():
    """Else the host's tracer stays on, and a later program's threads spoil the heap."""
    with mock.patch.object(suite.profiler, "Profiler") as profiler:
        profiler().start.side_effect = OSError("no tracer")
        with pytest.raises(OSError, match="no tracer"), suite.profiling([]):
            pass
    profiler().stop.assert_called_once()
