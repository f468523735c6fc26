"""What further workers gain, and how quickly `run --kernel` answers.

    python scripts/bench_workers.py [--device sim] [--level full] [--shard 1/1] [workers] [startup]

One worker is held against two on two cards, and against as many as the default puts on one card. The
simulated card is much faster than its host: its kernels take a small part of a test. All figures are ratios
of wall times taken in this one run. It needs two idle cores.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time

from bench_speed import one_kernel

from op_test_base.formats import results

RUN = [sys.executable, "-m", "op_test_base", "run"]


def seconds(command: list[str]) -> float:
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr}")
    return time.perf_counter() - started


def fastest(commands: list[list[str]], repeat: int) -> list[float]:
    """In turns, so that a change in the machine's load falls on all commands alike."""
    rounds = [[seconds(command) for command in commands] for _ in range(repeat)]
    return [min(times) for times in zip(*rounds)]


def workers(device: str, level: str, shard: str, repeat: int, folder: str) -> None:
    # Tests on several cards would run on one side only.
    run = [*RUN, "--level", level, "--shard", shard, "-k", "not (collective or parallel or between_cards)"]
    ways = {"one worker": ("0", "-n1"), "two cards": ("0,1", "-n2"), "one card, by default": ("0",)}
    commands = [
        [*run, *count, "--device", f"{device}:{cards}", "--out", f"{folder}/{number}"]
        for number, (cards, *count) in enumerate(ways.values())
    ]
    times = fastest(commands, repeat)
    alone, *others = ({r.id: r.status for r in results.read(command[-1]).results} for command in commands)
    for other in others:
        if alone != other:
            sys.exit(f"the verdicts differ: {sorted(alone.items() ^ other.items())[:10]}")
    for name, time_taken in zip(ways, times):
        print(f"{len(alone)} tests, {name}: {time_taken:.1f} s, {times[0] / time_taken:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("figures", nargs="*", metavar="workers|startup", help="default: both")
    parser.add_argument("--device", default="sim", help="a device type with two cards")
    parser.add_argument("--level", default="full", help="for the two-worker figure")
    parser.add_argument("--shard", default="1/1", help="for the two-worker figure")
    parser.add_argument("--repeat", type=int, default=1, help="for the two-worker figure")
    args = parser.parse_args()
    if set(args.figures) - {"workers", "startup"}:
        parser.error("the figures are workers and startup")
    if args.figures != ["workers"]:
        one_kernel(args.device)
    if args.figures != ["startup"]:
        with tempfile.TemporaryDirectory() as folder:
            seconds([*RUN, "--kernel", "softmax_grad", "--device", args.device, "--out", folder])  # a warm-up
            workers(args.device, args.level, args.shard, args.repeat, folder)


if __name__ == "__main__":
    main()
