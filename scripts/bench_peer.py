"""Run a vendor's suite under Paddle's op_test.py and under ours: the same device, one process at a time.

    python scripts/bench_peer.py SUITE PEER --device sim --exclude '*parallel*'

PEER is a folder with Paddle's op_test.py, the modules it imports and the suite's `white_list`.
Times are CPU seconds (user and system, all threads), so a busy machine does not bend the ratio.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import types
import unittest
from pathlib import Path
from typing import Any

from op_test_base import bootstrap as startup
from op_test_base.core import settings
from op_test_base.formats import results

CONV2D = """
import numpy as np, paddle
from op_test import OpTest

class TestConv2dFirst(OpTest):  # pays for what a process does once
    use_custom_device, size = True, 4

    def setUp(self):
        self.op_type = "conv2d"
        self.inputs = {{
            "Input": np.random.rand(2, 8, self.size, self.size),
            "Filter": np.random.rand(8, 8, 3, 3),
        }}
        self.attrs = {{"strides": [1, 1], "paddings": [0, 0], "dilations": [1, 1], "groups": 1}}
        self.outputs = {{"Output": np.zeros((2, 8, self.size - 2, self.size - 2))}}

    def test_check_grad(self):
        place = paddle.CustomPlace({device_type!r}, 0)
        self.check_grad_with_place(
            place, ["Input"], "Output", max_relative_error=0.03, numeric_place=paddle.CPUPlace()
        )

class TestConv2dTimed(TestConv2dFirst):
    size = 25
"""


def run_file(file: Path, peer: Path | None, limit: int, out: Path) -> None:
    """In a process of its own, as a vendor's CMake files run it. Writes a line for each test."""
    resource.setrlimit(resource.RLIMIT_CPU, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.path.insert(0, str(file.parent))
    if peer:
        sys.path.insert(1, str(peer))
        sys.modules["tests"] = package = types.ModuleType("tests")
        package.__path__ = [str(peer)]
        if settings.device() == settings.DeviceSpec("sim"):
            npu = types.SimpleNamespace(version=lambda: {"cann": "8.0.0"})
            sys.modules["paddle_custom_device"] = types.SimpleNamespace(npu=npu)  # type: ignore[assignment]
    else:
        importlib.import_module("op_test_base.compat").install()
    module = importlib.import_module(file.stem)
    base = importlib.import_module("op_test" if "op_test" in sys.modules else "tests.op_test").OpTest
    with out.open("w", buffering=1) as lines:
        for name, cls in sorted(vars(module).items()):
            if not (isinstance(cls, type) and issubclass(cls, unittest.TestCase)):
                continue
            outcome = _Timed(f"{file.name}::{name}", issubclass(cls, base), lines)
            unittest.TestLoader().loadTestsFromTestCase(cls).run(outcome)


class _Timed(unittest.TestResult):
    def __init__(self, prefix: str, is_op_test: bool, lines: Any) -> None:
        super().__init__()
        self.prefix, self.is_op_test, self.lines = prefix, is_op_test, lines

    def startTest(self, test: unittest.TestCase) -> None:
        self.errors, self.failures, self.skipped = [], [], []
        self.started = time.process_time()

    def stopTest(self, test: unittest.TestCase) -> None:
        problems = self.errors + self.failures
        line = {
            "id": f"{self.prefix}::{test._testMethodName}",
            "status": "fail" if problems else "skipped" if self.skipped else "pass",
            "op_test": self.is_op_test,
            "cpu": time.process_time() - self.started,
            "message": problems[0][1][-400:] if problems else "",
        }
        print(json.dumps(line), file=self.lines)


def cpu_seconds_of(command: list[str]) -> tuple[float, int]:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    status = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).returncode
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, status


def measure(file: Path, peer: Path | None, limit: int, record: Path) -> tuple[dict[str, Any], list[Any]]:
    """The process's CPU seconds and exit status, and its tests. What `record` holds is not run again."""
    tests, done = record / f"{file.name}.jsonl", record / f"{file.name}.done"
    if not done.exists():
        record.mkdir(parents=True, exist_ok=True)
        tests.write_text("")
        arguments = [file, peer or "", limit, tests]
        seconds, status = cpu_seconds_of([sys.executable, __file__, "--child", *map(str, arguments)])
        done.write_text(json.dumps({"cpu": seconds, "exit": status}))
    lines = tests.read_text().splitlines() if tests.exists() else []
    return json.loads(done.read_text()), list(map(json.loads, lines))


