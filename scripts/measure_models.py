"""Measure `capture` and `model` on the simulated NPU. Each measurement takes minutes to hours.

reach [WORKLOAD...]     whether the replay launches every kernel that the script launches
noise [SOURCE...]       whether `model` passes on an honest device that rounds in its own way
faults [SOURCE...]      how often `model` blames a planted fault alone, and in the right layer
habits [SCRIPT...]      how often it names a fault that begins at a random launch of a script in habits/
lines FOLDER            how many lines of paddle.api_tracer replay, drawn from the folder's .txt files
speed                   the time and memory of both commands, against the plain script
"""

from __future__ import annotations

import argparse
import json
import math
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from op_test_base.capture import catalogue
from op_test_base.formats import captures, results

HABITS = sorted(map(str, (Path(__file__).resolve().parent / "habits").glob("*.py")))
QUALIFY = [sys.executable, "-m", "op_test_base"]
ON_THE_SIMULATOR = (
    "from op_test_base import OpTest; import paddle, runpy, sys; "
    "paddle.set_device('npu'); runpy.run_path(sys.argv[1])"
)
# Every launch in the order of the run, from a watcher that judges nothing.
LAUNCH_ORDER = """
import json, sys
from op_test_base import OpTest, current_device
from op_test_base.capture import backward_trace, running, watcher
from op_test_base.formats.model import Job

class Log:
    def __init__(self, layer, shapes):
        self.layer, self.shapes = layer, shapes

    def receive(self, output, upstream):
        pass

    def launched(self, launches):
        order.extend([name, self.layer, self.shapes] for name in current_device().own_kernels(launches))

class Logger(watcher.Watcher):
    def __init__(self, device):
        super().__init__(device)
        self.passes = backward_trace.BackwardTrace(self, list)

    def forward(self, made):
        self.run(made, is_traced=True)
        log = Log(made.origin.layer, [list(each.shape) for each in made.tensors])
        log.launched(made.launches)
        self.passes.follow(made, log, in_full=True)

    def differentiate(self, request):
        with self.passes.during():
            return super().differentiate(request)

order = []
assert not running.run(Job(sys.argv[1]), Logger(current_device()))
json.dump(order, open(sys.argv[2], "w"))
"""
RESNET_STEPS = """
import sys, time, paddle
model = paddle.vision.models.resnet50()
optimizer = paddle.optimizer.Momentum(0.001, 0.9, model.parameters(), weight_decay=1e-4)
for _ in range(int(sys.argv[1])):
    logits = model(paddle.randn([2, 3, 224, 224]))
    paddle.nn.functional.cross_entropy(logits, paddle.randint(0, 1000, [2])).backward()
    optimizer.step()
    optimizer.clear_grad()
"""


@dataclass
class Ran:
    status: int
    seconds: float  # of the processor, in all of its processes
    peak: float  # MiB, of the largest of them
    output: str


def call(*command: Any, interval: float = 2.0, folder: str | None = None, **variables: str) -> Ran:
    """The workers are children of a server that nobody waits for, so they are sampled as they run."""
    seconds, peak = dict[int, float](), 0
    with tempfile.TemporaryFile("w+") as output:
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **variables}
        process = psutil.Popen(
            list(map(str, command)), cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT
        )
        while True:
            try:
                for each in (process, *process.children(recursive=True)):
                    seconds[each.pid], peak = sum(each.cpu_times()[:2]), max(peak, each.memory_info().rss)
                status = process.wait(interval)
                break
            except (psutil.TimeoutExpired, psutil.NoSuchProcess):
                if (status := process.poll()) is not None:
                    break
        output.seek(0)
        return Ran(status, sum(seconds.values()), peak / 2**20, output.read())


def traced(path: Path) -> Counter[tuple[str, ...]]:
    counts = Counter(tuple(line.split()[:2]) for line in path.read_text().splitlines())
    path.unlink()
    return counts


