"""Argument spaces: what their drivers cover, and that the level `full` meets bugs where two features meet."""

import itertools
from random import Random

import numpy as np
import pytest

from npu_tests import test_binary, test_gather, test_linalg, test_resample, test_reshaping
from op_test_base import OpTest, Sample
from op_test_base.core import settings
from op_test_base.core.draw import ChoiceKind
from op_test_base.sampling import classes, drivers
from op_test_base.sampling.choosers import Chooser, Numbers, Replay, TooCostly, lengths_of
from op_test_base.sampling.cover import MOST_COST, USUAL_COST, Cover
from op_test_base.sampling.make import Make
from op_test_base.sampling.space import Space
from op_test_base.sources.declared.description import Check
from op_test_base.sources.declared.plan import Plan

import paddle


def toy(make):
    mode = make.choice(["a", "b", "c"], "mode")
    rows, columns = make.length("rows"), make.length("columns", least=1)
    step = make.choice([1, 2, 3], "step") if mode == "b" else 0
    return Sample(make.values("x", (rows, columns), ["huge", "nan"]), mode, step)


def walker(space, counts=lambda sample: True):
    return lambda chooser: counts(space.sample(chooser))


@pytest.fixture
def space():
    return Space(toy, Make("float32", 0))


def test_a_cover_has_every_pair_of_classes_in_a_call_with_elements(space):
    cover = Cover(walker(space), 0, 400)
    rows = [row.row for row in cover.rows if row.row["rows"] != classes.EMPTY]
    choices = {
        name: choice for row in cover.rows for name, choice in row.asked.items() if not choice.is_minor
    }
    for one, other in itertools.combinations(choices.values(), 2):
        for first, second in itertools.product(one.classes, other.classes):
            is_impossible = {one.name, other.name} == {"mode", "step"} and "b" not in (first, second)
            if not is_impossible and ("rows", classes.EMPTY) not in ((one.name, first), (other.name, second)):
                assert any((row.get(one.name), row.get(other.name)) == (first, second) for row in rows)
    assert {row.row["mode"] for row in cover.rows if row.row["rows"] == classes.EMPTY} == set("abc")
    assert not cover.unreached and len(cover.rows) < 90


def test_a_sample_that_does_not_count_covers_nothing(space):
    cover = Cover(walker(space, lambda sample: "nan" not in sample.labels), 0, 400)
    assert all(row.row["x values"] != "nan" for row in cover.rows) and cover.aside
    assert all(("x values", "nan") in pair for pair in cover.unreached)


@pytest.mark.parametrize("seed", range(5))
def test_each_length_is_of_its_class_and_within_the_cost(space, seed):
    rng = Random(seed)
    for row in Cover(walker(space), seed, 400).rows:
        lengths = lengths_of(row, USUAL_COST, rng)
        assert np.prod(list(lengths.values())) <= max(
            USUAL_COST, min(MOST_COST, np.prod(list(row.least.values())))
        )
        for name, length in lengths.items():
            assert {
                "0": length == 0,
                "1": length == 1,
                "small": 2 <= length <= 6,
                "under a tile": length % 8 >= 5,
                "at a tile": length % 8 == 0 < length,
                "over a tile": 1 <= length % 8 <= 3 < length,
                "equal": length == max(1, lengths["rows"]),
                "long": length > 256,
            }[row.row[name]]


def test_a_draw_gives_the_same_sample_again(space):
    sketches = drivers.RandomSketches(walker(space), Random(0))
    for seed in range(30):
        sample = space.sample(sketches.chooser(1 << 12), seed)
        again = space.sample(Replay(sample.draw.choices), seed)
        assert repr(again) == repr(sample)
        np.testing.assert_array_equal(again.args[0], sample.args[0])
    with pytest.raises(TooCostly):
        space.sample(Replay({"rows": 10**6, "columns": 10**6}, budget=1 << 20))


def test_variations_change_each_option_at_the_typical_lengths(space):
    samples = [space.sample(chooser) for chooser in drivers.variations(Random(0), False)]
    assert {sample.args[1:] for sample in samples} == {("a", 0), ("b", 1), ("b", 2), ("b", 3), ("c", 0)}
    assert {sample.args[0].shape for sample in samples} == {(3, 3), (0, 3)}


def test_a_row_of_one_dtype_serves_another_with_fewer_classes(space):
    integers = Space(toy, Make("int32", 0))
    assert integers.sample(Numbers({"x values": "nan"}, {}, Random(0))).args[0].dtype == "int32"
    integers.sample(chooser := Chooser())
    assert ChoiceKind.VALUES not in {choice.kind for choice in chooser.asked.values()}


