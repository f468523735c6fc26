"""Work on the simulated NPU is invisible until something waits for it, and each missing wait can be shown.

A recipe returns whether it saw the right bytes. It needs no kernel, and is right on any honest card.
"""

import os

import numpy as np
import pytest
from test_sim_imitation import PROCESS_GROUP, RANK_0, run

from op_test_base.core.errors import SetupError
from op_test_base.sim import control, faults

import paddle
from paddle.device import Stream, stream_guard, synchronize

pytestmark = pytest.mark.usefixtures("on_the_npu")
CARD, HOST = paddle.CustomPlace("npu", 0), paddle.CPUPlace()
OLD, NEW = np.zeros(64, "float32"), np.ones(64, "float32")


def on(place, values):
    return paddle.to_tensor(values, place=place)


def finish(*streams):
    """Waits in two ways, so that no single fault makes a recipe read too early by accident."""
    for stream in (*streams, paddle.device.current_stream()):
        stream.synchronize()
    synchronize()


def holds(tensor, values):
    return np.array_equal(tensor.numpy(), values)


def copied_after(wait):
    """One stream overwrites a tensor. After `wait(stream, event)`, the current stream copies it."""
    source, shared, seen, stream = on(CARD, NEW), on(CARD, OLD), on(CARD, OLD), Stream()
    finish()
    with stream_guard(stream):
        shared.copy_(source, False)
    event = stream.record_event()  # kept alive, because dropping an event waits for it
    wait(stream, event)
    seen.copy_(shared, False)
    finish(stream)
    return holds(seen, NEW)


def until(ready):
    while not ready():
        pass


def wait_in_every_way(_, event):
    paddle.device.current_stream().wait_event(event)
    event.synchronize()
    until(event.query)


def source_is_free_after_the_copy(blocking):
    source = on(HOST, NEW)
    copy = source._copy_to(CARD, blocking)
    source.get_tensor().set(OLD, HOST)
    finish()
    return holds(copy, NEW)


def two_copies_in_flight():
    sources = on(HOST, NEW), on(HOST, OLD)
    copies = [source._copy_to(CARD, False) for source in sources]
    finish()
    return holds(copies[0], NEW)


def copy_to_the_host_follows_its_stream():
    host, source = on(HOST, NEW), on(CARD, OLD)
    finish()
    source.copy_(host, False)
    copy = source._copy_to(HOST, False)
    finish()
    return holds(copy, NEW)


def copy_on_a_card_follows_its_stream():
    host, source, copy = on(HOST, NEW), on(CARD, OLD), on(CARD, OLD)
    finish()
    source.copy_(host, False)
    copy.copy_(source, False)
    finish()
    return holds(copy, NEW)


RECIPES = {
    "stream_wait_event:no_wait": lambda: copied_after(
        lambda _, e: paddle.device.current_stream().wait_event(e)
    ),
    "synchronize_stream:no_wait": lambda: copied_after(lambda stream, _: stream.synchronize()),
    "synchronize_event:no_wait": lambda: copied_after(lambda _, event: event.synchronize()),
    "synchronize_device:no_wait": lambda: copied_after(lambda *_: synchronize()),
    "query_event:always_ready": lambda: copied_after(lambda _, event: until(event.query)),
    "query_stream:always_ready": lambda: copied_after(lambda stream, _: until(stream.query)),
    "record_event:no_record": lambda: copied_after(wait_in_every_way),
    "memory_copy_h2d:late_read": lambda: source_is_free_after_the_copy(blocking=True),
    "async_memory_copy_h2d:late_read": lambda: source_is_free_after_the_copy(blocking=False),
    "async_memory_copy_h2d:scratch_freed": two_copies_in_flight,
    "async_memory_copy_d2h:unordered": copy_to_the_host_follows_its_stream,
    "async_memory_copy_d2d:unordered": copy_on_a_card_follows_its_stream,
}
# Other recipes that cannot do without the faulty callback. Of those that go wrong, blame the key.
ALSO_WRONG = {
    "record_event:no_record": [
        "stream_wait_event:no_wait",
        "synchronize_event:no_wait",
        "query_event:always_ready",
    ],
    "memory_copy_h2d:late_read": ["async_memory_copy_h2d:late_read"],
    "async_memory_copy_d2d:unordered": ["stream_wait_event:no_wait"],
}


def wrong_recipes():
    with control.trace() as calls:
        wrong = {name for name, recipe in RECIPES.items() if not recipe()}
    assert not calls
    return wrong


def test_every_recipe_is_right_on_the_sound_device():
    assert wrong_recipes() == set()


