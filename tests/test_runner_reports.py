"""The results file, and everything that is made from it."""

import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from op_test_base import report
from op_test_base.cli import main as cli
from op_test_base.records import results
from op_test_base.records.errors import SetupError
from op_test_base.records.header import Environment, Header
from op_test_base.records.problem import Mismatch
from op_test_base.records.results import Result, Run
from op_test_base.report.verdict import Verdict
from op_test_base.runner import folder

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
            "kernels has .* where it needs a list",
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
    assert f"{SHOWN} ``" in text and "simulated NPU" in text and "Relaxed tolerances" in text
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


def in_browser(page, script, tmp_path):
    """Open the page, run `script` after its own, and return what that returns."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("no chromium on PATH")
    driver = f"""<script>
        const texts = (selector) => [...document.querySelectorAll(selector)].map((node) => node.textContent);
        const choose = (id, value) => {{ byId(id).value = value; byId("status").onchange(); }};
        const answer = JSON.stringify((() => {{ {script} }})());
        document.body.replaceChildren(element("output", {{}}, answer));
    </script></body>"""
    driven = tmp_path / "driven.html"
    driven.write_text(page.read_text("utf-8").replace("</body>", driver), "utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    command = [chromium, *flags, "--dump-dom", driven.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180).stdout
    return json.loads(html.unescape(re.search("<output>(.*)</output>", dom, re.DOTALL)[1]))


def test_the_page_in_a_browser(nasty, tmp_path):
    script = """
        const seen = {images: document.images.length, title: document.title};
        seen.notices = texts("body > .notice");
        seen.cells = [...document.querySelectorAll("#matrix button")].map((cell) => cell.title);
        seen.signs = [...document.querySelectorAll("#legend .mark")].map(
            (mark) => getComputedStyle(mark, "::before").content);
        seen.tests = texts("#kernel-tests summary code");
        seen.plain = texts("#plain-tests summary code");
        seen.details = texts("pre, .mismatch td");
        const picture = document.querySelector("canvas").getContext("2d");
        const pixel = (x, y) => picture.getImageData(x, y, 1, 1).data;
        seen.red = [pixel(0, 0), pixel(2, 1)].map(([red, green]) => red > 2 * green);
        choose("order", "error");
        seen.nearest = texts("#matrix tbody th")[0];
        choose("search", "卷积 SCRIPT FLOAT-none");
        seen.nothing = texts("#kernel-tests summary code");
        choose("search", "NEAR");
        seen.found = texts("#kernel-tests summary code");
        choose("search", "");
        choose("status", "untested");
        seen.untested = texts("#matrix tbody th");
        choose("status", "");
        document.querySelector("#matrix .unsupported").click();
        seen.clicked = texts("#kernel-tests summary code");
        return seen;
    """
    seen = in_browser(nasty / "report.html", script, tmp_path)
    assert seen["images"] == 0 and seen["title"].startswith("FAILED")
    assert "simulated NPU" in seen["notices"][0] and SHOWN in seen["notices"]
    assert seen["tests"][:2] == ["t.py::T::boom", f"t.py::T::{SHOWN}"]
    assert seen["plain"] == ["t.py::Plain::test"]
    assert {SHOWN, "7.25", "[1, 2]"} <= set(seen["details"]) and seen["red"] == [False, True]
    assert {"abs float16: 1 fail", "idle int64: untested", "lacking float32: 1 unsupported"} <= set(
        seen["cells"]
    )
    assert not any(cell.startswith("exp float16") for cell in seen["cells"])
    assert len(set(seen["signs"])) == len(results.STATUSES) + 1
    assert (seen["nearest"], seen["nothing"], seen["found"]) == ("exp", [], ["t.py::T::near"])
    assert (seen["untested"], seen["clicked"]) == (["idle"], ["t.py::T::lacking"])


def test_the_page_builds_only_what_is_in_view(tmp_path):
    tests = [Result(f"t.py::T::{n}", "pass", "float32", [f"kernel{n % 150}"]) for n in range(5000)]
    report.write(make_run(*tests), tmp_path)
    script = """
        const before = texts(".test").length;
        document.querySelector("#kernel-tests > button").click();
        const [frame, rows] = [document.querySelector(".scroll"), texts("#matrix tbody tr").length];
        frame.scrollTop = frame.scrollHeight;
        frame.onscroll();
        return [before, texts(".test").length, rows, texts("#matrix tbody tr").length];
    """
    assert in_browser(tmp_path / "report.html", script, tmp_path) == [100, 200, 100, 153]
