"""The results file, and everything that is made from it."""

import re
from xml.etree import ElementTree

import pytest

from op_test_base import report
from op_test_base.cli import main as cli
from op_test_base.core.errors import SetupError
from op_test_base.core.problem import Mismatch
from op_test_base.core.result import Result
from op_test_base.formats import folder, results
from op_test_base.formats.header import Environment, Header
from op_test_base.formats.results import Run
from op_test_base.report.verdict import Verdict

NASTY = "</script><img src=x onerror=document.title='hacked'> ]]> `a` | **b** \x1b[2J\x00\u202e\ud800 卷积"
SHOWN = r"</script><img src=x onerror=document.title='hacked'> ]]> `a` | **b** \x1b[2J\x00\u202e\ud800 卷积"
MISMATCH = Mismatch(
    **{
        "sample": "abs(x[2, 3])",
        "mode": "static",
        "tensor": "output 0",
        "shape": [2, 3],
        "wrong": 1,
        "worst": [{"index": [1, 2], "got": "7.25", "expected": "1.5", "allowed": "1e-06"}],
        "error_map": [[0, 0, 0], [0, 0, 1]],
    }
)


def make_run(*tests, **header):
    kernels = {"abs": ["float16", "float32"], "exp": ["float32"], "idle": ["int64"]}
    defaults = {"device": "sim", "planned": len(tests), "environment": Environment(kernels=kernels)}
    return Run(Header(**{**defaults, **header}), list(tests))


def passing(name="a", **fields):
    return Result(f"t.py::T::{name}", "pass", "float32", ["abs"], **fields)


def saved(path, run):
    path.mkdir()
    folder.save(path, run)
    return path


@pytest.fixture(scope="module")
def nasty(tmp_path_factory):
    run = make_run(
        passing(units=1.0, allowed_units=16.0, relaxed=[NASTY]),
        Result("t.py::T::near", "pass", "float32", ["exp"], units=15.0, allowed_units=16.0),
        Result(
            f"t.py::T::{NASTY}", "fail", "float16", ["abs", "exp"], NASTY, blamed=["abs"], mismatch=MISMATCH
        ),
        Result("t.py::T::boom", "crash", "float32", [NASTY], "killed", output=NASTY),
        Result("t.py::T::lacking", "unsupported", "float32", ["lacking"], "no kernel"),
        Result("t.py::Plain::test", "pass", plain=True),
        notes=[NASTY],
    )
    out = saved(tmp_path_factory.mktemp("reports") / "out", run)
    report.write(results.read(out), out)
    return out


def test_every_cut_of_the_last_line_loses_only_that_line(tmp_path):
    run = make_run(passing(), passing(NASTY))
    path = saved(tmp_path / "out", run) / "results.jsonl"
    assert results.read(path) == run
    whole = path.read_bytes()
    for cut in range(2, len(results.line(run.results[-1])) + 1):
        path.write_bytes(whole[:-cut])
        assert results.read(path).results == run.results[:1]
    assert Verdict(results.read(path)).word == "INCOMPLETE"


@pytest.mark.parametrize(
    "text, complaint",
    [
        ('{"format": 2}', "has format 2.*upgrade"),
        ("", "line 1"),
        ("[1]", "line 1"),
        ('{"format": 1}\n{"id\n{"id": "a", "status": "pass"}', "line 2: not valid JSON"),
        ('{"format": 1}\n{"id": "a", "status": "great"}', "line 2: not a test result"),
        (
            '{"format": 1}\n{"id": "a", "status": "pass", "kernels": "abs"}',
            "Expected `array`, got `str` - at `..kernels`",
        ),
    ],
)
def test_a_bad_results_file_is_refused(tmp_path, text, complaint):
    (tmp_path / "results.jsonl").write_text(text)
    with pytest.raises(SetupError, match=complaint):
        results.read(tmp_path)


def test_fields_of_a_later_version_are_passed_over(tmp_path):
    (tmp_path / "results.jsonl").write_text('{"format": 1, "x": 1}\n{"id": "a", "status": "pass", "y": 2}')
    assert results.read(tmp_path).results == [Result("a", "pass")]


