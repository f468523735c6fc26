"""The settings and faults with which the simulated NPU imitates a real plugin. Each needs a fresh process."""

import json
import signal

import pytest
from test_sim_setup import python

PRELUDE = """
import ctypes, json, socket, struct
import numpy as np
from op_test_base import OpTest
from op_test_base.sim import control
import paddle
paddle.set_device("npu:0")
paddle.disable_signal_handler()
def ones(*shape): return paddle.to_tensor(np.ones(shape, "float32"))
def show(*values): print(json.dumps(values), flush=True)
"""


PROCESS_GROUP = """
with socket.create_server(("127.0.0.1", 0)) as server:
    port = server.getsockname()[1]
store = paddle.base.core.TCPStore("127.0.0.1", port, True, 1)
group, SUM = paddle.base.core.ProcessGroupCustom.create(store, "npu", 0, 1, 0), paddle.base.core.ReduceOp.SUM
"""
RANK_0 = {"PADDLE_TRAINER_ID": "0", "PADDLE_TRAINERS_NUM": "1"}


def run(code, folder, **variables):
    done = python("-c", PRELUDE + code, cwd=folder, **variables)
    done.shown = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[")]
    return done


def test_a_young_plugin_has_few_kernels_and_takes_more_faults(tmp_path):
    code = """
offered = control.kernels()
show(len(offered), "contiguous" in offered, "strided_copy" in offered)
show((ones(1) + ones(1)).item(), ones(1).exp().item(), (ones(0) * ones(0)).shape)
with control.planted("tanh:zeros"):
    show(ones(1).tanh().item())
    ones(0) + ones(0)
"""
    done = run(
        code,
        tmp_path,
        NPU_SIM_PROFILE="young",
        NPU_SIM_FAULT="exp:zeros,multiply:scaled",
        NPU_SIM_WITHOUT="maximum",
    )
    assert done.shown == [[51, False, False], [2, 0, [0]], [0]], done.stderr
    assert done.returncode == -signal.SIGSEGV


def test_a_crash_in_another_thread_ends_the_process(tmp_path):
    code = "import faulthandler; faulthandler.enable(); show(1); ones(1).abs()"
    done = run(code, tmp_path, NPU_SIM_FAULT="abs:thread_crash")
    assert (done.shown, done.returncode) == ([[1]], -signal.SIGSEGV)
    assert "Current thread" not in done.stderr and "Thread 0x" in done.stderr


def test_globs_drop_kernels_and_callbacks(tmp_path):
    code = """
show([name for name in control.kernels() if name.startswith("softmax")])
group.all_reduce(ones(2), SUM, True)
"""
    done = run(PROCESS_GROUP + code, tmp_path, NPU_SIM_WITHOUT="softmax*, xccl_*", **RANK_0)
    assert done.shown == [[[]]] and "is not implemented on npu device" in done.stderr, done.stderr


@pytest.mark.parametrize("name", ["xcl_*", "set_device"])
def test_what_cannot_be_dropped_is_refused(tmp_path, name):
    done = run("", tmp_path, NPU_SIM_WITHOUT=name)
    assert done.returncode == 2 and f"NPU_SIM_WITHOUT names {name}" in done.stderr


def test_the_smallest_chunk_and_the_padding_reach_the_allocator(tmp_path):
    code = """
held = []
for size in (1, 2048):
    held.append(ones(size))
    show(paddle.base.core.device_memory_stat_current_value("Allocated", 0))
"""
    done = run(code, tmp_path, NPU_SIM_MIN_CHUNK="8192", NPU_SIM_PADDING="32")
    assert done.shown == [[8192], [8192 + 16384]], done.stderr


def test_the_versions_reach_paddle(tmp_path):
    """Python has no way to ask, so this calls phi::DeviceManager with the bytes of Place(npu:0)."""
    code = """
phi, place = ctypes.CDLL("libphi_core.so"), struct.pack("bbN", 0, 9, 1)
for name in ("16GetDriverVersion", "17GetRuntimeVersion"):
    if function := getattr(phi, f"_ZN3phi13DeviceManager{name}ERKNS_5PlaceE", None):
        show(function(place))
"""
    done = run(code, tmp_path, NPU_SIM_DRIVER_VERSION="2310")
    if not done.shown and not done.returncode:
        pytest.skip("this Paddle never asks for the versions")
    assert done.shown == [[2310], [1000]], done.stderr


def test_as_strided_for_all_layouts_is_a_view_of_a_copy(tmp_path):
    code = """
show(any("STRIDED" not in key for key in paddle.base.core._get_all_register_op_kernels("phi")["as_strided"]))
paddle.set_flags({"FLAGS_use_stride_kernel": False})
x = paddle.to_tensor([1.0, 2.0, 3.0, 4.0])
out = paddle.as_strided(x, [2], [1], 4)
show(out.tolist(), out._is_shared_buffer_with(x))
"""
    done = run(code, tmp_path, NPU_SIM_AS_STRIDED="ALL_LAYOUT")
    assert done.shown == [[True], [[2, 3], False]], done.stderr