def reach(args: argparse.Namespace, out: Path) -> None:
    trace: dict[str, Any] = {"NPU_SIM_TRACE": str(out / "trace"), "NPU_TEST_DEVICE": "sim"}
    for name in args.names or catalogue.workloads():
        call(sys.executable, "-c", ON_THE_SIMULATOR, catalogue.source(name).path, **trace)
        launched = traced(out / "trace")
        ran = call(*QUALIFY, "run", name, "--out", out, **trace)
        capture = captures.read(catalogue.source(f"{name}.calls").path)
        # The probes launch kernels too, so a kernel has to be in a captured call as well as in the trace.
        listed = {
            (kernel, dtype): each.left_out for each in capture.calls for kernel, dtype, _ in each.launches()
        }
        reached = {pair for pair in traced(out / "trace") if listed.get(pair) == ""}  # type: ignore[arg-type]
        others = {pair: count for pair, count in launched.items() if pair not in reached}
        print(
            f"{name}: exit status {ran.status}; {len(launched) - len(others)} of {len(launched)} "
            f"(kernel, dtype) pairs are reached; "
            f"the others make {sum(others.values())} of {launched.total()} launches"
        )
        for pair, count in others.items():
            print(f"    {' '.join(pair)}, {count} times: {listed.get(pair) or 'NO REASON IS LISTED'}")  # type: ignore[arg-type]


def noise(args: argparse.Namespace, out: Path) -> None:
    for source in args.names or [*catalogue.workloads(), *HABITS]:
        kept = out / (name := Path(source).stem)
        ran = call(*QUALIFY, "model", source, "--device=sim", "--out", kept, NPU_SIM_NOISE=str(args.seed + 1))
        counts = Counter(result.status.value for result in results.read(kept).results)
        found = json.loads((kept / "model.json").read_text())
        print(
            f"{name}: exit status {ran.status}, {dict(counts)}, {len(found['unjudged'])} unjudged, "
            f"first step {found['first_step']}, {ran.seconds:.0f} s, {ran.peak:.0f} MiB"
        )
        if ran.status:
            print(ran.output)


def faults(args: argparse.Namespace, out: Path) -> None:
    """Each kernel of a workload is as likely as any other. Half of the faults need one of its real shapes."""
    rng, right = random.Random(args.seed), 0
    for number in range(1, args.count + 1):
        name = rng.choice(args.names or catalogue.workloads())
        if not (path := out / f"{name}.json").exists():
            call(sys.executable, "-c", LAUNCH_ORDER, name, path, NPU_TEST_DEVICE="sim")
        order = json.loads(path.read_text())
        kernel = rng.choice(sorted({launch[0] for launch in order}))
        fault = f"{kernel}:{rng.choice(['last_element', 'garbage'])}"
        struck = [launch for launch in order if launch[0] == kernel]
        shape: list[int] = max(rng.choice(struck)[2], key=math.prod, default=[])
        if rng.random() < 0.5 and math.prod(shape) > 1:
            fault += f":shape={'x'.join(map(str, shape))}"
            struck = [launch for launch in struck if shape in launch[2]]
        ran = call(*QUALIFY, "model", name, "--device=sim", "--out", out, NPU_SIM_FAULT=fault)
        found = json.loads((out / "model.json").read_text())
        first = found["first_divergence"] or {"kernel": None, "where": ""}
        layer = first["where"].rpartition(" at ")[0]
        is_right = (ran.status, found["wrong"], first["kernel"], layer) == (1, [kernel], kernel, struck[0][1])
        right += is_right
        miss = "" if is_right else f": MISSED; blamed {found['wrong']} in {layer!r}, not {struck[0][1]!r}"
        print(f"{right} of {number}  {name} {fault}{miss}")