def compare_suite(files: list[Path], peer: Path, limit: int, record: Path, scratch: Path) -> None:
    measured = [measure(file, peer, limit, record) for file in files]
    # A test that the limit cut short counts on neither side.
    starts = [
        process["cpu"] - sum(test["cpu"] for test in tests) if process["exit"] == 0 else None
        for process, tests in measured
    ]
    usual_start = statistics.median(start for start in starts if start is not None)
    peer_seconds, targets, passed = 0.0, [], []
    for file, start, (_, tests) in zip(files, starts, measured):
        if own := [test for test in tests if test["op_test"]]:
            peer_seconds += (start or usual_start) + sum(test["cpu"] for test in own)
            targets += [str(file.parent / test["id"]) for test in own]
            passed += [test["id"] for test in own if test["status"] == "pass"]
    command = [sys.executable, "-m", "op_test_base", "run", *targets, "--out", str(scratch / "ours")]
    our_seconds, _ = cpu_seconds_of(command)
    ours = {result.id.rpartition("/")[2]: result for result in results.read(scratch / "ours").results}
    lost = [name for name in passed if name not in ours or ours[name].status != "pass"]
    print(
        f"{len(targets)} OpTest tests of {len(files)} files; {starts.count(None)} ended early under the peer"
    )
    print(
        f"peer {peer_seconds:.1f} s, ours {our_seconds:.1f} s: {peer_seconds / our_seconds:.1f} times as fast"
    )
    print(f"{len(passed) - len(lost)} of the {len(passed)} that pass under the peer pass under ours")
    for name in lost:
        print(f"  {name}: {ours[name].message.splitlines()[0][:200] if name in ours else 'not run'}")


def compare_conv2d(device_type: str, peer: Path, scratch: Path) -> None:
    file = scratch / "test_conv2d_benchmark.py"
    file.write_text(CONV2D.format(device_type=device_type))
    (_, theirs), (_, ours) = (
        measure(file, side, 3600, scratch / str(bool(side)))[1] for side in (peer, None)
    )
    print(
        f"conv2d gradient, 10,000 elements: peer {theirs['cpu']:.2f} s ({theirs['status']}), "
        f"ours {ours['cpu']:.3f} s ({ours['status']}): {theirs['cpu'] / ours['cpu']:.0f} times as fast"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", type=Path, help="a folder of test_*.py files")
    parser.add_argument("peer", type=Path)
    parser.add_argument("--device", type=settings.DeviceSpec.parse, required=True)
    parser.add_argument(
        "--exclude", action="append", default=[], metavar="GLOB", help="leave out these files"
    )
    parser.add_argument("--sample", type=int, metavar="N", help="only the first N files of a seeded shuffle")
    parser.add_argument(
        "--limit", type=int, default=600, metavar="S", help="CPU seconds a file, for the peer"
    )
    parser.add_argument(
        "--record", type=Path, metavar="DIR", help="keep the peer's runs here, and reuse them"
    )
    options = parser.parse_args()
    peer = options.peer.resolve()
    files = sorted(options.suite.resolve().glob("test_*.py"))
    files = [file for file in files if not any(map(file.match, options.exclude))]
    if not files or not (peer / "op_test.py").is_file():
        parser.error("SUITE must hold test_*.py files, and PEER an op_test.py")
    random.Random(0).shuffle(files)
    os.environ.update({settings.DEVICE: str(options.device), "OMP_NUM_THREADS": "1"})
    startup.prepare()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        record = (options.record or scratch / "peer").resolve()
        if options.sample != 0:
            compare_suite(files[: options.sample], peer, options.limit, record, scratch)
        compare_conv2d(options.device.device_type, peer, scratch)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        file_name, peer_name, seconds, out_name = sys.argv[2:]
        run_file(Path(file_name), Path(peer_name) if peer_name else None, int(seconds), Path(out_name))
    else:
        main()
