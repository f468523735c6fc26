"""The plugin's runtime: copies, streams and events, and memory."""

import contextlib
import gc

import numpy as np

from npu_tests.families.runtime import callbacks, computed, runtime_test
from op_test_base import CPUPlace, NPUPlace, OpTest, buffers, current_device, device_test

import paddle
from paddle import profiler

# One element, just off a block, and more than a staging buffer is likely to hold.
SIZES = [1, 1025, 2**20 + 3]
PROFILER_CALLBACKS = ["initialize", "prepare_tracing", "start_tracing", "stop_tracing", "collect_trace_data"]


class RuntimeTest(OpTest):
    def setUp(self):
        if current_device().is_cpu:
            self.skipTest("the CPU has no plugin runtime")

    def copy(self, tensor, place, blocking):
        copied = buffers.copy_to(tensor, place, blocking)
        if not blocking:
            for end in (tensor.place, copied.place):
                if not end.is_cpu_place():
                    paddle.device.synchronize(f"{end.custom_device_type()}:{end.custom_device_id()}")
        self.assertEqual(str(copied.place), str(place))
        return copied


class TestCopies(RuntimeTest):
    def samples_and_ways(self, make):
        for size in SIZES:
            for blocking in (True, False):
                yield make(size, low=1), blocking, f"the {'' if blocking else 'non-'}blocking copy"

    @runtime_test("memory_copy_h2d memory_copy_d2h", "float16", "float32", "int64")
    def test_to_device_and_back(self, make):
        with callbacks(self) as check:
            for values, blocking, name in self.samples_and_ways(make):
                on_card = self.copy(buffers.host_tensor(values), NPUPlace(), blocking)
                check(on_card, values, f"{name} to the device")
                # The copy has to wait for the kernel that is still writing its source.
                check(
                    self.copy(on_card + on_card, CPUPlace(), blocking),
                    2 * values,
                    f"{name} to the host",
                    exact=False,
                )

    @runtime_test("memory_copy_h2d")
    def test_blocking_copy_frees_its_source(self, make):
        values = make(SIZES[-1], low=1)
        with callbacks(self) as check:
            source = buffers.host_tensor(values)
            on_card = self.copy(source, NPUPlace(), True)
            buffers.write(source, 0, np.zeros_like(values))
            check(on_card + on_card, 2 * values, "the copy, after its source was cleared,", exact=False)

    @runtime_test("memory_copy_d2d")
    def test_within_a_card(self, make):
        with callbacks(self) as check:
            for values, blocking, name in self.samples_and_ways(make):
                source, target = computed(self, values), self.tensor(-values)
                target.copy_(source, blocking)
                source.add_(source)
                check(target, values, f"{name}, after its source was doubled,")

    @runtime_test("memory_copy_p2p", cards=2)
    def test_between_cards(self, make):
        with callbacks(self) as check:
            for values, blocking, name in self.samples_and_ways(make):
                source = computed(self, values)
                if (
                    not blocking
                ):  # Paddle queues this copy on the target's stream, which waits for no other card
                    paddle.device.synchronize()
                there = self.copy(source, NPUPlace(1), blocking)
                check(there, values, f"{name} to the second card")
                back = self.copy(there, NPUPlace(0), blocking)
                check(back + back, 2 * values, f"{name} back to the first card", exact=False)


class KeepingStream(paddle.device.Stream):
    """Dropping an event waits for it, which would hide a wait that does not."""

    def record_event(self, event=None):
        self.latest = super().record_event(event)
        return self.latest


class TestStreams(RuntimeTest):
    """A chain of kernels keeps one stream busy, so whoever does not wait for it reads an early value."""

    STEPS = 40

    def start_chain(self, make):
        """The stream, the tensor that it is still writing, and that tensor's final value."""
        values = make(2**18, dtype="int32").astype(make.dtype)
        total, step, stream = self.tensor(values), computed(self, values), KeepingStream()
        paddle.device.synchronize()
        self.operand = step  # must outlive the chain
        with paddle.device.stream_guard(stream):
            for _ in range(self.STEPS):
                total.add_(step)
        return stream, total, (self.STEPS + 1) * values

    @runtime_test("stream_wait_event")
    def test_wait_for_event(self, make):
        with callbacks(self) as check:
            stream, total, expected = self.start_chain(make)
            paddle.device.current_stream().wait_event(stream.record_event())
            check(total + total, 2 * expected, "a result read after wait_event", exact=False)

    @runtime_test("stream_wait_event")
    def test_wait_for_stream(self, make):
        """wait_stream drops its event, which makes the host wait. So a third stream relays the wait."""
        with callbacks(self) as check:
            stream, total, expected = self.start_chain(make)
            relay = KeepingStream()
            relay.wait_event(stream.record_event())
            paddle.device.current_stream().wait_stream(relay)
            check(total + total, 2 * expected, "a result read after wait_stream", exact=False)

    @runtime_test("synchronize_event query_event")
    def test_synchronize_event(self, make):
        with callbacks(self) as check:
            stream, total, expected = self.start_chain(make)
            event = stream.record_event()
            event.synchronize()
            check(np.array(event.query()), True, "query() of a synchronized event")
            check(total + total, expected * 2, "a result read after Event.synchronize", exact=False)

    @runtime_test("synchronize_stream query_stream")
    def test_synchronize_stream(self, make):
        with callbacks(self) as check:
            stream, total, expected = self.start_chain(make)
            stream.synchronize()
            check(np.array(stream.query()), True, "query() of a synchronized stream")
            check(total + total, expected * 2, "a result read after Stream.synchronize", exact=False)


