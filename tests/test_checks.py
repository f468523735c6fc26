"""The array checks and the input generator, without a device."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from op_test_base import dtypes
from op_test_base.oracle import gradient
from op_test_base.oracle.compare import Difference, Expected
from op_test_base.oracle.rounding import Rounding
from op_test_base.oracle.tolerance import Rule
from op_test_base.sampling.make import Make

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
seeds = st.integers(0, 2**32)
FLOAT32 = np.dtype("float32")


def expect(values, dtype="float32", **options):
    values = np.asarray(values)
    return Expected(
        values.shape, np.dtype(dtype), values, options.pop("rule", Rule.of(np.dtype(dtype))), **options
    )


@seeded
@given(seeds, st.sampled_from(dtypes.FLOATS), st.floats(-3, 3))
def test_the_rounded_reference_passes_and_one_flipped_element_fails(seed, dtype, exponent):
    values = np.random.default_rng(seed).uniform(1, 2, 40) * 10**exponent
    got = values.astype(dtype)
    assert expect(values, dtype).judge(got) == 0
    got[seed % 40] *= -1
    with pytest.raises(Difference, match=rf"1 of 40 elements; the worst is \[{seed % 40}\]"):
        expect(values, dtype).judge(got)


@seeded
@given(seeds)
def test_cancellation_is_allowed_for_but_a_small_scale_error_is_not(seed):
    terms = Make("float32", seed)(1000)
    wide = [terms.astype(float)]
    rounding = Rounding(lambda arrays: [arrays[0].sum()], wide, [wide[0].sum()])
    expected = expect(wide[0].sum(), spread=lambda draws: rounding.spread(0, 2.0**-23, draws))
    assert expected.judge(np.asarray(terms.cumsum()[-1])) <= 32
    with pytest.raises(Difference):
        expected.judge(np.asarray(terms.sum() + np.float32(0.01)))


@pytest.mark.parametrize(
    "right, wrong", [(np.nan, 0), (0, np.nan), (np.inf, -np.inf), (np.inf, 1e38), (1, np.inf), (1e300, 1e38)]
)
def test_special_values_must_match(right, wrong):
    expected = expect([float(right), 1.0])
    assert expected.judge(dtypes.narrow([right, 1], FLOAT32)) == 0
    with pytest.raises(Difference):
        expected.judge(dtypes.narrow([wrong, 1], FLOAT32))


def test_integers_are_compared_exactly_past_2_to_the_53():
    with pytest.raises(Difference, match="got 9007199254740992, expected 9007199254740993"):
        expect([2**53 + 1], "int64").judge(np.array([2**53]))


def test_the_sign_of_zero_counts_only_if_asked():
    got = np.array([0.0], FLOAT32)
    assert expect([-0.0], rule=Rule()).judge(got) == 0
    with pytest.raises(Difference):
        expect([-0.0], rule=Rule(signed_zeros=True)).judge(got)


def true_gradient(forward, backward, x, seed=0):
    rng = np.random.default_rng(seed)
    upstream = rng.uniform(0.5, 1, forward(x).shape)
    found = gradient.true_gradient(
        lambda arrays: [forward(arrays[0])],
        lambda arrays, ups: [backward(arrays[0], ups[0])],
        [x],
        [0],
        [upstream],
        rng,
    )
    return found, upstream


@seeded
@given(seeds)
def test_a_gradient_with_one_element_a_hundredth_off_is_not_confirmed(seed):
    rng = np.random.default_rng(seed)
    x, upstream = rng.uniform(0.5, 1, (2, 500))
    right = upstream * np.exp(x)
    assert gradient.agrees(lambda arrays: [np.exp(arrays[0])], [x], [0], [upstream], [right], rng)
    right[seed % 500] *= 1.01
    assert not gradient.agrees(lambda arrays: [np.exp(arrays[0])], [x], [0], [upstream], [right], rng)


def test_elements_on_a_kink_are_found_and_the_rest_are_kept():
    found, _ = true_gradient(
        lambda x: np.maximum(x, 0), lambda x, up: up * (x > 0), np.array([1.0, 0, -1, 2])
    )
    assert found.undecided[0].tolist() == [False, True, False, False]


def test_a_wrong_analytic_gradient_is_replaced_by_differences():
    x = np.array([0.5, 1, 2])
    with pytest.warns(UserWarning, match="disagrees"):
        found, upstream = true_gradient(np.exp, lambda x, up: up, x)
    np.testing.assert_allclose(found.values[0], upstream * np.exp(x), rtol=1e-8)


@seeded
@given(seeds, st.sampled_from(dtypes.FLOATS + ("int32",)), st.integers(1, 3000))
def test_distinct_values_have_no_tie_and_no_zero(seed, dtype, count):
    values = dtypes.widen(Make(dtype, seed).distinct(count))
    assert len(np.unique(values)) == count and values.all() and np.isfinite(values).all()


@seeded
@given(seeds, st.sampled_from(dtypes.FLOATS + dtypes.INTEGERS))
def test_values_stay_in_range_and_away_from_kinks(seed, dtype):
    values = Make(dtype, seed)(200, low=0, high=4, avoid=[1])
    assert values.dtype == dtype
    values = values.astype(float)
    assert values.min() >= 0 and values.max() <= 4 and np.abs(values - 1).min() >= 0.04
