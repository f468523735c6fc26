"""Each fault does what its name says, and strikes only under its trigger."""

from pathlib import Path

import numpy as np
import pytest

from op_test_base.core.errors import SetupError
from op_test_base.sim import control, faults

import paddle
from paddle import _C_ops

NAN, INF = float("nan"), float("inf")
pytestmark = pytest.mark.usefixtures("on_the_npu")


def t(values, dtype="float32"):
    return paddle.to_tensor(np.array(values, dtype))


def gradient(function, x, upstream):
    x.stop_gradient = False
    return paddle.grad(function(x), x, t(upstream))[0]


def twice(function, first, second):
    function(first)
    return function(second)


def input_after(function):
    x = t([4, 4])
    function(x)
    return x


def shares_memory(function):
    x = t([1, 2])
    return t(function(x).data_ptr() == x.data_ptr(), "bool")


def draws_agree(reseed):
    paddle.seed(1)
    first = paddle.rand([4])
    if reseed:
        paddle.seed(1)
    return (first == paddle.rand([4])).all()


def normalised(row, epsilon):
    return paddle.nn.functional.layer_norm(t([row]), [2], epsilon=epsilon)[0].round()


def seeded_mean():
    paddle.seed(1)
    return (paddle.rand([20000]).mean() * 25).floor()