@contextlib.contextmanager
def profiling(targets):
    """Stopped even if the plugin fails to start. The host's tracer is on by then, and its events would
    spoil the heap from the threads of a later test's executor.
    """
    profile = profiler.Profiler(targets=targets, on_trace_ready=lambda _: None)
    try:
        profile.start()
    except Exception:
        with contextlib.suppress(Exception):  # the plugin's half has not begun, and refuses to end
            profile.stop()
        raise
    try:
        yield
    finally:
        profile.stop()


class TestProfiler(RuntimeTest):
    @runtime_test(" ".join(f"profiler_{name}" for name in PROFILER_CALLBACKS), quick=False, cards=None)
    def test_results_stay_right_while_it_runs(self, make):
        """Paddle's profiler waits for every card, and so opens them all."""
        values, targets = make(1025), [profiler.ProfilerTarget.CPU, profiler.ProfilerTarget.CUSTOM_DEVICE]
        with callbacks(self) as check:
            for number in ("first", "second"):
                with profiling(targets):
                    result = computed(self, values)
                check(result, values, f"a result of the {number} profile")


class TestMemory(RuntimeTest):
    @runtime_test("device_memory_allocate")
    def test_failed_allocation_is_an_error(self, make):
        values = make(1025)
        with callbacks(self) as check:
            held = computed(self, values)
            try:
                paddle.empty([2**50], "uint8")
            except (MemoryError, OSError):
                refused = True
            else:
                refused = False
            check(np.array(refused), True, "whether a request for 1 PiB is refused")
            check(held + computed(self, values), 2 * values, "a sum after the failed allocation", exact=False)

    @runtime_test("device_memory_set")
    def test_set_changes_only_its_bytes(self, make):
        with callbacks(self) as check:
            for size in SIZES:
                values = make(size + 2, low=1)
                tensor = computed(self, values)
                paddle.device.synchronize()
                buffers.set_bytes(tensor, 3, 3 + size, 0x3C)
                paddle.device.synchronize()
                values.view(np.uint8)[3 : 3 + size] = 0x3C
                check(tensor, values, f"a tensor in which {size} bytes were set")

    @runtime_test("device_memory_stats")
    def test_statistics_have_room_for_a_tensor(self, make):
        values = make(SIZES[-1])
        with callbacks(self) as check:
            held, (total, free) = computed(self, values), buffers.memory_of_card()
            if not (total or free):
                self.skipTest("the plugin's runtime has no device_memory_stats")
            check(
                np.array(free <= total >= values.nbytes), True, f"whether {free} free of {total} bytes can be"
            )
            check(held, values, "the tensor")

    def assert_no_growth(self, step):
        """Only memory from Paddle's allocator is counted: a plugin cannot be asked about its own."""

        def held_after(calls):
            with self.on_device():
                for _ in range(calls):
                    step()
                paddle.device.synchronize()
            gc.collect(1)
            return buffers.allocated_bytes(current_device().cards[0])

        # Caches fill in the first calls, and may be trimmed at any time. A leak grows in every round.
        held = [held_after(20) for _ in range(3)]
        growth = max(min(np.diff(held)), 0)
        self.assert_close(
            np.array(growth), np.array(0), "the growth of device memory, in bytes per 20 calls,"
        )

    @device_test(["add"])
    def test_no_growth_over_copies_and_sums(self, make):
        values = make(1025)
        self.assert_no_growth(lambda: computed(self, values).cpu())

    @device_test(["matmul", "matmul_grad"])
    def test_no_growth_over_backward_passes(self, make):
        x, y = (self.tensor(make(33, 33), requires_grad=True) for _ in range(2))
        upstream = self.tensor(make(33, 33))
        self.assert_no_growth(lambda: paddle.grad(x @ y, [x, y], upstream))
