"""Nothing of the user's is lost, leaked or run."""

import ast
import copy
import json
import resource
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from runner_support import COMMAND, environment, qualify, run_on_sim, write

from op_test_base.core import settings as our_settings
from op_test_base.core.errors import SetupError
from op_test_base.core.problem import Problem
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Mode, Status
from op_test_base.formats import folder
from op_test_base.formats.text import published
from op_test_base.sources.captured import calls
from op_test_base.sources.captured.source import CapturedRecipe
from op_test_base.tools.repro.script import script

ROOT = Path(__file__).parents[1]
PASSING = "class T(Witnessed):\n    @about(['abs'])\n    def test_a(self): pass\n"
ABS = """
import numpy as np
from op_test_base import OpTest, Sample
import paddle

class TestAbs(OpTest):
    api, kernels, dtypes, reference = paddle.abs, ["abs"], ["float32"], np.abs

    def samples(self, make):
        yield Sample(make(5)).named(LABEL)
"""
SECRET = "hunter2-7f3a9c"


def texts(place):
    return {path: path.read_bytes() for path in place.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        ["run", "--kernal", "relu"],
        ["run", "--last-failed"],
        ["run", "test_it.py"],
        ["report", "absent"],
        ["model", "net.py", "--device=sim"],
    ],
    ids=" ".join,
)
def test_a_file_that_we_did_not_write_is_never_lost(tmp_path, command):
    write(tmp_path / "test_it.py", PASSING)
    write(tmp_path / "net.py", "import paddle\npaddle.ones([2]).exp()", "")
    names = [*folder.REPORTS, "model.calls", "model.json", ".lock"]
    for name in names:
        write(tmp_path / "mine" / name, f"my own {name}", "")
    qualify(tmp_path, *command, "--out", "mine")
    assert {f"my own {name}".encode() for name in names} <= set(texts(tmp_path / "mine").values())


def test_an_edited_report_is_kept_and_an_unchanged_one_is_replaced(tmp_path):
    out = run_on_sim(tmp_path, write(tmp_path / "test_it.py", PASSING)).out
    assert qualify(tmp_path, "report", out).returncode == 0 and not (out / "previous").exists()
    (out / "summary.md").write_text("my notes")
    qualify(tmp_path, "report", out)
    assert list(texts(out / "previous").values()) == [b"my notes"]


def test_a_refused_merge_moves_the_older_verdict_aside(tmp_path):
    write(tmp_path / "test_it.py", PASSING)
    for seed, out in enumerate("abc"):
        run_on_sim(tmp_path, "test_it.py", "--seed", seed, "--out", out)
    assert qualify(tmp_path, "report", "a", "b", "--out", "c").returncode == 2
    assert not (tmp_path / "c/junit.xml").exists() and (tmp_path / "c/previous/1/junit.xml").exists()


@pytest.mark.parametrize("change", ["test", "helper", "data", "version", "machine"])
def test_a_run_is_not_resumed_after_what_it_checks_has_changed(tmp_path, change):
    paths = {
        "test": write(tmp_path / "test_it.py", "import helper\n" + PASSING),
        "helper": write(tmp_path / "helper.py"),
        "data": write(tmp_path / "paddle_defects/test_it.toml", "", ""),
    }
    stored = run_on_sim(tmp_path, "test_it.py").out / "results.jsonl"
    assert qualify(tmp_path, "run", "--resume").returncode == 0
    if change in paths:
        paths[change].write_text(paths[change].read_text() + "# more\n")
    else:
        edit = {
            "version": ('"code_sha256": "', '"code_sha256": "0'),
            "machine": ('"machines": []', '"machines": ["popen//python=./helper.py"]'),
        }
        stored.write_text(stored.read_text().replace(*edit[change]))
    done = qualify(tmp_path, "run", "--resume")
    assert done.returncode == 2 and (paths[change].name if change in paths else change) in done.stderr


