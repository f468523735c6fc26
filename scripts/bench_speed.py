"""Measure the speed of the harness on the simulated NPU, as ratios within this run. Use an idle machine."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
import stopwatch

from op_test_base.formats import results

WORKERS = 2
os.environ.update(NPU_TEST_DEVICE="sim", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def seconds_of(*arguments: str, status: int = 0, **variables: str) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, env={**os.environ, **variables})
    if done.returncode != status:
        sys.exit(f"{' '.join(arguments)} exited with {done.returncode}:\n{done.stdout[-2000:].decode()}")
    return time.perf_counter() - start


def qualify(command: str, *arguments: str, **keywords: Any) -> float:
    with tempfile.TemporaryDirectory() as out:
        return seconds_of("-m", "op_test_base", command, "--out", out, *arguments, **keywords)


def bare_import() -> float:
    return seconds_of("-c", "import paddle")


def medians(*measures: Callable[[], float]) -> list[float]:
    """In turns, so that a change in the machine's load falls on all alike."""
    return [statistics.median(times) for times in zip(*([each() for each in measures] for _ in range(5)))]


def show(name: str, value: float, base: float, unit: str = "s") -> None:
    print(f"{name}: {value:.2f} {unit} / {base:.2f} {unit} = {value / base:.2f}", flush=True)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def one_kernel(device: str = "sim") -> None:
    for command, kernel in (("run", "softmax_grad"), ("bench", "softmax")):
        measure = partial(qualify, command, "--kernel", kernel, "--device", device)
        measure()  # builds the simulator and the index of kernels
        seconds, bare = medians(measure, bare_import)
        show(f"{command} --kernel {kernel} / import paddle", seconds, bare)


def crashes() -> None:
    """Each of these tests has one call at the level quick."""
    arguments = (
        "run",
        "npu_tests/test_activation.py",
        "--level",
        "quick",
        "-k",
        "output_float32",
        "--explain=0",
    )
    with tempfile.TemporaryDirectory() as out:
        crashing = partial(seconds_of, "-m", "op_test_base", *arguments, "--out", out, status=1)
        kernels = "relu", "relu6", "gelu", "silu", "elu", "selu", "mish", "softplus", "softsign", "leaky_relu"
        fault = ",".join(f"{kernel}:crash" for kernel in kernels)
        bad, sound, bare = medians(
            partial(crashing, NPU_SIM_FAULT=fault), partial(qualify, *arguments), bare_import
        )
        count = sum(result.calls.get("crash", 0) for result in results.read(out).results)
    show(
        f"one of {count} crashes, with the rerun that confirms it / import paddle",
        (bad - sound) / count,
        bare,
    )


def large_report() -> None:
    """A run with planted faults, repeated under other file names."""
    count = 265_000
    with tempfile.TemporaryDirectory() as out:
        arguments = ("run", "--shard", "1/40", "--out", out)
        seconds_of("-m", "op_test_base", *arguments, status=1, NPU_SIM_FAULT="*:last_element:complex128")
        run = results.read(out)
        copies = (replace(r, id=f"{number}_{r.id}") for number in itertools.count() for r in run.results)
        header = replace(run.header, planned=count)
        with open(Path(out, results.FILE_NAME), "w") as file:
            file.write(results.line(header))
            file.writelines(map(results.line, itertools.islice(copies, count)))
        report = subprocess.Popen(
            [sys.executable, "-m", "op_test_base", "report", out], stdout=subprocess.DEVNULL
        )
        peak = os.wait4(report.pid, 0)[2].ru_maxrss * 1024
    print(f"the report of {count:,} results: {peak / 1e6:.0f} MB at its peak", flush=True)


def whole_suite() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(stopwatch.SITE)
        variables = {stopwatch.FOLDER: folder, "PYTHONPATH": f"{folder}:{Path(stopwatch.__file__).parent}"}
        full = qualify("run", f"-n{WORKERS}", **variables)
        in_calls = sum(float(file.read_text()) for file in Path(folder).glob("*.seconds"))
    share = in_fresh_process(stopwatch.share_without_logs)
    print(f"of {in_calls:.2f} s in Paddle's calls and references, the trace's logs take {1 - share:.1%}")
    show("full / its Paddle calls and references", full * WORKERS, in_calls * share)
    show("quick / full", qualify("run", f"-n{WORKERS}", "--level", "quick"), full)


def memory() -> None:
    """The worker's resident size as each result arrives. Medians, since some tests need more meanwhile."""
    sizes: list[float] = []
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "op_test_base", "run", "--out", out, "--device", "sim:0", "-n1"]
        run, file = psutil.Popen(command, stdout=subprocess.DEVNULL), Path(out, "results.jsonl")
        while run.poll() is None:
            time.sleep(0.2)
            with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
                size = max((child.memory_info().rss for child in run.children(recursive=True)), default=0)
                sizes += [size / 2**20] * (file.read_bytes().count(b"\n") - len(sizes))
    tenth = len(sizes) // 10
    levels = [statistics.median(sizes[part * tenth : (part + 1) * tenth]) for part in range(10)]
    print("the worker's MiB in each tenth of the tests:", *(f"{level:.0f}" for level in levels))
    show("its highest level in the second half / in the first", max(levels[5:]), max(levels[:5]), "MiB")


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
    show("gradient check of 3,000,000 / 300,000 elements", large, small)
    show(
        "its peak memory / input, output and both gradients in float64",
        peak,
        4 * elements * 8 / 2**20,
        "MiB",
    )


BENCHMARKS: dict[str, Callable[[], None]] = {
    "kernel": one_kernel,
    "crashes": crashes,
    "report": large_report,
    "scaling": scaling,
    "suite": whole_suite,
    "memory": memory,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BENCHMARKS, action="append")
    for name in parser.parse_args().only or BENCHMARKS:
        BENCHMARKS[name]()
