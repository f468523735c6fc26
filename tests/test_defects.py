"""A listed defect of Paddle's excuses a device only where the CPU is wrong too."""

import importlib
import sys

import pytest

from op_test_base.records.errors import SetupError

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


@pytest.mark.parametrize(("version", "status"), [(paddle.__version__, "skipped"), ("0.0.0", "fail")])
def test_an_unwritten_result_is_excused_only_under_a_listed_version(verdict, load, version, status):
    test_class = load(ENTRY.format("four").replace("3.3.1", version) + "unwritten = true\n")
    assert verdict(test_class, "test_paddle_defect_four", "abs:zeros").status == status


def test_a_crash_of_the_device_alone_is_not_excused(verdict, load, monkeypatch):
    test_class = load(ENTRY.format("four") + "crashes = true\n")
    monkeypatch.setenv("NPU_SIM_FAULT", "abs:crash")
    test = verdict(test_class, "test_paddle_defect_four")
    assert test.status == "fail" and "but not on the CPU" in test.message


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