def test_a_scripts_arguments_are_in_no_file_and_are_asked_for_again(tmp_path):
    source = "import paddle, sys\npaddle.ones([2]).exp()\nprint(sys.argv)\nraise ValueError(sys.argv[2])"
    net = write(tmp_path / "net.py", source, "")
    assert qualify(tmp_path, "model", net, "--device=sim", "--", "--token", SECRET).returncode == 1
    for arguments, status in ([[], 2], [["--", "--token", "other"], 2], [["--", "--token", SECRET], 1]):
        assert qualify(tmp_path, "model", "--resume", *arguments).returncode == status
    assert [path for path, text in texts(tmp_path).items() if SECRET.encode() in text] == []
    assert str(tmp_path) not in (tmp_path / "npu-results/report.html").read_text()


def test_no_report_has_a_path_of_this_machine(tmp_path):
    home = tmp_path / "my work"
    write(
        home / "test_it.py",
        ABS.replace("LABEL", "''") + "\n    def test_own(self): open(__file__ + '.absent')",
        "",
    )
    out = run_on_sim(tmp_path, home / "test_it.py", NPU_SIM_FAULT="abs:crash").out
    for name in set(folder.REPORTS) - {folder.SUGGESTED}:
        text = (out / name).read_text()
        assert not [
            place for place in (tmp_path, ROOT, sys.prefix, f"{Path.home()}/") if str(place) in text
        ], name
    assert "test_it.py" in (out / "junit.xml").read_text()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ('File "/home/a/my work/t.py", line 3', 'File ".../t.py", line 3'),
        ("(at /opt/v/lib/python3/site-packages/paddle/a.py:3)", "(at paddle/a.py:3)"),
        ("in /home/jo.doe and /srv/data", "in ... and ..."),
        ("1/2 of a/b.py::T, https://example.com/a/b </b>",) * 2,
    ],
)
def test_only_the_name_of_a_local_file_is_published(text, shown):
    assert published(text) == shown


def test_a_list_of_data_is_summarised_like_a_tensor(tmp_path):
    data = "[41421, 42424, 43434]"
    lines = f"x = paddle.assign({data})\nx[:] = x * 2\npaddle.zeros([50000])[{data}]"
    write(tmp_path / "net.py", lines, "import paddle\n")
    write(tmp_path / "net.calls", "an earlier capture", "")
    assert qualify(tmp_path, "capture", "net.py").returncode == 0
    assert not [number for number in json.loads(data) if str(number) in (tmp_path / "net.calls").read_text()]
    assert (tmp_path / "previous/1/net.calls").read_text() == "an earlier capture"
    assert run_on_sim(tmp_path, "net.calls").status == 0


def test_a_tracer_line_with_a_huge_result_is_refused_before_it_is_run(tmp_path):
    # No machine could allocate these, so an attempt would give another reason.
    lines = 'paddle.ones(list[4000000,4000000,], "float32", )\n'
    lines += 'paddle.tile(Tensor([1000, 1000],"float32"), list[9000,9000,], )\n'
    qualify(tmp_path, "capture", write(tmp_path / "lines.txt", lines, ""))
    assert (tmp_path / "lines.calls").read_text().count("its results have more than the limit") == 2


def test_a_lone_surrogate_in_a_label_is_spelled_out_in_the_reproducer(tmp_path):
    write(tmp_path / "test_it.py", ABS.replace("LABEL", "'\\ud800'"), "")
    test = "test_it.py::TestAbs::test_output_float32"
    done = qualify(tmp_path, "repro", test, "--device=sim", NPU_SIM_FAULT="abs:zeros")
    assert done.returncode == 0 and "\\ud800" in done.stdout, done


