"""What `bench` and `diff` make of given times. Nothing is measured here."""

import json
import statistics
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from runner_support import qualify

from op_test_base.core.call import Call, Case
from op_test_base.core.errors import SetupError
from op_test_base.core.vocabulary import Layout, Status
from op_test_base.formats import timings
from op_test_base.formats.header import Header
from op_test_base.formats.timings import Bench, BenchHeader, Timing
from op_test_base.oracle.compare import Expected
from op_test_base.oracle.tolerance import Rule
from op_test_base.tools.bench import work
from op_test_base.tools.bench.changes import Changes
from op_test_base.tools.bench.cliffs import cliffs
from op_test_base.tools.bench.plot import plots
from op_test_base.tools.bench.roofline import Roofline
from op_test_base.tools.bench.statistics import median_interval

RELEASED = Path(__file__).parent / "released/format1"


def timing(kernel, rounds, shape=(8, 64), dtype="float32", layout=Layout.DENSE, hosts=None, **more):
    rounds = list(rounds) if np.ndim(rounds) else [rounds] * 9
    fields = {"shapes": [list(shape)], "bytes": 1000, "rounds": rounds, **more}
    return Timing(
        *(f"t.py::{kernel}::test_output_{dtype}", f"{kernel}({dtype}{shape})", kernel, dtype),
        *(False, Status.PASS, layout),
        host_seconds=hosts or [1e-5] * len(rounds),
        median_seconds=statistics.median(rounds),
        interval=list(median_interval(rounds)),
        **fields,
    )


def bench(found, device="sim", **rates):
    return Bench(BenchHeader(run=Header(device=device), measured=rates), list(found))


def recorded(number):
    found, seen = [], Counter()
    for line in (Path(__file__).parent / "recorded_rounds.tsv").read_text().splitlines()[2:]:
        run, kernel, *cells = line.split("\t")
        if int(run) == number:
            seen[kernel] += 1
            rounds, hosts = (np.array([cell.split("/") for cell in cells], float).T * 1e-6).tolist()
            found.append(timing(kernel, rounds, (seen[kernel],), hosts=hosts))
    return bench(found)


def slowed(run, factor, is_struck=lambda each: True, host=1):
    def slow(each):
        rounds, hosts = np.multiply(each.rounds, factor), np.multiply(each.host_seconds, host).tolist()
        return timing(each.kernel, rounds, tuple(each.shapes[0]), hosts=hosts)

    return bench(slow(each) if is_struck(each) else each for each in run.timings)


def test_on_a_loaded_machine_the_slower_kernel_is_named_and_no_other():
    first, second, with_fault = map(recorded, range(3))
    assert not Changes(first, second).regressed and not Changes(second, first).regressed
    assert Changes(first, with_fault).slower_kernels == Changes(second, with_fault).slower_kernels == ["log2"]
    assert Changes(with_fault, first).sections().keys() == {"Faster"}


def test_a_change_must_be_as_large_as_was_asked():
    assert not Changes(recorded(0), recorded(2), size=1.0).regressed


@pytest.mark.parametrize("struck", [1, 10, 20])
def test_a_regression_is_seen_however_many_kernels_have_it(struck):
    names = sorted({each.kernel for each in recorded(0).timings})[:struck]
    changes = Changes(recorded(0), slowed(recorded(1), 3, lambda each: each.kernel in names))
    assert changes.slower_kernels == names


def test_one_slower_shape_is_enough():
    one = recorded(1).timings[7]
    changes = Changes(recorded(0), slowed(recorded(1), 3, lambda each: each.key == one.key))
    assert changes.slower_kernels == [one.kernel]


def test_a_kernel_is_not_named_for_a_helper_that_got_slower():
    def run(seconds):
        return bench(
            [timing("add", seconds, launched=["add"]), timing("mm", seconds, launched=["mm", "add"])]
        )

    assert Changes(run(1e-3), run(2e-3)).slower_kernels == ["add"]


def test_a_host_that_is_busy_throughout_is_too_noisy_to_tell():
    steady = bench(timing(f"k{number}", 1e-3) for number in range(20))
    assert Changes(steady, steady).conclusion == "No regression of 10 % in 20 calls."
    assert Changes(steady, slowed(steady, 1.4)).regressed
    assert not Changes(steady, bench(timing(t.kernel, 1.4e-3, stalled=0.3) for t in steady.timings)).regressed
    busy = Changes(steady, slowed(steady, 1.4, host=1.5))
    assert not busy.regressed and "too noisy to tell" in busy.conclusion


@pytest.mark.parametrize(
    "rounds, hosts, is_slower",
    [
        ([2.2] * 9, [1.6, 1.7, 1.7, 2.2, 2.2, 2.2, 2.3, 2.3, 2.4], False),  # it never met a quiet host
        ([1.0] + [2.2] * 8, [1.0] + [1.5] * 8, False),  # one round shows that it can still be fast
        ([1.5] + [3.3] * 8, [1.0] + [2.2] * 8, True),
    ],
)
def test_a_call_that_feels_a_busy_host_more_than_the_others_is_not_slower(rounds, hosts, is_slower):
    swinging = np.array([1, 2] * 4 + [1])
    others = [timing(f"k{n}", 1e-3 * swinging**0.2, hosts=list(1e-5 * swinging)) for n in range(20)]
    new = timing("log", 1e-3 * np.array(rounds), hosts=[1e-5 * each for each in hosts])
    assert Changes(bench([*others, timing("log", 1e-3)]), bench([*others, new])).regressed == is_slower