@pytest.mark.parametrize(
    "test_class", [test_linalg.TestMatmul, test_gather.TestEmbedding, test_binary.TestAdd]
)
def test_the_seed_changes_the_elements_and_not_the_calls(test_class, monkeypatch):
    def calls(seed):
        monkeypatch.setenv(settings.SEED, seed)
        return list(Plan(test_class, Check.OUTPUT, "float16").calls())

    one, other = calls("0"), calls("1")
    assert [call.description for call in one] == [call.description for call in other]
    assert one[0].case.inputs[-1].tobytes() != other[0].case.inputs[-1].tobytes()


def test_a_frozen_input_gets_no_gradient():
    class Scaled(OpTest):
        kernels, dtypes = ["multiply", "multiply_grad"], ["float32"]

        def api(self, x, y):
            return x * (x if y is None else y)

        def random_sample(self, make):
            return Sample(make(3), make.optional("y", make(3)))

    seen = {(len(call.case.inputs), call.case.wrt) for call in Plan(Scaled, Check.GRAD, "float32").calls()}
    assert seen == {(2, (0, 1)), (2, (0,)), (1, (0,))}


def test_a_random_sample_without_names_still_adds_three(verdict):
    class Unnamed(OpTest):
        api, reference, kernels, dtypes = paddle.abs, np.abs, ["abs"], ["float32"]

        def random_sample(self, make):
            return Sample(make(*make.shape()))

    assert sum(call.sample.is_random for call in Plan(Unnamed, Check.OUTPUT, "float32").calls()) >= 3
    assert verdict(Unnamed, "test_output_float32", "abs:garbage").named


def test_axes_alone_are_a_space(verdict):
    class Product(OpTest):
        api, reference, kernels, dtypes, axes = paddle.mv, np.matmul, ["mv"], ["float32"], "mk k"

        def samples(self, make):
            yield Sample(make(5, 17), make(17))

    assert verdict(Product, "test_output_float32").status == "pass"
    fault = "mv:garbage:where=i0.shape0%8/eq/0:where=i0.shape1/gt/6"
    assert verdict(Product, "test_output_float32", fault).status == "fail"


WHERE_TWO_FEATURES_MEET = [
    (test_gather.TestEmbedding, "grad", "embedding_grad:garbage:where=i0.size/gt/768:where=i0/has/a0"),
    (
        test_reshaping.TestRoll,
        "output",
        "roll:garbage:where=a0.item0%32/eq/0:where=a0.item0/ne/0:where=a1.len/eq/1:where=i0.size%32/ne/0",
    ),
    (test_gather.TestGatherNd, "output", "gather_nd:garbage:where=i1.ndim/eq/5"),
    (test_binary.TestRemainder, "output", "remainder:rounded_quotient"),
    (test_resample.TestGridSample, "output", "grid_sample:garbage:where=i1.size/gt/500000:where=a1/ne/zeros"),
    (
        test_binary.TestAdd,
        "output",
        "add:garbage:where=i0.ndim/eq/2:where=i0.shape0/eq/i0.shape1:where=i0.shape0/gt/1"
        ":where=i1.ndim/eq/2:where=i1.shape0/eq/i0.shape0:where=i1.shape1/eq/1",
    ),
    (
        test_linalg.TestMatmul,
        "output",
        "matmul:error:where=i0.ndim/eq/3:where=i0.shape0/eq/0:where=i1.ndim/eq/3:where=i1.shape0/eq/1",
    ),
]


@pytest.mark.parametrize(
    ("test_class", "check", "fault"), WHERE_TWO_FEATURES_MEET, ids=lambda each: str(each)[:12]
)
def test_full_finds_a_bug_that_no_sample_was_written_for(verdict, test_class, check, fault):
    test = verdict(test_class, f"test_{check}_float32", fault)
    assert test.status == "fail" and set(test.named) == {fault.partition(":")[0]}


def test_elements_on_which_the_cpu_is_wrong_too_excuse_only_that_call(verdict):
    class Unlucky(OpTest):
        api, kernels, dtypes = paddle.abs, ["abs"], ["float32"]
        first = {}
        is_always_wrong = False

        def reference(self, x):
            is_first = x.size == 1 and abs(self.first.setdefault("x", x.item()) - x.item()) < 0.01
            return np.abs(x) * (1.01 if is_first or (self.is_always_wrong and x.size == 1) else 1)

        def random_sample(self, make):
            return Sample(make(make.length("size")))

    test = verdict(Unlucky, "test_output_float32")
    assert test.status == "pass" and test.result.calls["refused"] == 1
    assert verdict(Unlucky, "test_output_float32", "abs:garbage:shape=1").status == "fail"
    Unlucky.is_always_wrong = True
    assert verdict(Unlucky, "test_output_float32").status == "fail"
