"""Measure the speed targets on the simulated NPU, each as a ratio within this run. Use an idle machine."""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
import stopwatch

os.environ.update(NPU_TEST_DEVICE="sim", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def seconds_of(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def qualify(*arguments: str, program: Sequence[str] = ("-m", "op_test_base")) -> float:
    with tempfile.TemporaryDirectory() as out:
        return seconds_of(*program, "run", "--out", out, "-n", "1", *arguments)


def show(name: str, value: float, base: float, limit: float, unit: str = "s") -> None:
    verdict = "met" if value / base <= limit else "MISSED"
    print(
        f"{name}: {value:.2f} {unit} / {base:.2f} {unit} = {value / base:.2f} (at most {limit:g}: {verdict})",
        flush=True,
    )


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def one_kernel(device: str = "sim") -> None:
    arguments = ("--kernel", "softmax_grad", "--device", device)
    qualify(*arguments)  # builds the simulator and the index of kernels
    pairs = [(qualify(*arguments), seconds_of("-c", "import paddle")) for _ in range(5)]
    run, bare = (statistics.median(times) for times in zip(*pairs))
    show("run --kernel softmax_grad / import paddle", run, bare, 2.5)


def whole_suite() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ[stopwatch.FOLDER] = folder
        full = qualify(program=(stopwatch.__file__,))
        in_calls = sum(float(file.read_text().split()[-1]) for file in Path(folder).iterdir())
    share = in_fresh_process(stopwatch.share_without_logs)
    print(f"of {in_calls:.2f} s in Paddle's calls and references, the witness's logs take {1 - share:.1%}")
    show("full / its Paddle calls and references", full, in_calls * share, 1.5)
    show("quick / full", qualify("--level", "quick"), full, 0.2)


def memory() -> None:
    """The worker's resident size as each result arrives. Medians, since some tests need more meanwhile."""
    sizes: list[float] = []
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "op_test_base", "run", "--out", out, "--device", "sim:0"]
        run, file = psutil.Popen(command, stdout=subprocess.DEVNULL), Path(out, "results.jsonl")
        while run.poll() is None:
            time.sleep(0.2)
            with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
                size = max((child.memory_info().rss for child in run.children(recursive=True)), default=0)
                sizes += [size / 2**20] * (file.read_bytes().count(b"\n") - len(sizes))
    tenth = len(sizes) // 10
    levels = [statistics.median(sizes[part * tenth : (part + 1) * tenth]) for part in range(10)]
    print("the worker's MiB in each tenth of the tests:", *(f"{level:.0f}" for level in levels))
    show("its highest level in the second half / in the first", max(levels[5:]), max(levels[:5]), 1.1, "MiB")


def cost_of_a_gradient_check(elements: int) -> tuple[float, float]:
    """Seconds, and the rise of peak memory in MiB."""
    import resource

    import numpy as np

    from op_test_base import OpTest, Sample

    import paddle

    def check(size: int) -> float:
        class Tanh(OpTest):
            api, kernels, reference = paddle.tanh, ["tanh", "tanh_grad"], np.tanh

            def samples(self, make: Any) -> Iterator[Sample]:
                yield Sample(make(size))

        start = time.perf_counter()
        Tanh("test_grad_float32").debug()
        return time.perf_counter() - start

    check(10)
    before = psutil.Process().memory_info().rss
    seconds = check(elements)
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 2**20


def scaling() -> None:
    elements = 3_000_000
    # Medians, as for one kernel: half of the time goes to page faults, whose cost varies from run to run.
    pairs = [
        [in_fresh_process(cost_of_a_gradient_check, size) for size in (elements // 10, elements)]
        for _ in range(5)
    ]
    small, large = (statistics.median(seconds for seconds, _ in costs) for costs in zip(*pairs))
    peak = max(memory for _, (_, memory) in pairs)
    show("gradient check of 3,000,000 / 300,000 elements", large, small, 12)
    show(
        "its peak memory / input, output and both gradients in float64",
        peak,
        4 * elements * 8 / 2**20,
        10,
        "MiB",
    )


BENCHMARKS: dict[str, Callable[[], None]] = {
    "kernel": one_kernel,
    "scaling": scaling,
    "suite": whole_suite,
    "memory": memory,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BENCHMARKS, action="append")
    for name in parser.parse_args().only or BENCHMARKS:
        BENCHMARKS[name]()
