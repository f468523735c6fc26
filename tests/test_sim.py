"""The simulated NPU with no fault planted: what it offers, and that it computes honestly."""

import ml_dtypes
import numpy as np
import pytest

from op_test_base.runner.targets import suite_folder
from op_test_base.sim import control, settings

import paddle
from paddle.nn import functional

PLACE = paddle.CustomPlace("npu", 0)
RNG = np.random.default_rng(0)
pytestmark = pytest.mark.usefixtures("on_the_npu")


def tensor(array, gradient=False):
    return paddle.to_tensor(array, place=PLACE, stop_gradient=not gradient)


def test_it_offers_every_listed_kernel():
    path = suite_folder() / "ascend_kernels.tsv"
    offered = control.kernels()
    listed = settings.read_kernel_list(path)
    if paddle.__version__ == "3.3.1":
        assert not {name for name in listed if set(listed[name]) - set(offered[name].dtypes)}
    assert len(set(listed) & set(offered)) > 300


def test_a_call_with_many_kinds_of_argument_matches_the_cpu():
    """More arguments than there are registers: tensors, optionals, floats, flags and a string."""
    x, scale = RNG.normal(size=(4, 3, 5)).astype("float32"), RNG.normal(size=3).astype("float32")

    def run(place):
        parts = [paddle.to_tensor(array, place=place) for array in (x, scale, scale**2, scale, -scale)]
        out = functional.batch_norm(*parts, training=True, momentum=0.3, epsilon=0.5, data_format="NCL")
        return out.numpy(), parts[1].numpy()

    with control.trace() as calls:
        got = run(PLACE)
    paddle.set_device("cpu")
    np.testing.assert_array_equal(np.concatenate(got, None), np.concatenate(run(paddle.CPUPlace()), None))
    assert ("batch_norm", "float32") in {(call.kernel, call.dtype) for call in calls}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_value_is_widened_and_rounded_to_nearest_even(dtype):
    bits = np.arange(2**16, dtype="uint16")
    x = tensor(bits.view("float16") if dtype is np.float16 else bits)
    with np.errstate(all="ignore"):
        for factor in (1.0, 1.5, 2.0**-9, 1 / 3):
            got = paddle.scale(x, factor).numpy().view(dtype).astype("float32")
            expected = (bits.view(dtype).astype("float32") * np.float32(factor)).astype(dtype)
            np.testing.assert_array_equal(got, expected.astype("float32"))


def test_half_sums_accumulate_in_float32():
    assert paddle.ones([4096], "float16").cumsum().numpy()[-1] == 4096


def test_statistics_beside_half_inputs_stay_float32():
    layer = paddle.nn.BatchNorm1D(3)
    x = tensor(RNG.normal(size=(8, 3)).astype("float16"), gradient=True)
    out = layer(x)
    out.backward()
    assert (out.dtype, x.grad.dtype) == (paddle.float16, paddle.float16)
    assert (layer._mean.dtype, layer.weight.grad.dtype) == (paddle.float32, paddle.float32)


def test_master_weights_keep_steps_too_small_for_half():
    weight = paddle.create_parameter([2], "float16", default_initializer=paddle.nn.initializer.Constant(1))
    optimizer = paddle.optimizer.SGD(2.0**-13, [weight], multi_precision=True)
    for _ in range(8):
        weight.sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    assert weight.tolist() == [1 - 2.0**-10] * 2


def test_an_update_through_a_view_reaches_its_base():
    x = tensor(np.zeros((2, 3), "float16"))
    x[:, 1:].add_(paddle.ones([2, 2], "float16"))
    assert x.tolist() == [[0, 1, 1]] * 2


def test_results_stay_on_their_card():
    second = paddle.CustomPlace("npu", 1)
    assert str(paddle.to_tensor([1.0], place=second).exp().place) == "Place(npu:1)"


def test_random_kernels_follow_the_seed():
    def draws(seed):
        paddle.seed(seed)
        return paddle.rand([4]).tolist(), paddle.rand([4]).tolist()

    assert draws(1) == draws(1) != draws(2)
    assert draws(1)[0] != draws(1)[1]


def test_too_large_a_tensor_is_an_error():
    with pytest.raises(OSError, match="CustomDevice error"):
        paddle.ones([2**45])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_noise_moves_results_by_up_to_two_places_and_repeats_itself(dtype):
    x = tensor(RNG.normal(size=500).astype(dtype))
    plain = x.exp().numpy()
    with control.noise(1):
        first, second = x.exp().numpy(), x.exp().numpy()
    with control.noise(2):
        other = x.exp().numpy()
    assert np.abs((first - plain) / np.spacing(plain)).max() == 2
    assert np.array_equal(first, second) and not np.array_equal(first, other)


def test_noise_leaves_exact_results_alone():
    x = tensor(np.append(RNG.normal(size=63) * 300, 0).astype("float32").reshape(1, 1, 8, 8))
    special = tensor(np.array([0, np.inf, np.nan], "float32"))

    def results():
        exact = [x.abs(), x.floor(), x.max(-1), x.flip(-1), functional.max_pool2d(x, 2), special.sqrt()]
        return [result.numpy().tobytes() for result in [*exact, x.astype("int64") * 3]]

    plain = results()
    with control.noise(3):
        assert results() == plain


def test_noise_sums_in_another_order():
    terms = RNG.normal(size=(200, 1000)).astype("float32")
    plain = tensor(terms).sum(1).numpy()
    with control.noise(1):
        noisy = tensor(terms).sum(1).numpy()
    assert np.abs((noisy - plain) / np.spacing(plain)).max() > 2
    np.testing.assert_allclose(noisy, terms.sum(1, "float64"), atol=1e-4)
