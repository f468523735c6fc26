"""The two files that people edit by hand."""

import pytest

from op_test_base.core import settings
from op_test_base.core.errors import SetupError
from op_test_base.core.result import Result
from op_test_base.formats import device_file, known

DEVICE = """\
format = 1
promised = ["softmax", "conv2d*"]

[[relax]]
kernels = ["matmul*"]
dtypes = ["float32"]
mantissa_bits = 10
reason = "立方单元 rounds to TF32"

[[relax]]
kernels = "*"
flush_denormals = true
units = 40
reason = "no denormals"
"""
KNOWN = """\
# 已知问题
ops/test_a.py::T::test[1]   # 精度 ticket #12
norun ops/test_b.py::*  # hangs
"""
SAVED_AS = {
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "spaces": lambda text: ("\t" + text.replace("\n", " \u00a0\n\n \u3000")).encode(),
}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "file"

    return save


def test_relaxations_and_promises_apply_where_they_say(saved, monkeypatch):
    monkeypatch.setenv(settings.DEVICE_FILE, str(saved(DEVICE)))
    device = device_file.current()
    tf32, flush = device.relaxations(["add", "matmul_grad"], "float32")
    assert str(tf32) == "matmul* in float32: 10 mantissa bits (立方单元 rounds to TF32)"
    assert (flush.units, flush.flush_denormals, flush.mantissa_bits) == (40, True, None)
    assert device.relaxations(["matmul"], "float16") == device.relaxations(["add"], "float32") == [flush]
    assert device.promises("conv2d_grad", "int8") and not device.promises("softmax_grad", "float32")
    monkeypatch.delenv(settings.DEVICE_FILE)
    assert device_file.current() == device_file.DeviceFile()


def test_a_promise_can_name_dtypes(saved):
    device = device_file.load(saved('[promised]\nsoftmax = ["float16"]\nabs = "*"'))
    assert device.promises("softmax", "float16") and device.promises("abs", "int64")
    assert not device.promises("softmax", "float64")


@pytest.mark.parametrize("encode", SAVED_AS.values(), ids=SAVED_AS)
def test_files_as_people_save_them(saved, encode):
    def meaning(listed):
        return [(entry.pattern, entry.reason, entry.run) for entry in listed.entries]

    assert device_file.load(saved(encode(DEVICE))) == device_file.load(saved(DEVICE))
    assert meaning(known.load(saved(encode(KNOWN)))) == meaning(known.load(saved(KNOWN)))


@pytest.mark.parametrize(
    "old, new, complaint",
    [
        ("format = 1", "format = 2", "line 1: format is 2"),
        ("promised", "promissed", "line 2: .*did you mean `promised`"),
        ('"softmax", "conv2d*"', '"softmax, conv2d"', "line 2: .*not a kernel name"),
        ('"float32"', '"fp32"', "line 6: 'fp32' is not a dtype"),
        ('["float32"]', "[]", "line 6: .*empty"),
        ("= 10", "= true", "line 7: mantissa_bits"),
        ("mantissa_bits = 10", "", "line 4: this relaxes nothing"),
        ('reason = "no denormals"', 'reason = " "', "line 10: .*needs a reason"),
        ('kernels = "*"', "", "line 10: .*needs kernels"),
        ("units = 40", "units = inf", "line 13: units"),
        ("units = 40", 'promised = ["abs"]', "line 13: move promised"),
        ("= true", '= "no"', "line 12: flush_denormals"),
        ("= true", "= True", "not valid TOML.*line 12"),
    ],
)
def test_a_bad_device_file_is_refused_with_its_line(saved, old, new, complaint):
    with pytest.raises(SetupError, match=complaint):
        device_file.load(saved(DEVICE.replace(old, new)))


@pytest.mark.parametrize(
    "content, complaint",
    [
        ("\nops/test_a.py::T::test\n", "line 2: .*needs a reason"),
        ("norun # why", "line 1: .*not a test id"),
        ("# npu-qualify known failures, format 2", "line 1: format is 2"),
        ("\n* # 精度".encode("gbk"), "line 2: .*UTF-8"),
    ],
)
def test_a_bad_known_failures_file_is_refused_with_its_line(saved, content, complaint):
    with pytest.raises(SetupError, match=complaint):
        known.load(saved(content))


def test_brackets_are_literal_and_only_failures_become_known(saved):
    listed = known.load(saved(KNOWN))
    assert not listed.matches("ops/test_a.py::T::test1")
    assert listed.barring("ops/test_b.py::A::b") and not listed.barring("ops/test_a.py::T::test[1]")
    for before, after in (("crash", "known"), ("pass", "pass"), ("unsupported", "unsupported")):
        result = Result("ops/test_a.py::T::test[1]", before)
        listed.apply(result)
        assert result.status == after
        assert result.known == (None if before == "unsupported" else "精度 ticket #12")


def test_a_written_file_covers_the_failures_and_keeps_its_lines(saved):
    path = saved(KNOWN.rstrip())
    results = [
        Result("ops/test_b.py::T::listed", "fail"),
        Result("ops/test_c.py::T::odd #\n*中 ", "fail", message="bad\x1b\nmore"),
        Result("ops/test_c.py::T::hang", "timeout"),
        Result("ops/test_c.py::T::fine", "pass"),
    ]
    assert known.extend(path, results, no_run=True) == 2
    assert known.extend(path, results, no_run=True) == 0
    assert path.read_text("utf-8").startswith(KNOWN)
    listed = known.load(path)
    assert [bool(listed.matches(result.id)) for result in results] == [True, True, True, False]
    assert listed.barring(results[2].id) and not listed.barring(results[1].id)
