"""How well `diff` tells a slower kernel from noise, and how well `bench` measures a known delay.

    python scripts/bench_regressions.py [--trials 20] [--keep DIR]

Each trial runs `bench` twice on 50 kernels of the simulated NPU: once sound, and once with one kernel made
1.5 times slower. Another process loads the machine now and then.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from op_test_base.formats import timings
from op_test_base.tools.bench.changes import Changes

_NAMES = """
    abs acos acosh asin asinh atan atanh ceil cos cosh elu erf exp expm1 floor gelu hard_shrink hardsigmoid
    hardswish hardtanh leaky_relu log log10 log1p log2 logsigmoid mish reciprocal relu relu6 round rsqrt
    selu sigmoid sign silu sin sinh softplus softshrink softsign sqrt square stanh swish tan tanh
    tanh_shrink thresholded_relu trunc
"""
KERNELS = _NAMES.split()
DELAYS = (200, 1000, 5000)  # microseconds


def bench(
    out: Path, kernels: Sequence[str], fault: str = "", keyword: str = "output_float32"
) -> timings.Bench:
    """A folder that holds a finished run is not run again."""
    if not (out / "report.html").exists():
        command = [
            sys.executable,
            "-m",
            "op_test_base",
            "bench",
            "--device=sim",
            f"--out={out}",
            "-k",
            keyword,
        ]
        command += [f"--kernel={kernel}" for kernel in kernels]
        subprocess.run(command, env={**os.environ, "NPU_SIM_FAULT": fault}, check=True, capture_output=True)
    return timings.read(out)


def load_now_and_then() -> None:
    chance, values = random.Random(0), np.ones(1 << 22)
    while True:
        time.sleep(chance.uniform(1, 6))
        end = time.monotonic() + chance.uniform(0.5, 3)
        while time.monotonic() < end:
            np.sin(values)


def regressions(trials: int, seed: int, folder: Path) -> None:
    named = quiet = 0
    old = bench(folder / "sound-0", KERNELS)
    for trial, kernel in enumerate(random.Random(seed).sample(KERNELS, trials), 1):
        slowed = Changes(old, bench(folder / f"slow-{trial}", KERNELS, f"{kernel}:slower=1.5"))
        again = Changes(old, old := bench(folder / f"sound-{trial}", KERNELS))
        named, quiet = named + (slowed.slower_kernels == [kernel]), quiet + (not again.regressed)
        print(f"{kernel} slowed: {slowed.conclusion} Sound: {again.conclusion}", flush=True)
    print(f"named alone in {named} of {trials} trials; no false regression in {quiet} of {trials}")


def delays(folder: Path) -> None:
    """On the quickest call of each kernel, where the delay is most of the time."""
    kernels = ["relu", "relu_grad"]
    sound = bench(folder / "delay-0", kernels, keyword="float32")
    for delay in DELAYS:
        fault = ",".join(f"{kernel}:delay={delay}" for kernel in kernels)
        late = {
            each.key: each for each in bench(folder / f"delay-{delay}", kernels, fault, "float32").timings
        }
        for kernel in kernels:
            quickest = min(
                (t for t in sound.timings if t.kernel == kernel and t.is_timed), key=lambda t: t.seconds
            )
            added = (late[quickest.key].seconds - quickest.seconds) * 1e6
            print(
                f"{kernel}: a delay of {delay} µs adds {added:.0f} µs ({added / delay - 1:+.1%})", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=20, choices=range(len(KERNELS) + 1), metavar="N")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here, and reuse them")
    parser.add_argument("--seed", type=int, default=0, help="of the kernels that are slowed")
    options = parser.parse_args()
    with contextlib.nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as folder:
        delays(Path(folder))
        multiprocessing.Process(target=load_now_and_then, daemon=True).start()
        if options.trials:
            regressions(options.trials, options.seed, Path(folder))


if __name__ == "__main__":
    main()
