"""Calling the command as a user does."""

import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace

COMMAND = [sys.executable, "-m", "op_test_base"]
COMPILING = "Compiling the simulated NPU (first use only) ...\n"
CACHE = tempfile.TemporaryDirectory()  # shared, so that the index of the shipped suite is built once

# Tests that leave the result of a kernel test, without the cost of one.
WITNESSED = """
import ctypes, os, signal, subprocess, sys, time, unittest
from op_test_base.core.errors import SetupError, Unsupported
from op_test_base.core.outcome import Ending, Outcome
from op_test_base.core.tally import Tally
from op_test_base.core.vocabulary import Status
from op_test_base.core.subject import Subject

def about(kernels, dtype=None, **more):
    def mark(method):
        method.subject = Subject(tuple(kernels), dtype, **more)
        return method
    return mark

class Witnessed(unittest.TestCase):
    def setUp(self):
        subject = getattr(self, self._testMethodName).subject
        self._tally = Tally()
        self._tally.begin(subject)
        self.result = self._tally.result
        self.result.samples = self.result.compared = 1

    def lack(self, reason):
        self._tally.add(Outcome(ending=Ending(Status.UNSUPPORTED, reason)))
        raise Unsupported(reason)
"""


def write(path, text="", preamble=WITNESSED):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(preamble + textwrap.dedent(text), encoding="utf-8")
    return path


def environment(folder, **variables):
    """The user's environment without its settings; temporary files go into the test's own folder."""
    ours = ("NPU_TEST_", "NPU_SIM_", "CUSTOM_DEVICE_ROOT")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    scratch = Path(folder, ".scratch")
    scratch.mkdir(exist_ok=True)
    from op_test_base.sim.build import cache_folder

    places = {"TMPDIR": str(scratch), "XDG_CACHE_HOME": CACHE.name}
    return {**clean, **places, "NPU_SIM_CACHE": str(cache_folder()), **variables}


def qualify(folder, *arguments, **variables):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=folder,
        env=environment(folder, **variables),
        capture_output=True,
        text=True,
        timeout=600,
    )


def records(out):
    """The results by id, read as an outside script would."""
    _, *rest = map(json.loads, Path(out, "results.jsonl").read_text().splitlines())
    assert len({record["id"] for record in rest}) == len(rest)
    return {record["id"]: record for record in rest}


def statuses(out):
    return {test_id.rpartition("::")[2]: record["status"] for test_id, record in records(out).items()}


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def run_on_sim(folder, *arguments, explains=False, **variables):
    """A run on the simulated NPU, with what it wrote. Explanations take seconds, and change no verdict."""
    words = ["--explain=0"] * (not explains) + list(map(str, arguments))
    done = qualify(folder, "run", "--device=sim", *words, **variables)
    assert done.returncode in (0, 1) and not done.stderr.replace(COMPILING, ""), done.stderr
    named = re.search(r"--out[= ](\S+)", " ".join(words))
    out = Path(folder, named[1] if named else "npu-results")
    results = records(out)
    return SimpleNamespace(
        status=done.returncode,
        stdout=done.stdout,
        verdict=re.search(r"^(PASSED|FAILED|INCOMPLETE|NOTHING PASSED).*", done.stdout, re.MULTILINE)[0],
        out=out,
        header=json.loads((out / "results.jsonl").read_text().partition("\n")[0]),
        results=results,
        summary=(out / "summary.md").read_text("utf-8"),
        blamed={name for result in results.values() for name in result.get("blamed", ())},
    )


def problems(results):
    return [problem for result in results.values() for problem in result.get("problems", ())]