def habits(args: argparse.Namespace, out: Path) -> None:
    """The simulator's own trace of a plain run says what a script launches, and how often."""
    counts: Counter[str] = Counter()
    for script in map(Path, args.names or HABITS):
        rng, script = random.Random(f"{args.seed} {script.stem}"), script.resolve()
        with tempfile.TemporaryDirectory() as folder:
            trace = {"NPU_SIM_TRACE": str(out / "trace"), "NPU_TEST_DEVICE": "sim"}
            plain = call(sys.executable, "-c", ON_THE_SIMULATOR, script, interval=0.2, folder=folder, **trace)
        assert not plain.status, plain.output
        launched: Counter[str] = Counter()
        for (kernel, _), count in traced(out / "trace").items():
            launched[kernel] += count
        for kernel in rng.sample(sorted(launched), min(args.kernels, len(launched))):
            fault = (
                f"{kernel}:{rng.choice(['last_element', 'garbage'])}:call={rng.randint(1, launched[kernel])}"
            )
            with tempfile.TemporaryDirectory() as folder:
                ran = call(
                    *QUALIFY,
                    "model",
                    script,
                    "--device=sim",
                    interval=0.2,
                    folder=folder,
                    NPU_SIM_FAULT=fault,
                )
                found = json.loads(Path(folder, "npu-results/model.json").read_text())
            outcome = (
                "PASSED"
                if not ran.status
                else "named alone"
                if found["wrong"] == [kernel]
                else "not named alone"
            )
            counts[outcome] += 1
            print(
                f"{script.stem} {fault}: {outcome}"
                + f"; blamed {found['wrong']}" * (outcome != "named alone")
            )
    print(f"{counts.total()} faults: {dict(counts)}")


def lines(args: argparse.Namespace, out: Path) -> None:
    def elements(line: str) -> int:
        shapes = re.findall(r"Tensor\((?:paddle.Size\()?\[([\d, ]*)\]", line)
        return sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)

    texts = (
        path.read_text(errors="replace") for folder in args.names for path in Path(folder).rglob("*.txt")
    )
    known = sorted(
        {line.strip() for text in texts for line in text.split("\n") if line.startswith("paddle.")}
    )
    small = [line for line in known if elements(line) <= args.most_elements]
    print(f"{len(small):,} of {len(known):,} distinct lines have at most {args.most_elements:,} elements")
    drawn, calls = random.Random(args.seed).sample(small, args.count), out / "lines.calls"
    (out / "lines.txt").write_text("\n".join(drawn))
    captured = call(*QUALIFY, "capture", out / "lines.txt", "--out", calls)
    ran = call(*QUALIFY, "run", calls, "--device=sim", "--out", out, NPU_SIM_NOISE="1")
    print("tracebacks:", (captured.output + ran.output).count("Traceback"))
    reasons: Counter[str] = Counter()
    for entry in captures.read(calls).calls:
        if entry.left_out:
            reasons[entry.left_out.partition(":")[0]] += entry.count
    print("left out of the capture:", dict(reasons))
    tests = [each for each in results.read(out).results if "::left_out::" not in each.id]
    print("calls:", dict(sum((Counter(each.calls) for each in tests), Counter())))
    print("tests:", dict(Counter(each.status for each in tests)))
    for each in tests:
        for text in [problem.describe("sim", each.dtype) for problem in each.problems] + each.lost:
            print(f"{each.id}: {text[:600]}")
        if each.status in ("skipped", "unsupported"):
            print(f"{each.id}: {each.status}, {each.samples} calls: {each.message[:200]}")


def speed(_: argparse.Namespace, out: Path) -> None:
    (script := out / "steps.py").write_text(RESNET_STEPS)
    commands: dict[str, list[Any]] = {
        "plain": [sys.executable, script],
        "capture": [*QUALIFY, "capture", script, "--out", out / "steps.calls", "--"],
        "model": [*QUALIFY, "model", script, "--device=sim", "--out", out, "--"],
    }
    for name, command in commands.items():
        for steps in (1, 4, 8):
            ran = call(*command, steps, interval=0.1)
            print(f"{name}, {steps} steps: exit status {ran.status}, {ran.seconds:.1f} s, {ran.peak:.0f} MiB")


def main() -> None:
    measurements = {each.__name__: each for each in (reach, noise, faults, habits, lines, speed)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--count", type=int, default=100, help="of faults or of lines")
    parser.add_argument("--kernels", type=int, default=10, help="of each script in `habits`")
    parser.add_argument("--most-elements", type=int, default=1 << 20, help="in the tensors of a line")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the results there")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with tempfile.TemporaryDirectory() as scratch:
        (out := args.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        measurements[args.measurement](args, out.resolve())


if __name__ == "__main__":
    main()
