"""A listed defect of Paddle's excuses a device only where it does what the CPU does."""

import importlib
import sys

import pytest

from op_test_base.core.errors import SetupError

import paddle

SOURCE = """
import numpy as np
from op_test_base import OpTest, Sample
import paddle

class TestAbs(OpTest):
    api = paddle.abs
    kernels = ["abs"]
    dtypes = ["float32"]

    def reference(self, x):
        return np.abs(x) * (x.size != 3)  # stands for a sample on which Paddle is wrong

    def samples(self, make):
        yield Sample(make(5))
        yield Sample(make(3)).named("three")
        yield Sample(make(4)).named("four")
        yield Sample(make(19)).named("many")
"""
ENTRY = '[{0}]\nreason = "stated reason"\npaddle = ["3.3.1"]\ntests = ["TestA*"]\nsamples = ["{0}"]\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(listing):
        (tmp_path / "test_defective.py").write_text(SOURCE)
        (tmp_path / "paddle_defects").mkdir()
        (tmp_path / "paddle_defects/test_defective.toml").write_bytes(listing.encode())
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("test_defective").TestAbs

    yield load
    sys.modules.pop("test_defective", None)


def test_an_unlisted_disagreement_fails(verdict, load):
    assert verdict(load(""), "test_output_float32").status == "fail"


def test_a_listed_sample_moves_to_a_test_of_its_own(verdict, load):
    test_class = load("\ufeff" + "".join(map(ENTRY.format, ["three", "four", "typo"])).replace("\n", "\r\n"))
    assert verdict(test_class, "test_output_float32").status == "pass"
    excused = verdict(test_class, "test_paddle_defect_three")
    assert excused.status == "skipped" and "stated reason" in excused.message
    assert (
        verdict(test_class, "test_paddle_defect_three", "abs:zeros").status == "pass"
    )  # right by the reference
    assert verdict(test_class, "test_paddle_defect_four").status == "pass"
    assert verdict(test_class, "test_paddle_defect_four", "abs:zeros").status == "fail"
    assert "no sample has a label" in verdict(test_class, "test_paddle_defect_typo").message


def test_a_sample_stays_in_its_test_under_a_paddle_that_is_known_to_be_right(verdict, load):
    test_class = load(ENTRY.format("three") + f'not_in = ["{paddle.__version__}"]\n')
    assert verdict(test_class, "test_output_float32").status == "fail"
    assert not hasattr(test_class, "test_paddle_defect_three")


@pytest.mark.parametrize(
    ("version", "fault", "status"),
    [
        (paddle.__version__, "tail_unwritten", "skipped"),
        (paddle.__version__, "zeros", "fail"),
        ("0.0.0", "tail_unwritten", "fail"),
    ],
)
def test_only_an_unwritten_result_is_excused_as_one(verdict, load, version, fault, status):
    test_class = load(ENTRY.format("many").replace("3.3.1", version) + "unwritten = true\n")
    assert verdict(test_class, "test_paddle_defect_many", f"abs:{fault}").status == status


@pytest.mark.parametrize("fault", ["garbage", "scaled", "error", "overrun", "wrong_shape", "garbage:static"])
@pytest.mark.parametrize(
    ("method", "more"), [("test_paddle_defect_three", ""), ("test_output_float32", "stays = true")]
)
def test_a_device_that_is_wrong_in_another_way_than_the_cpu_is_not_excused(
    verdict, load, fault, method, more
):
    test_class = load(ENTRY.format("three") + more)
    assert verdict(test_class, method).status == "skipped"
    assert verdict(test_class, method, f"abs:{fault}:shape=3").result.blamed == ["abs"]


def test_a_crash_of_the_device_alone_is_not_excused(verdict, load, monkeypatch):
    test_class = load(ENTRY.format("four") + "crashes = true\n")
    monkeypatch.setenv("NPU_SIM_FAULT", "abs:crash")
    test = verdict(test_class, "test_paddle_defect_four")
    assert test.status == "fail" and "on the CPU it survives" in test.message


@pytest.mark.parametrize(
    "mistake",
    [
        "[x]\nreason = 'alone'",
        "[x",
        ENTRY.format("x") + "dtypes = 'float32'",
        "[x]\nreason = ''\npaddle = []\ntests = []\nsamples = []",
    ],
)
def test_a_bad_listing_is_refused_with_its_file_name(load, mistake):
    with pytest.raises(SetupError, match="test_defective.toml"):
        load(mistake)
