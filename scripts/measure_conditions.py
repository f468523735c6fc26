"""Measure on faults that `mutate --conditions N --out FILE` has planted: the search, and the explanations.

python scripts/measure_conditions.py search FILE     # for 60 s on each kernel whose fault `full` missed
python scripts/measure_conditions.py explain FILE    # judge the explanation of each fault that it caught
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import Any

os.environ.update(NPU_TEST_DEVICE="sim", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GLOG_minloglevel="1")

from op_test_base.core.condition import Condition
from op_test_base.formats import results
from op_test_base.operators import facts
from op_test_base.supervisor.process import Died, Process
from op_test_base.tools.mutate.conjunctions import Comparison

EACH_SIDE, AGREEMENT = 50, 0.95


@contextlib.contextmanager
def started(mutant: dict[str, str], *arguments: str) -> Iterator[tuple[subprocess.Popen, Path]]:
    variables = {**os.environ, "NPU_SIM_FAULT": f"{mutant['kernel']}:{mutant['fault']}"}
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "op_test_base", *arguments, "-n", "1", "--out", out]
        with subprocess.Popen(
            command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            yield process, Path(out, results.FILE_NAME)


def search(mutant: dict[str, str], seconds: str) -> str:
    """The search is stopped at its first find."""
    arguments = ("search", "--kernel", mutant["kernel"], "--seconds", seconds, "--explain", "0")
    with started(mutant, *arguments) as (process, file):
        while True:
            has_ended = process.poll() is not None
            if file.exists() and any(mutant["kernel"] in each.blamed for each in results.read(file).results):
                process.terminate()
                return "caught"
            if has_ended:
                return "missed"
            time.sleep(0.5)


def explain(mutant: dict[str, str]) -> str:
    with started(mutant, "run", mutant["test"]) as (process, file):
        process.wait()
        problems = [each for result in results.read(file).results for each in result.problems]
        is_suggested = file.with_name("suggested-limits.toml").exists()
    conditions = {tuple(each.when) for each in problems if each.when is not None}
    if not conditions:
        return "no explanation"
    said = [Condition(when) for when in conditions]
    mutant["said"] = " or ".join(f"({each})" for each in said)
    answers = fresh_calls(mutant, said)
    sides = [
        [is_said == planted for planted, is_said in answers if planted == side][:EACH_SIDE]
        for side in (True, False)
    ]
    if min(map(len, sides)) < EACH_SIDE // 5:
        return "too few fresh calls"
    mutant["agreement"] = "/".join(f"{sum(side)} of {len(side)}" for side in sides)
    verdict = "agrees" if sum(sum(side) / len(side) for side in sides) / 2 >= AGREEMENT else "disagrees"
    return verdict + ", and its limit leaves a wrong call outside" * (is_suggested and not all(sides[0]))


def fresh_calls(mutant: dict[str, str], said: list[Condition]) -> list[tuple[bool, bool]]:
    """For blindly changed calls on a sound device: whether the planted and the told condition hold."""
    from op_test_base import OpTest  # noqa: F401  (loads the simulator)  # isort: skip
    from op_test_base.sources.source import source_of
    from op_test_base.tools.mutate.witnesses import accepted

    path, class_name, method = mutant["test"].split("::")
    test_class = getattr(importlib.import_module(path.removesuffix(".py").replace("/", ".")), class_name)
    planted = [Comparison.parse(each) for each in mutant["fault"].split(":")[1:]]
    answers: dict[str, tuple[bool, bool]] = {}

    def send(channel: Connection, seed: int) -> None:
        source: Any = source_of(test_class(method))
        met = [0]

        def is_kept(terms: dict[str, str]) -> bool:
            """The walk climbs towards the condition, which few blind calls meet."""
            met.append(sum(each.holds(terms) for each in planted))
            return met[-1] >= max(met)

        for call, terms in accepted(source, mutant["kernel"], Random(seed), 700, is_kept):
            own = [
                each for each in call.find_operations() if each.name == facts.operator_of(mutant["kernel"])
            ]
            is_said = any(each.fits(call.traits, own.copy) for each in said)
            channel.send((str(terms), all(each.holds(terms) for each in planted), is_said))

    for seed in range(1000, 1003):
        process = Process.fork(lambda channel, seed=seed: send(channel, seed))  # type: ignore[misc]
        with contextlib.suppress(Died), contextlib.closing(process):
            while (
                min(Counter(each for each, _ in answers.values())[side] for side in (True, False)) < EACH_SIDE
            ):
                key, *answer = process.receive(5)
                answers[key] = answer[0], answer[1]
            break
    return list(answers.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("search", "explain"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--seconds", default="60")
    parser.add_argument(
        "--part", type=int, nargs=2, default=(0, 1), metavar=("K", "N"), help="every Nth, from the Kth"
    )
    args, counts = parser.parse_args(), Counter[str]()
    wanted = "missed" if args.what == "search" else "caught"
    chosen = [
        each for each in json.loads(args.file.read_text("utf-8"))["mutants"] if each["status"] == wanted
    ]
    for mutant in chosen[args.part[0] :: args.part[1]]:
        counts[ending := search(mutant, args.seconds) if args.what == "search" else explain(mutant)] += 1
        print(
            ending,
            *(mutant.get(key, "") for key in ("kernel", "fault", "said", "agreement")),
            sep=" | ",
            flush=True,
        )
    print(dict(counts))