@pytest.mark.parametrize("fault", RECIPES)
def test_a_fault_shows_in_its_own_recipe(fault):
    with control.planted(fault):
        assert wrong_recipes() == {fault, *ALSO_WRONG.get(fault, ())}


COLLECTIVES = {
    "xccl_all_reduce": "group.all_reduce(x, SUM, True); out = x",
    "xccl_reduce": "group.reduce(x, 0, SUM, True); out = x",
    "xccl_reduce_scatter": "group.reduce_scatter_tensor(out, x, SUM, True)",
    "xccl_all_gather": "group.all_gather_into_tensor(out, x, True)",
}


def test_a_collective_follows_the_compute_stream(tmp_path):
    code = (
        PROCESS_GROUP
        + f"""
def recipe(collective):
    host, x, out = ones(4).cpu(), paddle.zeros([4]), paddle.zeros([4])
    paddle.device.synchronize()
    x.copy_(host, False)
    names = dict(group=group, SUM=SUM, x=x, out=out)
    exec(collective, names)
    paddle.device.synchronize()
    return names["out"].tolist() == [1] * 4

for fault in ["", *(f"{{name}}:unordered" for name in {list(COLLECTIVES)})]:
    with control.planted(fault):
        show(*(name for name, collective in {COLLECTIVES}.items() if not recipe(collective)))
"""
    )
    done = run(code, tmp_path, **RANK_0)
    assert done.shown == [[], *([name] for name in COLLECTIVES)], done.stderr


def test_every_missing_wait_can_be_planted_and_only_in_its_callbacks():
    for name, fault in faults.FAULTS.items():
        for callback in fault.callbacks:
            with control.planted(f"{callback}:{name}"):
                pass
    with (
        pytest.raises(SetupError, match="not for abs, but for record_event"),
        control.planted("abs:no_record"),
    ):
        pass


def test_another_stream_sees_old_bytes_until_it_waits():
    x, stream = on(CARD, OLD), Stream()
    with stream_guard(stream):
        x.exp_()
        fresh = x + x
    assert holds(x, OLD) and holds(x + x, OLD) and np.isnan(fresh.numpy()).all()
    paddle.device.current_stream().wait_event(event := stream.record_event())
    assert holds(x + fresh, 3 * NEW) and event.query()


def test_an_event_covers_only_the_work_before_it_and_passes_on_what_its_stream_waited_for():
    x, step, first, second = on(CARD, OLD), on(CARD, NEW), Stream(), Stream()
    with stream_guard(first):
        x.add_(step)
        early = first.record_event()
        x.add_(step)
    second.wait_event(early)
    relayed = second.record_event()
    relayed.synchronize()
    assert holds(x, NEW) and holds(x[8:].abs(), NEW[8:])
    assert [first.query(), first.query()] == [False, True] and holds(x, 2 * NEW)


def test_a_queue_that_nobody_waits_for_does_not_grow_without_end():
    x, step, stream = on(CARD, OLD), on(CARD, NEW), Stream()
    with stream_guard(stream):
        for _ in range(1030):
            x.add_(step)
    assert holds(x, 6 * NEW)


def test_a_forked_child_has_the_pending_work_and_can_wait_for_it():
    x, stream = on(CARD, OLD), Stream()
    with stream_guard(stream):
        x.exp_()
    if not (child := os.fork()):
        right = False
        try:
            right = holds(x, OLD) and not stream.synchronize() and holds(x, NEW)
        finally:
            os._exit(not right)
    assert os.waitpid(child, 0)[1] == 0 and holds(x, OLD)


def test_a_needless_wait_finishes_the_work_of_other_streams():
    x, stream = on(CARD, OLD), Stream()
    with stream_guard(stream):
        x.exp_()
    with control.planted("abs:needless_wait"):
        on(CARD, OLD).abs()
    assert holds(x, NEW)


def test_a_delayed_kernel_returns_while_the_device_stays_busy(tmp_path):
    code = """
import os
ones(1).abs()
show([paddle.device.current_stream().query() for _ in range(3)])
os._exit(0)
"""
    assert run(code, tmp_path, NPU_SIM_FAULT="abs:delay=999999999").shown == [[[False] * 3]]


@pytest.mark.parametrize("setting", [{"NPU_SIM_ASYNC": "0"}, {"NPU_SIM_WITHOUT": "synchronize_stream"}])
def test_a_synchronous_device_needs_no_wait(tmp_path, setting):
    code = """
stream = paddle.device.Stream()
with paddle.device.stream_guard(stream):
    x = ones(1) + ones(1)
show(x.item())
control.planted("record_event:no_record").__enter__()
"""
    done = run(code, tmp_path, **setting)
    assert done.shown == [[2]] and "needs a device that works asynchronously" in done.stderr, done.stderr
