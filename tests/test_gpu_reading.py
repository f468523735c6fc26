"""Paddle's GPU kernels as a second reading of its specification, and indices that are out of range."""

import json

import numpy as np
import pytest
from runner_support import qualify

from npu_tests import (
    test_activation,
    test_attention,
    test_gather,
    test_llm_attention,
    test_llm_layers,
    test_reduction,
    test_scatter,
)
from op_test_base import Sample
from op_test_base.backend import internals, signatures
from op_test_base.core.condition import Condition
from op_test_base.operators import facts, gpu_kernels


def only(test_class, samples, **attributes):
    """The class with these samples, and no space."""
    members = {"samples": samples, "random_sample": None, "axes": "", "shares_operands": False, **attributes}
    return type("TestFew", (test_class,), {"real_size_samples": lambda self, make: (), **members})


def sides(test):
    return [text.partition(":")[0] for text in test.result.readings]


def test_the_table_names_kernels_and_parameters_that_exist():
    kernels = internals.registry.kernel_names()
    assert all(any(name in reading.kernels for name in kernels) for reading in gpu_kernels.READINGS)
    for known in (*gpu_kernels.REFUSALS, *gpu_kernels.DEFECTS):
        operators = {facts.operator_of(name) for name in kernels if name in known.operators}
        used = {name for when in known.when for name, _ in Condition(when).uses}
        assert operators and all(used <= set(signatures.parameters(name)) for name in operators), known


@pytest.mark.parametrize("name", ["Relu6", "HardTanh", "HardSigmoid"])
def test_nan_may_stay_or_become_the_bound_that_the_gpu_gives(verdict, name):
    def samples(self, make):
        for attributes in self.variants:
            yield Sample(make.array([np.nan, -7, 0.5, 7]), **attributes)

    few, kernel = only(getattr(test_activation, f"Test{name}"), samples), name.lower()
    for fault, side in (("", "CPU"), (f"{kernel}:like_gpu", "GPU")):
        test = verdict(few, "test_output_float32", fault)
        assert (test.status, sides(test)) == ("pass", [f"follows Paddle's {side}"]), test.message
    for fault in ("nan_lost", "last_element:nan", "error:nan"):
        assert verdict(few, "test_output_float32", f"{kernel}:{fault}").result.blamed == [kernel]


def test_a_space_reaches_the_same_reading(verdict):
    drawn = type("TestDrawn", (test_activation.TestRelu6,), {"samples": lambda self, make: ()})
    test = verdict(drawn, "test_output_float32", "relu6:like_gpu")
    assert (test.status, sides(test)) == ("pass", ["follows Paddle's GPU"]), test.message


def onto_one_row(make, *shape):
    return make.indices(1, 2500, *shape), make(2500, 3, low=0.5)


LONG_SUMS = {
    "scatter": (test_scatter.TestScatter, lambda make: Sample(make(2, 3), *onto_one_row(make), False)),
    "scatter_nd_add": (
        test_scatter.TestScatterNdAdd,
        lambda make: Sample(make(2, 3), *onto_one_row(make, 1)),
    ),
    "index_add": (
        test_scatter.TestIndexAdd,
        lambda make: Sample(make(2, 3), make.indices(1, 2500), 0, make(2500, 3, low=0.5)),
    ),
    "put_along_axis": (
        test_scatter.TestPutAlongAxis,
        lambda make: Sample(make(2, 3), *onto_one_row(make, 3), 0, "add"),
    ),
    "gather_grad": (test_gather.TestGather, lambda make: Sample(make(2, 3), make.indices(1, 2500))),
    "gather_nd_grad": (test_gather.TestGatherNd, lambda make: Sample(make(2, 3), make.indices(1, 2500, 1))),
    "take_along_axis_grad": (
        test_gather.TestTakeAlongAxis,
        lambda make: Sample(make(2, 3), make.indices(1, 2500, 3), 0),
    ),
    "embedding_grad": (
        test_gather.TestEmbedding,
        lambda make: Sample(make.indices(2, 5000), make(2, 3), padding_idx=1),
    ),
}


