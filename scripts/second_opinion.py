"""Judge PyTorch's kernels, which share no code with Paddle's, on the shipped suite's samples.

    pip install -e '.[second-opinion]' && python scripts/second_opinion.py [CLASS...] [--device cuda]

For a machine that has only PyTorch and NumPy, take the three steps apart:

    python scripts/second_opinion.py [CLASS...] --write samples.zip
    python second_opinion_torch.py samples.zip results.zip --device cuda    # on that machine
    python scripts/second_opinion.py --judge results.zip

A disagreement is either a tolerance that is too tight or a weakness of PyTorch's. The second kind is listed
in second_opinion.toml with its cause. The exit status is 1 if any other is found.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib
import json
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import second_opinion_torch as peer
import tomli

from op_test_base import bootstrap
from op_test_base.core.call import Call, Form
from op_test_base.oracle.compare import Difference

DTYPES = ("float32", "float16", "bfloat16")
CLASSES = {f"Test{name}": file for file, functions in peer.OPERATORS.items() for name in functions}


@dataclass(frozen=True)
class Question:
    """A call of the suite, to be put to PyTorch."""

    test: str
    where: str
    call: Call

    @property
    def arrays(self) -> list[np.ndarray]:
        case = self.call.case
        return [*case.inputs, *(up for up in case.cotangents[:1] if up is not None)]

    @property
    def digest(self) -> str:
        """Results count only for the very samples that they came from."""
        return hashlib.sha256(
            b"".join([self.where.encode(), *(x.tobytes() for x in self.arrays)])
        ).hexdigest()

    def stored(self, archive: zipfile.ZipFile) -> dict[str, Any]:
        sample, case = self.call.sample, self.call.case
        assert sample
        entries = [peer.store(archive, array, array.dtype.name) for array in self.arrays]
        places = [{"input": at} for at in range(len(case.inputs))]
        args, kwargs = sample.call(lambda *args, **kwargs: (args, kwargs), places)
        return {
            "file": CLASSES[self.test],
            "name": self.test.removeprefix("Test"),
            "digest": self.digest,
            "args": args,
            "kwargs": kwargs,
            "inputs": entries[: len(places)],
            "wrt": case.wrt,
            "upstream": entries[-1] if case.wrt else None,
        }

    def disagreement(self, result: dict[str, Any], archive: zipfile.ZipFile) -> str | None:
        if "error" in result:
            return f"raised: {result['error']}"
        call = self.call
        expected = [call.gradients[at] for at in call.case.wrt] or call.outputs[:1]
        try:
            for wanted, entry in zip(expected, result["tensors"], strict=True):
                assert wanted
                wanted.judge(peer.load(archive, entry).view(entry["dtype"]))
        except Difference as difference:
            return str(difference)
        return None


def questions(selection: Sequence[str]) -> Iterator[Question]:
    bootstrap.load_paddle()
    from op_test_base.sources.declared.description import Check
    from op_test_base.sources.declared.plan import Plan

    for test in selection:
        test_class = getattr(importlib.import_module(f"npu_tests.test_{CLASSES[test]}"), test)
        for check in (Check.OUTPUT, Check.GRAD):
            for dtype in DTYPES:
                for call in Plan(test_class, check, dtype).calls():
                    if call.form in (Form.PLAIN, Form.EXTREME_UPSTREAM):
                        yield Question(test, f"{test} {check} {dtype} {call.description}", call)


def write(selection: Sequence[str], path: Path) -> None:
    with zipfile.ZipFile(path, "x") as archive:
        samples = [question.stored(archive) for question in questions(selection)]
        index = {"selection": selection, "samples": samples}
        archive.writestr(peer.INDEX, json.dumps(index, default=lambda number: number.item()))


def judge(path: Path) -> int:
    known = tomli.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    counts: Counter[str] = Counter()
    with zipfile.ZipFile(path) as archive:
        index = peer.index_of(archive, "results")
        results = iter(index["results"])
        for question in questions(index["selection"]):
            result = next(results, None)
            if result is None or result["digest"] != question.digest:
                raise ValueError(f"{path} comes from another suite, level or seed, at {question.where}")
            if result.get("inexpressible"):
                counts["cannot be put to PyTorch"] += 1
            elif (text := question.disagreement(result, archive)) is None:
                counts["agree"] += 1
            elif causes := [
                name
                for name, entry in known.items()
                if "error" not in result and any(fnmatchcase(question.where, glob) for glob in entry["calls"])
            ]:
                counts[f"differ, as {causes[0]} explains"] += 1
            else:
                counts["differ, unexplained"] += 1
                print(question.where, text, flush=True)
    print(index["device"])
    print(*(f"{count:6} calls {verdict}" for verdict, count in sorted(counts.items())), sep="\n")
    return 1 if counts["differ, unexplained"] or not counts["agree"] else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("classes", nargs="*", metavar="CLASS", help="default: all that PyTorch has")
    step = parser.add_mutually_exclusive_group()
    step.add_argument("--device", default="cpu", help="as PyTorch names it")
    step.add_argument("--write", type=Path, metavar="FILE", help="only write the samples, to a new file")
    step.add_argument("--judge", type=Path, metavar="FILE", help="only judge these results")
    given = parser.parse_args()
    if unknown := set(given.classes) - set(CLASSES):
        parser.error(f"{', '.join(sorted(unknown))} is not among {', '.join(CLASSES)}")
    if given.judge and given.classes:
        parser.error("--judge takes its classes from the file")
    selection = given.classes or list(CLASSES)
    try:
        if given.write:
            write(selection, given.write)
            return 0
        if given.judge:
            return judge(given.judge)
        peer.available(given.device)
        with tempfile.TemporaryDirectory() as folder:
            samples, results = Path(folder, "samples.zip"), Path(folder, "results.zip")
            write(selection, samples)
            peer.run(samples, results, given.device)
            return judge(results)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