@pytest.mark.parametrize(
    "others, word",
    [
        ([passing(), Result("b", "known"), Result("c", "unsupported"), Result("d", "skipped")], "PASSED"),
        ([passing(), Result("b", "timeout", plain=True)], "FAILED"),
        ([Result("b", "unsupported", "float32", ["abs"])], "NOTHING PASSED"),
        ([Result("b", "known", "float32", ["abs"])], "NOTHING PASSED"),
        ([], "PASSED"),
    ],
)
def test_plain_passes_do_not_stand_in_for_kernel_tests(others, word):
    verdict = Verdict(make_run(Result("plain", "pass", plain=True), *others))
    assert (verdict.outcome, verdict.exit_status) == (word, int(word != "PASSED"))


def test_merging_hides_no_failure_gap_or_difference():
    first, third = (make_run(passing(str(part)), shards=[part], shard_count=3) for part in (1, 3))
    assert "shard 2 of 3 is missing" in Verdict(results.merge([first, third])).sentence
    failing = make_run(Result("t.py::T::a", "fail"))
    for order in (1, -1):
        assert results.merge([make_run(passing()), failing][::order]).results == failing.results
    assert results.merge([make_run(passing(), planned=3), failing]).unfinished == 2
    with pytest.raises(SetupError, match="seed differs"):
        results.merge([first, make_run(seed=1)])


def test_junit_is_well_formed_and_counts_right(nasty):
    root = ElementTree.parse(nasty / "junit.xml").getroot()
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["6", "1", "1"]
    assert [suite.get("tests") for suite in root] == ["5", "1"] and "simulated" in root[0].get("name")
    case = root.find(".//failure/..")
    assert case.get("name") == case.find("failure").text == root.find(".//system-err").text == SHOWN
    assert root.find(".//property[@name='Relaxed tolerances']").get("value").startswith(SHOWN)


def test_junit_is_not_green_when_nothing_passed(tmp_path):
    report.write(make_run(Result("a", "unsupported")), tmp_path)
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("failures") == "1"


def test_markdown_keeps_text_as_text(nasty):
    text = (nasty / "summary.md").read_text("utf-8")
    assert f"{SHOWN} [abs] ``" in text and "simulated NPU" in text and "Relaxed tolerances" in text
    assert "| pass | 2 | 1 |" in text
    assert not re.search(r"(?<!\\)<|[\x00\x1b\u202e]", re.sub("`` .*? ``", "", text))


def test_the_terminal_gets_no_control_characters(nasty, capsys):
    assert cli.main(["report", str(nasty)]) == 1
    shown = capsys.readouterr().out
    assert SHOWN in shown and not re.search("[\x00\x1b\u202e]", shown)


@pytest.mark.parametrize(
    "old, new, title, status",
    [
        (passing(), Result("t.py::T::a", "crash", message=NASTY), "Newly failing", 1),
        (passing(), Result("t.py::T::a", "known"), "Newly failing", 1),
        (passing(), Result("t.py::T::a", "unsupported"), "Newly unsupported", 1),
        (passing(units=1.0), passing(units=9.0), "Less accurate", 1),
        (passing(units=0.1), passing(units=0.6), "No regression", 0),
        (Result("t.py::T::a", "fail"), passing(), "Fixed", 0),
        (Result("t.py::T::a", "fail"), Result("t.py::T::a", "fail"), "No regression", 0),
        (passing(), passing("b"), "No longer checked", 0),
        (passing(), passing(relaxed=["looser"]), "Newly relaxed", 0),
    ],
)
def test_diff(tmp_path, capsys, old, new, title, status):
    folders = [str(saved(tmp_path / name, make_run(test))) for name, test in (("old", old), ("new", new))]
    assert cli.main(["diff", *folders]) == status
    shown = capsys.readouterr().out
    assert title in shown and "\x1b" not in shown


def test_diff_does_not_clear_an_unfinished_run(tmp_path):
    old, new = (
        saved(tmp_path / "old", make_run(passing())),
        saved(tmp_path / "new", make_run(passing(), planned=2)),
    )
    assert cli.main(["diff", str(old), str(new)]) == 1