@pytest.mark.parametrize("kernel", LONG_SUMS)
def test_a_long_sum_may_round_after_each_term_and_be_wrong_in_no_other_way(verdict, kernel):
    test_class, sample_of = LONG_SUMS[kernel]

    def samples(self, make):
        sample = sample_of(make)
        sample.upstream_change = 0.25, 1.0  # of one sign, so that the sum stops growing
        yield sample.once()

    few = only(test_class, samples)
    method = f"test_{'grad' if kernel.endswith('_grad') else 'output'}_bfloat16"
    test = verdict(few, method, f"{kernel}:like_gpu")
    assert (test.status, sides(test)) == ("pass", ["follows Paddle's GPU"]), test.message
    assert sides(verdict(few, method)) == ["is more exact than Paddle's GPU"]
    for fault in ("zeros", "garbage", "repeats_lost"):
        assert kernel in verdict(few, method, f"{kernel}:{fault}").named, fault


def test_only_the_kernels_that_add_atomically_may_round_so(verdict):
    few = only(test_reduction.TestSum, lambda self, make: [Sample(make(2500, low=0.5))])
    assert verdict(few, "test_output_bfloat16", "sum:half_accumulator").result.blamed == ["sum"]


def test_a_function_that_does_more_than_gather_keeps_its_one_reference(verdict):
    def api(self, x, index):
        return test_gather.TestGather.api(x, index) * 0.5

    def samples(self, make):
        yield Sample(make(2, 3), make.indices(2, 500))

    halved = only(test_gather.TestGather, samples, api=api, reference=lambda x, index: x[index] * 0.5)
    test = verdict(halved, "test_grad_bfloat16")
    assert (test.status, sides(test)) == ("pass", []), test.message


def rotary(self, make, batch=2, size=2, **attributes):
    shape = (1, batch, 1, size) if attributes else (batch, 1, 1, size)
    return Sample(make(*shape), **self.tables(make, 1, size), **attributes)


# A class, a sample as a function of one size, the largest size that the GPU takes, and the next.
SIZES = {
    "batches": (
        test_llm_attention.TestFlashAttn,
        lambda self, make, n: self.sample(make, n, 1, 1, 1, 1, 1),
        65535,
        65536,
    ),
    "heads": (
        test_llm_attention.TestFlashAttn,
        lambda self, make, n: self.sample(make, 1, 1, 1, n, n, 1),
        65535,
        65536,
    ),
    "unpadded heads": (
        test_llm_attention.TestFlashAttnUnpadded,
        lambda self, make, n: self.sample(make, [1], [1], n, n, 1),
        65535,
        65536,
    ),
    "rotary batches": (test_llm_layers.TestFusedRotaryPositionEmbedding, rotary, 65535, 65536),
    "time first": (
        test_llm_layers.TestFusedRotaryPositionEmbedding,
        lambda self, make, n: rotary(self, make, n, time_major=True),
        65535,
        65536,
    ),
    "rotary head": (
        test_llm_layers.TestFusedRotaryPositionEmbedding,
        lambda self, make, n: rotary(self, make, size=n),
        6144,
        6146,
    ),
    "block head": (
        test_attention.TestBlockMultiheadAttention,
        lambda self, make, n: self.sample(make, [2], size=n),
        128,
        256,
    ),
}


@pytest.mark.parametrize("name", SIZES)
def test_only_a_clean_refusal_of_what_the_gpu_cannot_take_is_unsupported(verdict, name):
    test_class, sample_of, taken, refused = SIZES[name]

    def run(fault, *sizes):
        few = only(test_class, lambda self, make: [sample_of(self, make, size).once() for size in sizes])
        return verdict(few, "test_output_float16", f"{test_class.kernels[0]}:{fault}")

    test = run("like_gpu", taken, refused)
    assert (test.status, test.result.calls) == ("pass", {"pass": 1, "unsupported": 1}), test.message
    assert "Paddle's GPU kernel" in test.result.omitted[0].reason
    for fault, size in (("error", taken), ("last_element", refused), ("sticky_error", refused)):
        assert run(fault, size).status == "fail", fault


