"""Each statistical check clears right generators and rejects wrong ones."""

import numpy as np
import pytest
from scipy.special import ndtr, ndtri

from op_test_base import dtypes
from op_test_base.oracle import distribution
from op_test_base.oracle.distribution import (
    assert_distributed,
    assert_frequencies,
    assert_independent,
    assert_unordered,
)

SIZE = 1 << 16
WEIGHTS = np.array([0.5, 0.3, 0.0, 0.199, 0.001])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_uniform(values, rounding=0.0):
    assert_distributed(values, lambda bound: bound, lambda level: level, rounding)


def with_last(values, last):
    return np.append(values[:-1], last)


@pytest.mark.parametrize("size", [0, 1, 2, 33, SIZE])
def test_right_generators_pass(rng, size):
    assert_distributed(rng.normal(size=size), ndtr, ndtri)
    assert_uniform(rng.random(size))
    assert_frequencies(rng.multinomial(size, WEIGHTS), size, WEIGHTS)
    for draw in (rng.random, rng.permutation, np.ones, lambda size: rng.random(size) < 0.02):
        assert_independent(draw(size), draw(size))
        assert_unordered(draw(size))


WRONG_NORMALS = {
    "mean off by 0.06": lambda rng: rng.normal(0.06, 1, SIZE),
    "std off by 5 %": lambda rng: rng.normal(0, 1.05, SIZE),
    "uniform of the same variance": lambda rng: rng.uniform(-(3**0.5), 3**0.5, SIZE),
    "tails cut at 3": lambda rng: rng.normal(size=SIZE).clip(-3, 3),
    "heavy tails": lambda rng: rng.standard_t(10, SIZE) * 0.8**0.5,
    "one NaN": lambda rng: with_last(rng.normal(size=SIZE), np.nan),
    "one stray value among few": lambda rng: with_last(rng.normal(size=3), 100),
    "one stray value among many": lambda rng: with_last(rng.normal(size=SIZE), 100),
    "one low stray value": lambda rng: with_last(rng.normal(size=SIZE), -100),
}


@pytest.mark.parametrize("generator", WRONG_NORMALS.values(), ids=WRONG_NORMALS)
def test_wrong_normal_fails(rng, generator):
    with pytest.raises(AssertionError):
        assert_distributed(generator(rng), ndtr, ndtri)


def test_one_value_outside_the_support_fails(rng):
    with pytest.raises(AssertionError, match=r"1.001\], which is too far out"):
        assert_uniform(with_last(rng.random(SIZE), 1.001))


def test_rounding_is_excused_only_as_far_as_stated(rng):
    rounded = dtypes.widen(dtypes.narrow(rng.random(SIZE), "bfloat16"))
    assert_uniform(rounded, rounding=2.0**-9)
    with pytest.raises(AssertionError):
        assert_uniform(rounded)
    with pytest.raises(AssertionError, match="draws are at most"):
        assert_uniform(rounded * 0.99, rounding=2.0**-9)


def test_wrong_frequencies_fail(rng):
    counts = rng.multinomial(SIZE, WEIGHTS + [0.02, -0.02, 0, 0, 0])
    with pytest.raises(AssertionError, match="outcome [01]"):
        assert_frequencies(counts, SIZE, WEIGHTS)
    assert_frequencies(counts, SIZE, WEIGHTS, rounding=0.02)
    with pytest.raises(AssertionError, match="outcome 4"):
        assert_frequencies(rng.multinomial(SIZE, [0.5, 0.3, 0, 0.2, 0]), SIZE, WEIGHTS)


@pytest.mark.parametrize("count, probability", [(1, 0.0), (9, 1.0), (11, 0.5)])
def test_an_impossible_count_fails_despite_rounding(count, probability):
    with pytest.raises(AssertionError):
        assert_frequencies(count, 10, probability, rounding=0.01)


@pytest.mark.parametrize("offset", [0, 4, SIZE // 2])
def test_a_stream_that_overlaps_the_last_call_fails(rng, offset):
    stream = rng.random(2 * SIZE)
    with pytest.raises(AssertionError, match=f"offset of {-offset % SIZE},"):
        assert_independent(stream[:SIZE], stream[offset : offset + SIZE])


def test_mirrored_draws_and_repeated_masks_fail(rng):
    values = rng.random(SIZE)
    for first, second in [(values, -values), (values < 0.9, values < 0.9), (values < 0.1, values < 0.1)]:
        with pytest.raises(AssertionError, match="not independent"):
            assert_independent(first, second)


WRONG_ORDERS = {
    "sorted": lambda rng: np.sort(rng.random(SIZE)),
    "every block starts anew": lambda rng: np.resize(rng.random(1000), SIZE),
    "each value twice": lambda rng: rng.random(SIZE // 2).repeat(2),
    "shuffled within blocks": lambda rng: rng.permuted(np.arange(SIZE).reshape(-1, 256), axis=1),
}


@pytest.mark.parametrize("generator", WRONG_ORDERS.values(), ids=WRONG_ORDERS)
def test_a_patterned_order_fails(rng, generator):
    with pytest.raises(AssertionError, match="not independent"):
        assert_unordered(generator(rng))


@pytest.mark.parametrize(
    "check",
    [
        lambda rng: assert_distributed(rng.normal(size=500), ndtr, ndtri),
        lambda rng: assert_frequencies(rng.multinomial(500, WEIGHTS), 500, WEIGHTS),
        lambda rng: assert_independent(rng.random(500), rng.random(500)),
    ],
    ids=["distributed", "frequencies", "independent"],
)
def test_false_alarms_stay_under_the_stated_rate(rng, monkeypatch, check):
    """At a rate high enough to be counted."""
    monkeypatch.setattr(distribution, "FALSE_ALARM", 0.1)
    alarms = 0
    for _ in range(500):
        try:
            check(rng)
        except AssertionError:
            alarms += 1
    assert alarms <= 50