def test_a_write_that_fails_names_its_file(tmp_path):
    shutil.copytree(ROOT / "tests/released/format1", tmp_path / "old")
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (1000, 1000))
    done = subprocess.run(
        [*COMMAND, "report", "old"],
        cwd=tmp_path,
        env=environment(tmp_path),
        preexec_fn=limit,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (
        2,
        "npu-qualify: error: cannot write old/report.html: File too large\n",
    )


OPERAND = {"dtype": "float32", "shape": [3], "range": [1, 2, 1.5, 0.1]}
ORIGIN = {"step": 1, "layer": "Net", "line": "net.py:1"}
CAPTURED = [
    {"op": "Tensor.__add__", "args": [{"tensor": 0}, {"float": "1"}], "kernels": ["scale float32"]},
    {
        "op": "gelu",
        "args": [{"tensor": 0}],
        "kwargs": {"approximate": False, "name": "a"},
        "kernels": ["gelu float32"],
    },
    {
        "op": "cast",
        "args": [{"tensor": 0}, {"dtype": "float32"}],
        "kernels": ["cast float32"],
        "left_out": "",
    },
]
CAPTURED = [
    [
        {"format": 1, "kind": "calls", "source": "a"},
        call | {"tensors": [OPERAND], "outputs": [OPERAND], "origin": ORIGIN},
    ]
    for call in CAPTURED
]
BREAKS = [
    "",
    "'",
    '"',
    '"""',
    "\\",
    "\n",
    "\r",
    "\0",
    "\x0c",
    "\ud800",
    ")",
    "]",
    ",",
    "=",
    "#",
    "$",
    "name=",
    "+AAo-",
]
BREAKS += ["coding: utf-7", "coding=unicode_escape", "\\n", ";", " z"]
PIECES = st.lists(st.sampled_from(BREAKS) | st.characters(), max_size=4).map("".join)
CODE = st.builds("{}{}{}".format, PIECES, st.sampled_from(["injected()", "injected"]), PIECES)


def with_text(value, text):
    """Copies of the value, each with the text in the place of another of its keys or parts."""
    yield text
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        if isinstance(value, dict):
            yield {text if name == key else name: item for name, item in value.items()}
        for item in with_text(value[key], text):
            (changed := copy.copy(value))[key] = item
            yield changed


@settings(
    derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(text=CODE)
def test_no_text_of_a_capture_becomes_code_in_a_reproducer(tmp_path, monkeypatch, on_the_npu, text):
    monkeypatch.setenv(our_settings.DEVICE, "sim")
    path, written = tmp_path / "it.calls", 0

    def replays(lines):
        path.write_text("\n".join(map(json.dumps, lines)))
        return list(calls.replays(calls.load(path)))

    # Paddle's CPU may abort on the changed arguments, so the tensors and results are a sound call's.
    call = replays(CAPTURED[0])[0].build()
    for changed in (each for lines in CAPTURED for each in with_text(lines, text)):
        try:
            found = replays(changed)
        except SetupError:
            continue
        for replay in found:
            invocation, arrays = replay.draw()
            problem = Problem(
                Status.FAIL, invocation.describe(arrays), message=text, origin=replay.call.origin
            )
            message = problem.describe("sim", None)
            source = script(CapturedRecipe(replay, call), call, message, Variant(Mode.DYGRAPH), None)
            nodes = list(ast.walk(ast.parse(source.encode())))
            assert not [
                node for node in nodes if "injected" in (getattr(node, "id", ""), getattr(node, "attr", ""))
            ]
            written += 1
    assert written >= len(CAPTURED)


def test_a_capture_with_code_for_the_name_of_an_argument_is_refused(tmp_path):
    heading, call = CAPTURED[1]
    call = call | {"kwargs": {"name=open('MARK','w').close(), z": None}}
    write(tmp_path / "it.calls", f"{json.dumps(heading)}\n{json.dumps(call)}\n", "")
    done = qualify(
        tmp_path, "repro", "it.calls::gelu::test_output_float32", "--device=sim", NPU_SIM_FAULT="gelu:zeros"
    )
    assert done.returncode == 2 and "line 2" in done.stderr and not (tmp_path / "MARK").exists()


def test_installing_changes_no_package_that_is_there(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    theirs = {
        "numpy": ("numpy", "1.26.4"),
        "paddle": ("paddle_vendor", "0.0.0"),
        "scipy": ("scipy", "1.11.0"),
    }
    for package, (name, version) in theirs.items():
        write(packages / package / "__init__.py", "# the vendor's own", "")
        write(
            packages / f"{name}-{version}.dist-info/METADATA",
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "",
        )
    before = texts(packages)
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "npu-results*", "__pycache__")
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)
    variables = environment(tmp_path, PYTHON=str(tmp_path / "venv/bin/python"), PYTHONPATH="")
    subprocess.run([checkout / "scripts/install"], env=variables, check=True)
    assert before.items() <= texts(packages).items() and not list(packages.glob("paddlepaddle*"))
    assert [path.name for path in packages.glob("numpy-*")] == ["numpy-1.26.4.dist-info"]
    assert (
        subprocess.run([tmp_path / "venv/bin/npu-qualify", "report", "--help"], env=variables).returncode == 0
    )