def test_lengths_in_int64_may_be_refused_and_not_be_wrong(verdict):
    for dtype, fault, status in (
        ("int64", "like_gpu", "unsupported"),
        ("int64", "zeros", "fail"),
        ("int32", "error", "fail"),
    ):
        test = verdict(test_attention.TestBlhaGetMaxLen, f"test_output_{dtype}", f"blha_get_max_len:{fault}")
        assert test.status == status


def test_where_the_documentation_speaks_the_gpu_is_wrong_and_the_failure_says_so(verdict):
    few = only(test_reduction.TestMax, lambda self, make: [Sample(make.array([-np.inf] * 2))])
    assert "starts from a finite number" in verdict(few, "test_output_float32", "max:like_gpu").message
    grouped = only(
        test_llm_layers.TestWeightOnlyLinear,
        lambda self, make: [self.sample(make, [3], 128, 64, group_size=64)],
    )
    test = verdict(grouped, "test_output_float16", "weight_quantize:like_gpu")
    assert test.status == "fail" and "ignores group_size" in test.message


@pytest.mark.parametrize(
    ("test_class", "fault", "harm"),
    [
        (test_gather.TestGather, "gather:unchecked_index", "read outside"),
        (test_gather.TestIndexSample, "index_sample:unchecked_index", "read outside"),
        (test_scatter.TestScatter, "scatter:unchecked_index,scatter_grad:error", "wrote outside input 0"),
        (test_scatter.TestScatterNdAdd, "scatter_nd_add:unchecked_index", "overwrote a tensor next to"),
        (test_gather.TestEmbedding, "embedding_grad:unchecked_index,embedding:clamped_index", "overwrote"),
    ],
)
def test_an_index_out_of_range_may_raise_or_be_clamped_but_not_followed(verdict, test_class, fault, harm):
    for harmless in ("", fault.replace("unchecked", "clamped")):
        assert verdict(test_class, "test_bad_indices", harmless).status == "pass"
    (problem,) = verdict(test_class, "test_bad_indices", fault).result.problems
    assert (problem.kind, problem.blamed) == ("bad_index", [fault.partition(":")[0]])
    assert harm in problem.message


def test_a_kernel_that_always_raises_or_runs_on_the_cpu_does_not_pass_for_safe(verdict):
    for fault, status in (("error", "skipped"), ("cpu_fallback", "unsupported")):
        assert verdict(test_gather.TestGather, "test_bad_indices", f"gather:{fault}").status == status


def test_the_unsafe_kernel_of_the_cpu_is_an_expected_failure(verdict):
    test = verdict(test_scatter.TestIndexPut, "test_bad_indices")
    assert test.status == "skipped" and "does not check its indices" in test.message


def test_the_report_keeps_readings_and_bad_indices_apart_from_wrong_results(tmp_path):
    """After gather's error the card is unusable, and the tests that follow get a new worker."""
    done = qualify(
        tmp_path,
        *("run", "--device=sim", "-n1", "--out=out", "npu_tests/test_gather.py", "npu_tests/test_scatter.py"),
        "-k=((TestGather or TestIndexAdd) and bad_indices) or (TestScatter and inplace_bfloat16)",
        NPU_SIM_FAULT="gather:trapped_index,index_add:unchecked_index,scatter:like_gpu",
    )
    results = map(json.loads, (tmp_path / "out/results.jsonl").read_text().splitlines())
    assert [each["blamed"] for each in results if each.get("status", "pass") != "pass"] == [["index_add"]]
    for text in (
        "index_add: follows an index out of range",
        "follows Paddle's GPU",
        "leaves the card unusable",
    ):
        assert text in done.stdout, done.stdout