# fault: call, the right result, the faulty one
CASES = {
    "abs:zeros": (lambda: t([4, -2]).abs(), [4, 2], [0, 0]),
    "abs:scaled": (lambda: t([500]).abs(), [500], [501]),
    "abs:garbage": (lambda: t([4, 6]).abs(), [4, 6], [1, 2]),
    "abs:last_element": (lambda: t([4, 4]).abs(), [4, 4], [4, 1]),
    "exp:tail_unwritten": (lambda: paddle.zeros([18]).exp_()[15:], [1, 1, 1], [1, 0, 0]),
    "scale:attribute=1/0": (lambda: paddle.scale(t([1]), 2, 3), [5], [2]),
    "increment:attribute=0/inverted": (lambda: paddle.increment(t([0]), 0.25), [0.25], [0.75]),
    "cumsum:negative_axis=0": (lambda: t([4]).cumsum(0) + t([4]).cumsum(-1), [8], [5]),
    "max:no_axes=0": (lambda: _C_ops.max(t([4]), [0], False) + _C_ops.max(t([4]), [], False), 8, 5),
    "abs:high_rank": (lambda: (t([[[[4]]]]).abs() + t([[[[[4]]]]]).abs()).sum(), 8, 5),
    "abs:first_batch": (lambda: t([[1], [2]]).abs(), [[1], [2]], [[1], [1]]),
    "multiply:broadcast_x": (lambda: t([2]) * t([2, 2]) + t([2, 2]) * t([3]), [10, 10], [7, 7]),
    "multiply:broadcast_y": (lambda: t([2]) * t([2, 2]) + t([2, 2]) * t([3]), [10, 10], [6, 6]),
    "add_grad:unsummed": (lambda: gradient(lambda x: x + t([0, 0]), t([1]), [1, 3]), [4], [2]),
    "abs:zero_rank": (lambda: t(4).abs() + t([4]).abs(), [8], [5]),
    "stack:list_of_one": (lambda: paddle.stack([t(4)]) + paddle.stack([t(4), t(4)]), [8, 8], [5, 5]),
    "abs:offset_ignored": (lambda: t([1, 2, 3])[1:].abs(), [2, 3], [1, 2]),
    "contiguous:strides_ignored": (lambda: t([1, 2, 3])[::2].abs(), [1, 3], [1, 2]),
    "abs:input_overwritten": (lambda: input_after(paddle.abs), [4, 4], [1, 4]),
    "assign:output_aliased": (lambda: shares_memory(paddle.assign), False, True),
    "abs:in_place": (lambda: t([4]).abs() + t([4]).abs_(), [8], [5]),
    "multiply_grad:lone_gradient": (lambda: gradient(lambda x: x * t([4]), t([1]), [1]), [4], [1]),
    "abs:nan_lost": (lambda: t([NAN, 1]).abs(), [NAN, 1], [0, 1]),
    "abs:infinity": (lambda: t([INF, 4]).abs() + t([4]).abs(), [INF, 8], [5, 5]),
    "flip:zero_unsigned": (lambda: t([-0.0]).flip(0).reciprocal(), [-INF], [INF]),
    "flip:flush_denormals": (lambda: t([2**-130, 2**-126]).flip(0), [2**-126, 2**-130], [2**-126, 0]),
    "less_equal:hidden_epsilon": (lambda: t([1e-9, 1]) <= t([0, 0]), [False, False], [True, False]),
    "abs:nan_between=-3/2e0": (lambda: t([-4, -3, 2, 3]).abs(), [4, 3, 2, 3], [4, NAN, NAN, 3]),
    "abs:through_one": (lambda: t([2**-30, 2]).abs(), [2**-30, 2], [0, 2]),
    "abs:coarse_angle=100": (lambda: t([99, 32 * np.pi]).abs().round(), [99, 101], [99, 0]),
    "argmax:from_zero": (lambda: t([-2, -1]).argmax(), 1, 0),
    "abs:through_float=8": (lambda: t([255, 257], "int32").abs(), [255, 257], [255, 256]),
    "layer_norm:one_pass_variance": (lambda: normalised([8191, 8193], 2**-20), [-1, 1], [-1024, 1024]),
    "layer_norm:small_variance_lost": (lambda: normalised([-(2**-11), 2**-11], 2**-30), [-1, 1], [-16, 16]),
    "abs:through_int32": (lambda: t([2**32 + 1], "int64").abs(), [2**32 + 1], [1]),
    "abs:through_float32": (lambda: t([1 + 2**-30], "float64").abs(), [1 + 2**-30], [1]),
    "matmul:tf32": (
        lambda: t([[1 + 2**-10, 1 + 2**-12]]) @ t([[1], [1]]),
        [[2 + 5 * 2**-12]],
        [[2 + 2**-10]],
    ),
    "sum:half_accumulator": (lambda: paddle.ones([2, 4096], "float16").sum(1), [4096] * 2, [2048] * 2),
    "cumsum:half_accumulator": (lambda: paddle.ones([4096], "float16").cumsum()[-1], 4096, 2048),
    "matmul:half_accumulator": (
        lambda: t([[2048, 1, 1]], "float16") @ paddle.ones([3, 1], "float16"),
        [[2050]],
        [[2048]],
    ),
    "floor_divide:truncated_division": (lambda: t([-7, 7], "int32") // t([2], "int32"), [-4, 3], [-3, 3]),
    "remainder:truncated_division": (lambda: t([-7, 7], "int32") % t([2], "int32"), [1, 1], [-1, 1]),
    "index_select_grad:repeats_lost": (
        lambda: gradient(lambda x: x.index_select(t([0, 0, 1], "int64")), t([0, 0]), [3, 3, 5]),
        [6, 5],
        [3, 5],
    ),
    "argmax:ties": (lambda: (paddle.ones([32, 2]).argmax(1) == 0).all(), True, False),
    "abs_grad:upstream_ignored": (lambda: gradient(paddle.abs, t([1, -1]), [2, 4]), [2, -4], [1, -1]),
    "abs_grad:upstream_permuted": (lambda: gradient(paddle.abs, t([1, -1]), [2, 4]), [2, -4], [4, -2]),
    "abs_grad:upstream_averaged": (lambda: gradient(paddle.abs, t([1, -1]), [2, 4]), [2, -4], [3, -3]),
    "abs:stale_result": (lambda: twice(paddle.abs, t([1]), t([2])), [2], [1]),
    "scale:stale_attributes": (lambda: twice(t([1]).scale, 2, 3), [3], [2]),
    "abs:uncleared": (lambda: t([4]).abs_(), [4], [8]),
    "abs:race": (lambda: paddle.concat([t([4]).abs() for _ in range(3)]), [4, 4, 4], [4, 4, 1]),
    "abs:index16": (lambda: paddle.ones([2**15 + 1]).abs()[-2:], [1, 1], [1, 0]),
    "uniform:biased": (seeded_mean, 12, 13),
    "uniform:seed_ignored": (lambda: draws_agree(reseed=True), True, False),
    "uniform:same_numbers": (lambda: draws_agree(reseed=False), False, True),
    "abs:wrong_dtype": (lambda: t(t([1]).abs().element_size()), 4, 8),
    "abs:wrong_shape": (lambda: t([1]).abs(), [1], [[1]]),
    # Triggers: the first term does not meet it, the second does.
    "abs:zeros:float64": (lambda: t([1]).abs() + t([2], "float64").abs().astype("float32"), [3], [1]),
    "abs:zeros:rank4": (lambda: t([[[1]]]).abs().sum() + t([[[[2]]]]).abs().sum(), 3, 1),
    "abs:zeros:ragged": (lambda: t([1] * 32).abs()[0] + t([2] * 33).abs()[0], 3, 1),
    "abs:zeros:large": (lambda: t([1] * 1024).abs()[0] + t([2] * 1025).abs()[0], 3, 1),
    "abs:zeros:second": (lambda: t([1]).abs() + t([2]).abs(), [3], [1]),
    "abs:zeros:first": (lambda: t([2]).abs() + t([1]).abs(), [3], [1]),
    "abs:zeros:nan": (lambda: t([1, INF]).abs()[0] + t([2, NAN]).abs()[0], 3, 1),
    "abs:zeros:negative": (lambda: t([1]).abs() + t([-2]).abs(), [3], [1]),
    "topk:zeros:output1": (lambda: sum(part.astype("float32") for part in t([0, 0, 1]).topk(1)), [3], [1]),
}


@pytest.mark.parametrize("fault", CASES)
def test_fault(fault):
    call, right, wrong = CASES[fault]
    with control.planted(fault):
        np.testing.assert_equal(call().tolist(), wrong)
    np.testing.assert_equal(call().tolist(), right)


def ones(*shape):
    return t(np.ones(shape))


def squared():
    x = ones(2)
    return x * x


def batch_norm():
    return paddle.nn.functional.batch_norm(ones(2, 3), ones(3), ones(3), training=True)


# kernel:trigger, a call that does not meet it, and one that does
TRIGGERS = [
    ("abs:empty", lambda: ones(2).abs(), lambda: ones(2, 0).abs()),
    (
        "concat:empty",
        lambda: _C_ops.concat([ones(2), ones(1)], 0),
        lambda: _C_ops.concat([ones(2), ones(0)], 0),
    ),
    ("nonzero:empty", lambda: t([0, 1]).nonzero(), lambda: t([0, 0]).nonzero()),
    ("batch_norm:empty", batch_norm, None),
    ("batch_norm:zero_rank", batch_norm, None),
    ("add:zero_rank", lambda: ones(2) + ones(1), lambda: ones(2) + ones()),
    ("sum:zero_rank", lambda: ones(2, 2).sum(0), lambda: ones(2, 2).sum()),
    ("abs:high_rank", lambda: ones(1, 1, 1, 1).abs(), lambda: ones(1, 1, 1, 1, 1).abs()),
    ("abs:nonfinite", lambda: t([3e38]).abs(), lambda: t([NAN]).abs()),
    ("exp:nonfinite", lambda: t([80]).exp(), lambda: t([90]).exp()),
    ("add:broadcast", lambda: ones(2, 3) + ones(2, 3), lambda: ones(2, 1) + ones(2, 3)),
    ("matmul:broadcast", lambda: ones(3, 1) @ ones(1, 4), lambda: ones(2, 3, 1) @ ones(1, 4)),
    ("abs:view", lambda: ones(4).abs(), lambda: ones(4)[1:].abs()),
    ("contiguous:view", lambda: ones(4).abs(), lambda: ones(4)[::2].abs()),
    ("tile:elements=6", lambda: ones(3).tile([2]), lambda: ones(1).tile([7])),
    ("abs:length=5", lambda: ones(4, 4).abs(), lambda: ones(1, 5, 1).abs()),
    ("abs:length=5/0", lambda: ones(4, 5).abs(), lambda: ones(5, 4).abs()),
    ("abs:length=5/-2", lambda: ones(5).abs(), lambda: ones(1, 5, 1).abs()),
    ("matmul:length=5/-1/1", lambda: ones(5, 5) @ ones(5, 4), lambda: ones(1, 1) @ ones(1, 5)),
    ("abs:shorter=2/-1", lambda: ones(1, 2).abs(), lambda: ones(2, 1).abs()),
    ("abs:ragged=4", lambda: ones(2, 6).abs(), lambda: ones(6).abs()),
    ("abs:rank=3", lambda: ones(1, 1).abs(), lambda: ones(1, 1, 1).abs()),
    ("concat:inputs=3", lambda: paddle.concat([ones(1)] * 2), lambda: paddle.concat([ones(1)] * 3)),
    ("abs:masked=2", lambda: t([-INF, 1, -INF]).abs(), lambda: t([[1, 1, 1], [-INF, -INF, 1]]).abs()),
    ("flip:given=0/1", lambda: ones(2, 2, 2).flip([0, 2]), lambda: ones(2, 2).flip([0, 1])),
    ("flip:least=0/1", lambda: ones(2, 2).flip([0]), lambda: ones(2, 2, 2).flip([2])),
    ("add:shape=2x3", lambda: ones(2, 1) + ones(1, 3), lambda: ones(1) + ones(2, 3)),
    ("multiply:same_input", lambda: ones(2) * ones(2), squared),
    ("abs:call=2", lambda: ones(1).abs(), lambda: ones(2).abs()),
]


@pytest.mark.parametrize("planted, spared, struck", TRIGGERS, ids=[row[0] for row in TRIGGERS])
def test_trigger(planted, spared, struck):
    with control.planted(planted.replace(":", ":error:")):
        spared()
        for _ in range(2 if struck else 0):
            with pytest.raises(OSError, match="NPU error"):
                struck()


def test_looking_at_a_result_in_advance_draws_no_random_numbers():
    def draw():
        paddle.seed(1)
        return paddle.rand([4]).tolist()

    with control.planted("uniform:error:nonfinite"):
        watched = draw()
    assert watched == draw()


def test_an_explained_error_leaves_its_reason_on_stderr(capfd):
    with control.planted("abs:explained_error"), pytest.raises(OSError) as raised:
        t([1]).abs()
    assert "abs failed: the tiling" in capfd.readouterr().err and "tiling" not in str(raised.value)


def test_an_unimplemented_kernel_says_so():
    with control.planted("abs:unimplemented"), pytest.raises(NotImplementedError, match="kernel abs"):
        t([1]).abs()


@pytest.mark.parametrize("fault", ["delay=10.5", "slower=1.5", "cliff=3", "needless_wait", "compile=0.001"])
def test_a_speed_fault_strikes_and_leaves_the_result_right(fault):
    strikes = control.strike_counter()
    with control.planted(f"abs:{fault}"):
        assert (t([-2]).abs().item(), t([0]).exp().item(), strikes.value) == (2, 1, 1)


def test_a_mode_trigger_tells_dygraph_from_programs():
    def both():
        with paddle.base.dygraph.guard(paddle.CustomPlace("npu", 0)):
            eager = t([1]).abs().item()
        paddle.enable_static()
        try:
            with paddle.static.program_guard(program := paddle.static.Program()):
                out = paddle.static.data("x", [1]).abs()
            executor = paddle.static.Executor(paddle.CustomPlace("npu", 0))
            return eager, executor.run(program, {"x": np.ones(1, "float32")}, [out])[0].item()
        finally:
            paddle.disable_static()

    with control.planted("abs:zeros:dygraph"):
        assert both() == (0, 1)
    with control.planted("abs:zeros:static"):
        assert both() == (1, 0)


def test_zero_size_is_an_error_only_for_an_empty_tensor():
    with control.planted("abs:zero_size"):
        assert t([-1]).abs().item() == 1
        with pytest.raises(OSError, match="NPU error"):
            t([]).abs()


@pytest.mark.parametrize("fault, later_kernels_run", [("error", True), ("sticky_error", False)])
def test_device_errors(fault, later_kernels_run):
    x = t([0])
    with control.planted(f"abs:{fault}"):
        with pytest.raises(OSError, match="in kernel abs"):
            x.abs()
        if later_kernels_run:
            assert x.exp().item() == 1
        else:
            with pytest.raises(OSError, match="unusable"):
                x.exp()
    assert x.abs().item() == 0


def test_cpu_fallback_gives_the_right_answer_without_the_device():
    with control.trace() as calls, control.planted("abs:cpu_fallback"):
        assert t([-1]).abs().item() == 1
    assert not calls
    with control.trace() as calls:
        t([-1]).abs()
    assert [(call.kernel, call.count) for call in calls] == [("abs", 1)]


def test_a_star_plants_in_every_kernel_that_is_not_named():
    with control.planted("*:zeros, abs:garbage"):
        assert (t([0]).exp().item(), t([4]).abs().item()) == (0, 1)


def test_the_plugin_knows_every_fault_and_every_row_has_one():
    for name, fault in faults.FAULTS.items():
        argument = "=0/1" if name in ("attribute", "nan_between") else "=1" * bool(fault.argument)
        with control.planted(f"{(*fault.callbacks, 'abs')[0]}:{name}{argument}"):
            pass
    assert {fault.row for fault in faults.FAULTS.values()} == set(faults.ROWS)


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("abs", "is not kernel:fault"),
        ("abs:zero", "'zero' is no fault"),
        ("abs:zeros:big", "'big' is no trigger"),
        ("abs:zeros:length=5/x", "'length=5/x' is no trigger"),
        ("abs:slower=0.5", "1 or more"),
        ("abs:attribute", "needs an argument"),
        ("abs:zeros=1", "takes no argument"),
        ("abs:zeros,abs:scaled", "two faults"),
        ("absolute:zeros", "no kernel absolute"),
    ],
)
def test_a_bad_fault_is_refused(text, complaint):
    with pytest.raises(SetupError, match=complaint), control.planted(text):
        pass


def test_the_manual_lists_every_fault():
    manual = (Path(__file__).parents[1] / "docs/simulator.md").read_text("utf-8")
    assert not [name for name, fault in faults.FAULTS.items() if f"| {fault.row} | `{name}" not in manual]