def test_two_devices_get_ratios_and_no_verdict():
    changes = Changes(bench([timing("add", 1e-3)], "npu:0"), bench([timing("add", 5e-3)], "mlu"))
    assert not changes.regressed and "No verdict" in changes.conclusion and "5.00 times" in changes.render()


def test_the_interval_holds_the_true_median_in_95_of_100():
    draws = np.random.default_rng(0).lognormal(size=(2000, 9))
    for rounds in (6, 9):
        held = [low <= 1 <= high for low, high in map(median_interval, draws[:, :rounds].tolist())]
        assert 0.95 <= np.mean(held) <= 0.98


def test_a_cliff_needs_a_neighbour_that_differs_in_one_way():
    found = cliffs(
        [
            *(timing("block", 1e-4), timing("block", 4e-4, (8, 65)), timing("block", 9e-4, (8, 640))),
            *(timing("half", 1e-4), timing("half", 3e-4, dtype="float16", bytes=500)),
            *(timing("tanh", 1e-4), timing("tanh", 5e-4, layout=Layout.OFFSET)),
            *(timing("sin", 1e-4), timing("sin", 6e-4, layout=Layout.STRIDED)),
            *(timing("noisy", 1e-4), timing("noisy", [1e-4, *[9e-4] * 8], (8, 65))),
            *(
                timing("matmul", 9e-4, operations=9),
                timing("matmul", 1e-4, dtype="float16", bytes=500, operations=9),
            ),
        ]
    )
    assert [(cliff.kernel, cliff.cause) for cliff, _ in found] == [
        ("contiguous", "view"),
        ("tanh", "view"),
        ("block", "shape"),
        ("half", "dtype"),
    ]


def test_kernels_are_ranked_by_count_times_time_and_by_what_the_roofline_would_save():
    matmul = timing("matmul", 1e-2, operations=8_000_000, count=3)
    add = timing("add", 1e-3, bytes=100_000, count=20)
    roofline = Roofline(bench([add, matmul], bytes=1e9, float32=1e9))
    assert [roofline.share(each) for each in (matmul, add)] == pytest.approx([0.8, 0.1])
    ranked = roofline.tuning_list()
    assert [each.kernel for each in ranked] == ["matmul", "add"]
    assert [each.saving for each in ranked] == pytest.approx([0.006, 0.018])


@pytest.mark.parametrize(
    "kernel, left, right, result, products",
    [
        ("matmul", (6, 7, 3), (7, 4), (6, 3, 4), 6 * 3 * 4 * 7),
        ("matmul", (7,), (5, 7, 4), (5, 4), 5 * 4 * 7),
        ("conv2d", (2, 6, 9, 9), (8, 3, 3, 3), (2, 8, 7, 7), 2 * 8 * 49 * 27),
        ("conv2d_transpose", (2, 8, 7, 7), (8, 3, 3, 3), (2, 3, 9, 9), 2 * 8 * 49 * 27),
    ],
)
def test_operations_are_counted_from_the_shapes(kernel, left, right, result, products):
    case = Case(list, [np.zeros(left), np.zeros(right)], "xy")
    call = Call(case, "", (), [Expected(result, np.dtype("float32"), None, Rule())])
    assert work.operations_of(call, kernel) == 2 * products and work.operations_of(call, "add") is None
    assert work.operations_of(replace(call, case=replace(case, wrt=(0, 1))), f"{kernel}_grad") == 4 * products


@pytest.mark.parametrize(
    "change",
    [{"rounds": [0, 0]}, {"rounds": "fast"}, {"host_seconds": []}, {"median_seconds": -1}, {"status": "ok"}],
)
def test_a_bad_line_gets_one_sentence(tmp_path, change):
    timings.save(tmp_path, bench([timing("add", 1e-3)]))
    header, line = (tmp_path / "bench.jsonl").read_text().splitlines()
    (tmp_path / "bench.jsonl").write_text(f"{header}\n{json.dumps(json.loads(line) | change)}\n")
    with pytest.raises(SetupError, match="bench.jsonl, line 2: "):
        timings.read(tmp_path)


def test_diff_takes_two_folders_of_one_kind_and_a_percentage(tmp_path):
    for name, number in (("old", 0), ("new", 2)):
        (tmp_path / name).mkdir()
        timings.save(tmp_path / name, recorded(number))
    assert qualify(tmp_path, "diff", "old", "new").returncode == 1
    assert qualify(tmp_path, "diff", "old", "new", "--slower", "100%").returncode == 0
    assert qualify(tmp_path, "diff", "old", "new", "--slower", "1.5").returncode == 2
    mixed = qualify(tmp_path, "diff", RELEASED, "new")
    assert mixed.returncode == 2 and "only one of" in mixed.stderr


def test_no_dot_lies_above_the_roof_for_its_size_and_a_view_does_not_raise_it():
    cached = timing("add", 1e-5, bytes=300_000, peak_memory=100_000)
    large = timing("relu", 1e-2, bytes=40_000_000, peak_memory=20_000_000)
    view = timing("reshape", 1e-6, bytes=40_000_000, peak_memory=0)
    roofline = Roofline(bench([cached, large, view], bytes=3e9))
    assert [roofline.byte_rate(size) for size in (300_000, 40_000_000, 1e9)] == pytest.approx(
        [3e10, 4e9, 3e9]
    )
    assert [roofline.moves_its_bytes(each) for each in (cached, large, view)] == [True, True, False]
    assert "Not shown: 1 calls" in plots(roofline)
