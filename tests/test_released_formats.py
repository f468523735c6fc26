"""Files of a release, with neutral paths. They are never edited: a new format adds a folder."""

import json
from pathlib import Path

from runner_support import qualify

from op_test_base.formats import device_file, known, model, results, timings

FORMAT_1 = Path(__file__).parent / "released/format1"
OF_A_MODEL = Path(__file__).parent / "released/format1_models_and_timings"


def holds(now, then):
    """Later releases may add fields, at any depth."""
    if isinstance(then, dict):
        return all(holds(now[name], value) for name, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_results_open_with_every_field():
    run = results.read(FORMAT_1)
    stored = map(json.loads, (FORMAT_1 / "results.jsonl").read_text().splitlines())
    for record, fields in zip([run.header, *run.results], stored, strict=True):
        assert holds(json.loads(results.line(record)), fields)


def test_results_still_make_a_report(tmp_path):
    done = qualify(tmp_path, "report", FORMAT_1, "--out", "out")
    assert done.returncode == 1 and "2 of 6 tests went wrong, in abs, sin" in done.stdout
    assert "TestSin" in (tmp_path / "out/report.html").read_text("utf-8")


def test_known_failures_open():
    (entry,) = known.load(FORMAT_1 / "known.txt").matches(
        "npu_tests/test_unary.py::TestCos::test_output_float32"
    )
    assert entry.run and entry.reason.startswith("fail: cos on sim")


def test_a_device_file_opens():
    relaxation = device_file.Relaxation(("exp*",), ("float32",), "a lookup table", 10, 8, True)
    expected = device_file.DeviceFile({"abs": ("float32",)}, (relaxation,))
    assert device_file.load(FORMAT_1 / "device.toml") == expected


def test_a_capture_still_replays(tmp_path):
    done = qualify(
        tmp_path, "run", OF_A_MODEL / "tiny.calls", "--device=sim", NPU_SIM_FAULT="matmul_grad:zeros"
    )
    assert done.returncode == 1 and "1 of 12 tests went wrong, in matmul_grad" in done.stdout


def test_a_models_summary_opens_with_every_field(tmp_path):
    model.write(model.read(OF_A_MODEL), tmp_path)
    now, then = (json.loads((folder / "model.json").read_text()) for folder in (tmp_path, OF_A_MODEL))
    assert holds(now, then)


def test_timings_open_with_every_field(tmp_path):
    timings.save(tmp_path, timings.read(OF_A_MODEL))
    now, then = ((folder / "bench.jsonl").read_text().splitlines() for folder in (tmp_path, OF_A_MODEL))
    assert all(holds(json.loads(new), json.loads(old)) for new, old in zip(now, then, strict=True))
