"""The report page in Chromium: on a screen, on a phone, by keyboard, in the dark and on paper."""

import csv
import io
import re
import shlex
import shutil
import unicodedata
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from pypdf import PdfReader
from runner_support import qualify, run_on_sim
from test_bench_figures import bench, recorded, timing
from test_runner_reports import MISMATCH, NASTY, SHOWN, make_run, passing, saved

from op_test_base import report
from op_test_base.cli import main as cli
from op_test_base.core.problem import Omission, Problem
from op_test_base.core.result import Result
from op_test_base.core.vocabulary import DTYPES, Kind, Status
from op_test_base.formats.header import Environment
from op_test_base.tools.bench import reports as bench_reports
from op_test_base.tools.bench.changes import Changes
from op_test_base.tools.bench.summary import Summary

FAULTS = {
    "tanh": "last_element",
    "softmax_grad": "garbage:rank4",
    "exp": "crash:empty",
    "sigmoid": "scaled",
    "tril": "zeros:static",
    "abs": "error",
    "cos_grad": "zeros",
}
DEVICE_FILE = """
[[relax]]
kernels = ["sin"]
units = 64
reason = "a short table"

[[limit]]
kernels = ["sin"]
traits = ["nonfinite"]
reason = "no such input"
"""
# Each heading that ends in a number, with that number and the length of the list under it.
COUNTS_AND_LISTS = """[...document.querySelectorAll("h2, h3, summary")].flatMap((heading) => {
  const [, title, count] = heading.textContent.match(/^(.*) \\(([\\d,]+)\\)$/) ?? [];
  if (!title || heading.closest("#certificate")) return [];
  const length = heading.nextElementSibling.querySelectorAll("li, tbody tr").length;
  return [[title, Number(count.replace(",", "")), length]];
})"""
LINES = """(cells) => cells.map((cell) => {
  const range = new Range();
  range.selectNodeContents(cell);
  return range.getClientRects().length;
})"""
WIDER_THAN_THE_WINDOW = "document.documentElement.scrollWidth > innerWidth"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium on PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    context = browser.new_context(viewport={"width": 1280, "height": 720})
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    errors = []

    def open_page(folder, fragment=""):
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.goto((folder / "report.html").as_uri() + fragment)
        return page

    yield open_page
    context.close()
    assert not errors


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    home = tmp_path_factory.mktemp("page")
    (home / "device.toml").write_text(DEVICE_FILE)
    files = [f"npu_tests/test_{name}.py" for name in ("unary", "activation", "softmax", "diagonals")]
    kernels = [f"--kernel={name}" for name in (*FAULTS, "sin")]
    faults = ",".join(f"{kernel}:{fault}" for kernel, fault in FAULTS.items())
    arguments = *files, *kernels, "-k", "float32", "--device-file=device.toml"
    return run_on_sim(home, *arguments, NPU_SIM_FAULT=faults).out


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Every dtype, and more kernels and tests than a screen or a sheet holds."""
    names = [f"a_kernel_with_a_long_name_of_its_own_{number:03}" for number in range(150)]
    tests = [
        Result(
            f"t.py::T{name[-3:]}::{dtype}_{name[-3:]}", "pass", dtype, [name], units=at + 1, allowed_units=32
        )
        for name in names
        for at, dtype in enumerate(DTYPES)
    ]
    tests[-1].units = 31
    out = tmp_path_factory.mktemp("wide")
    report.write(make_run(*tests, environment=Environment(kernels=dict.fromkeys(names, list(DTYPES)))), out)
    return out


def bad(name, *problems, **fields):
    found = [
        Problem(kind.status, f"{name}(1)", blamed=[name], message=text, kind=kind, call=at, **more)
        for at, (kind, text, more) in enumerate(problems)
    ]
    fields = fields or {"kernels": [name]}
    result = Result(
        f"t.py::T::{name}", "fail", "float32", problems=found, calls={"fail": len(found)}, **fields
    )
    return result.finish("npu")


def written(folder, *results):
    """Beside these: callbacks, a limit, a relaxation, a known failure, and kernels that are missing."""
    limit, relaxed = Omission(Status.LIMITED, "no `empty` input"), "a short table"
    others = [
        Result("t.py::TestSine::a", "pass", "float32", ["sin"], omitted=[limit], relaxed=[relaxed]),
        Result("t.py::T::copy", "pass", "float32", callbacks=["memory_copy_h2d"]),
        Result("t.py::T::link", "unsupported", callbacks=["xccl_send"], missing=["xccl_send"]),
        Result("t.py::T::old", "known", "float32", ["tan"], known="an old bug", was=Status.FAIL),
        *(
            Result(f"t.py::T::{name}", "unsupported", "float32", [name], missing=[name])
            for name in ("bessel", "conv2d", "batch_norm", "gelu")
        ),
    ]
    offered = Environment(kernels={name: ["float32"] for name in ("sin", "tan", "idle", "matmul")})
    report.write(make_run(*others, *results, environment=offered, limits=[limit.reason]), folder)
    return folder


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Three faults in one kernel, one fault in three kernels, and a wrong callback."""
    wide = {"when": ["x.shape[-1] > 256"], "smallest": "matmul(257)"}
    matmul = bad(
        "matmul",
        (Kind.CRASH, "the heap is spoiled", {}),
        (Kind.SHAPE, "has shape [1]", {}),
        *[(Kind.VALUES, "is wrong", wide)] * 2,
    )
    shared = (
        bad(name, (Kind.RAISED, f"raised ValueError: attribute {at} of {name} is no list", {}))
        for at, name in enumerate(("slice", "mean", "concat"))
    )
    copy = bad("memory_copy_d2d", (Kind.VALUES, "is wrong", {}), callbacks=["memory_copy_d2d"])
    return written(tmp_path_factory.mktemp("mixed"), matmul, *shared, copy)


@pytest.fixture(scope="module")
def incomplete(tmp_path_factory):
    omitted = [Omission(Status.SKIPPED, "the card was lost")]
    skipped = Result("t.py::T::later", "skipped", "float32", ["matmul"], "the card was lost", omitted=omitted)
    return written(tmp_path_factory.mktemp("incomplete"), skipped)


def is_on_screen(locator):
    box, window = locator.bounding_box(), locator.page.viewport_size
    return (
        box["y"] >= -1
        and box["y"] + box["height"] <= window["height"]
        and box["x"] + box["width"] <= window["width"]
    )


def printed(page):
    """The text of the PDF, without white space or ligatures, and the number of its sheets."""
    sheets = PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    text = unicodedata.normalize("NFKC", "".join(each.extract_text() for each in sheets))
    return re.sub(r"\s", "", text), len(sheets)


def entry(page, kernel):
    return page.locator(f".entry:has(#kernel-{kernel})")


def test_the_first_screen_is_the_order_of_work_and_leads_to_each_fault(visit, faulty):
    page = visit(faulty)
    order = page.locator("#order li a").all_inner_texts()
    assert sorted(order) == sorted(FAULTS) and order[-2:] == ["exp", "abs"]  # a crash, then a refusal
    assert order.index("softmax_grad") < order.index("cos_grad")  # the workloads launch it
    assert re.findall(r"^\d\. (\w+):", qualify(faulty, "report", ".").stdout, re.MULTILINE) == order
    assert page.locator(".entry").count() == len(FAULTS)
    for number, kernel in enumerate(order, 1):
        page.evaluate("scrollTo(0, 0)")
        link = page.locator("#order").get_by_role("link", name=kernel, exact=True)
        assert is_on_screen(link)
        link.click()
        assert is_on_screen(page.locator(f"#fault-{number}:has(#kernel-{kernel}) .lead"))
    assert entry(page, "exp").locator(".lead code").inner_text() == "empty"
    assert entry(page, "tanh").locator("svg path").count() == 1


def test_an_entry_is_one_fault_with_its_own_call_and_log(visit, mixed):
    page = visit(mixed)
    assert page.locator("#order li a").all_inner_texts() == [
        *("memory_copy_d2d", "matmul", "matmul", "matmul"),
        "slice, concat, mean",
    ]
    wide, shape, crash = (page.inner_text(f"#fault-{number}") for number in (2, 3, 4))
    assert "wrong when x.shape[-1] > 256" in wide and "matmul(257)" in wide and "heap" not in wide
    assert "gives a wrong shape" in shape and "crashes" in crash and "the heap is spoiled" in crash
    assert all(page.locator(f"#fault-{number} .copyable").count() == 1 for number in range(1, 6))


def test_every_count_is_the_length_of_its_list(visit, mixed, incomplete):
    assert visit(incomplete).inner_text("h1").startswith("INCOMPLETE")
    for folder in (mixed, incomplete):
        page = visit(folder)
        for tile in page.locator(".counts a").all():
            tile.click()
            count = int(tile.locator("b").inner_text())
            page.wait_for_selector(f"#filters output:text-matches('^{count} of')")
            assert page.locator("#matrix tbody tr:visible").count() == count
        counted = page.evaluate(COUNTS_AND_LISTS)
        assert {"Limits", "Known failures", "Callbacks of the runtime"} <= {title for title, _, _ in counted}
        assert [each for each in counted if each[1] != each[2]] == []


def test_a_partial_run_names_what_it_left_out(visit, incomplete):
    page = visit(incomplete)
    assert "idle" in page.locator("details", has_text="Registered kernels that were not tested").inner_text()
    assert "t.py::T::later" in page.locator("details", has_text="Tests that were skipped").first.inner_text()


def test_missing_kernels_come_in_the_order_that_unlocks_workloads(visit, mixed):
    page = visit(mixed)
    assert page.locator("#missing li").all_text_contents() == ["gelu", "conv2d", "batch_norm", "bessel"]
    assert "bert_base" in page.locator("#missing summary").first.inner_text()


def test_words_and_numbers_read_as_they_are_meant(visit, mixed):
    page = visit(mixed)
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    text = page.inner_text("main")
    assert "`" not in text and "1 of 1 call." in text and "1 of 1 calls" not in text
    page.locator("#matrix tr", has_text="sin").get_by_role("link", name="note").click()
    assert "no empty input" in page.inner_text(":target")


def test_a_search_finds_a_test_and_back_undoes_it(visit, mixed):
    page = visit(mixed)
    shown, every = page.locator("#matrix tbody tr:visible th"), page.locator("#matrix tbody tr").count()
    page.locator("[name=q]").press_sequentially("TestSine")
    assert shown.all_inner_texts() == ["sin"] and page.locator("#classes tr:visible").count() == 1
    page.select_option("[name=standing]", "fail")
    for count in (1, every):
        page.go_back()
        page.wait_for_selector(f"#filters output:text-matches('^{count} of')")


def test_the_focus_never_lies_under_the_headings(visit, tmp_path):
    failing = [Result(f"t.py::T::{at}", "fail", "float32", [f"k{at:03}"]) for at in range(90)]
    report.write(make_run(*failing), tmp_path)
    page = visit(tmp_path)
    page.locator("#matrix tbody a").last.focus()
    for _ in range(60):
        page.keyboard.press("Shift+Tab")
        headings = page.locator("#matrix thead th").first.bounding_box()
        assert page.locator(":focus").bounding_box()["y"] >= headings["y"] + headings["height"] - 1


def test_a_phone_keeps_the_headings_and_whole_numbers(visit, faulty, wide):
    page = visit(wide)
    page.set_viewport_size({"width": 390, "height": 844})
    page.locator("#matrix tbody tr").nth(100).scroll_into_view_if_needed()
    assert is_on_screen(page.locator("#matrix [data-dtype]").first)
    page = visit(faulty)
    page.set_viewport_size({"width": 390, "height": 844})
    assert set(page.locator(".mismatch td").evaluate_all(LINES)) == {1}


def test_the_page_of_a_model_names_what_is_missing_and_marks_the_parts_of_a_step(visit, tmp_path):
    script = Path(__file__).parents[1] / "scripts" / "habits" / "gradient_accumulation.py"
    variables = {"NPU_SIM_WITHOUT": "silu", "NPU_SIM_FAULT": "adagrad:garbage"}
    qualify(tmp_path, "model", script, "--device=sim", "--explain=0", **variables)
    page = visit(tmp_path / "npu-results")
    page.set_viewport_size({"width": 390, "height": 844})
    assert re.search("lacks .* silu", page.inner_text("header"))
    labels = page.locator(".plot .label")
    assert {"forward", "backward", "optimizer", "judging stopped"} <= set(labels.all_text_contents())
    assert min(each.bounding_box()["height"] for each in page.locator(".plot text").all()) >= 10
    assert not page.evaluate(WIDER_THAN_THE_WINDOW)


def test_the_page_says_what_was_tested_and_counts_the_untested(visit, faulty):
    page = visit(faulty)
    tested = page.inner_text("#tested")
    assert re.search(r"[0-9a-f]{64}", tested) and "--kernel tanh" in tested and "full" in tested
    counts = " ".join(page.locator(".counts a").all_inner_texts())
    assert re.search(r"1 pass with limits 7 fail 1 incomplete 0 missing [\d,]{3,} untested", counts)


def test_a_failure_shows_no_error_that_is_within_its_limit(visit, faulty):
    rows = visit(faulty).locator(".mismatch tbody tr").all_inner_texts()
    numbers = [[float(cell) for cell in row.split("\t")[1:]] for row in rows]
    assert numbers and all(not abs(got - expected) <= allowed for got, expected, allowed in numbers)


def test_the_copied_command_works_in_another_folder(visit, faulty, tmp_path):
    page = visit(faulty)
    (button := entry(page, "sigmoid").locator("button")).click()
    for word in ("Copied", "Copy"):
        expect(button).to_have_text(word)
    command = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert not [word for word in command if re.search("(^|=)/", word)]
    shutil.copy(faulty.parent / "device.toml", tmp_path)
    start = command.index("npu-qualify")
    done = qualify(tmp_path, *command[start + 1 :], **dict(each.split("=", 1) for each in command[1:start]))
    assert done.returncode == 0 and list(tmp_path.glob("repro*.py")), done.stdout + done.stderr


def test_limits_and_relaxations_name_their_kernels(visit, faulty):
    page = visit(faulty)
    for reason in ("a short table", "no such input"):
        assert page.locator("#caveats li", has_text=reason).locator("small").inner_text() == "sin"


def test_a_filter_has_an_address(visit, faulty):
    page = visit(faulty)
    page.locator(".counts").get_by_text("fail").click()
    shown = page.locator("#matrix tbody tr:visible th")
    page.wait_for_selector("#filters output:text('7 of')")
    assert shown.all_inner_texts() == sorted(FAULTS) and is_on_screen(shown.first)
    page.fill("[name=q]", "GRAD")
    again = visit(faulty, "#" + page.url.partition("#")[2])
    assert again.locator("#matrix tbody tr:visible th").all_inner_texts() == ["cos_grad", "softmax_grad"]


def test_with_a_dtype_chosen_the_numbers_are_of_that_dtype(visit, wide):
    page = visit(wide, "#order=nearest+miss+first")
    first = page.locator("#matrix tbody tr").first
    assert "149\t31 of 32" in first.inner_text() and is_on_screen(first.locator("td").first)
    assert "One unit is" in page.inner_text("#support")
    page.select_option("[name=dtype]", DTYPES[2])
    assert "000\t3 of 32" in first.inner_text()
    assert page.locator("#matrix [data-dtype]:visible").all_inner_texts() == [DTYPES[2]]


def test_the_keyboard_crosses_the_page_in_a_few_stops(visit, faulty):
    page, stops = visit(faulty), []
    while "The machine" not in stops:
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.textContent"))
        assert len(stops) < 90
    assert stops.count("Copy") >= len(FAULTS)


def test_a_phone_needs_no_sideways_scrolling(visit, faulty, wide):
    for folder in (faulty, wide):
        page = visit(folder)
        page.set_viewport_size({"width": 390, "height": 844})
        page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
        assert not page.evaluate(WIDER_THAN_THE_WINDOW) and is_on_screen(page.locator(".counts"))


def test_the_dark_theme_follows_the_system(visit, faulty):
    page, brightness = visit(faulty), {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours = page.evaluate(
            "(({color, backgroundColor}) => [color, backgroundColor])(getComputedStyle(document.body))"
        )
        brightness[scheme] = [sum(map(int, re.findall(r"\d+", colour))) > 384 for colour in colours]
    assert brightness == {"light": [False, True], "dark": [True, False]}


def test_paper_is_a_short_certificate_whatever_is_filtered(visit, wide, mixed, faulty):
    page = visit(wide, "#q=007&dtype=bool")
    text, sheets = printed(page)
    assert sheets <= 2 and ",".join(DTYPES) in text and "Signature" in text
    assert all(f"its_own_{number:03}" in text for number in range(150))
    text, _ = printed(visit(mixed))
    assert all(part in text for part in ("FAILED", "noemptyinput", "ashorttable", "anoldbug", "Wrong(4)"))
    assert printed(page := visit(faulty))[1] <= 2
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 700, "height": 1000})  # A4 within its margins
    assert not page.evaluate(WIDER_THAN_THE_WINDOW)


def test_text_stays_text(visit, tmp_path):
    failing = Result(f"t.py::T::{NASTY}", "fail", "float16", [NASTY], NASTY, mismatch=MISMATCH)
    formula = Result("t.py::T::sum", "pass", "float32", ["=SUM(A1)"])
    report.write(make_run(passing(relaxed=[NASTY]), failing, formula, notes=[NASTY]), tmp_path)
    page = visit(tmp_path)
    assert page.locator("img").count() == 0 and page.title().startswith("FAILED")
    page.click("#order li a")
    assert page.locator(".entry:target h3").inner_text() == f"1. {SHOWN}"
    assert SHOWN.replace("`", "") in page.inner_text("#caveats")  # what stood between them is shown as code
    with (tmp_path / "support.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["kernel"]: row for row in csv.DictReader(file)}
    assert set(rows) == {SHOWN, "'=SUM(A1)", "abs", "exp", "idle"}
    assert (rows["abs"]["float32"], rows["abs"]["float16"], rows["abs"]["int64"]) == ("pass", "untested", "")
    assert rows["abs"]["run"] == "FAILED on the simulated NPU"
    table = [line for line in (tmp_path / "support.md").read_text("utf-8").splitlines() if line[:1] == "|"]
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in table}) == 1 and len(table) == 7


def test_against_adds_what_changed(visit, tmp_path):
    old = saved(tmp_path / "old", make_run(passing()))
    new = saved(tmp_path / "new", make_run(Result("t.py::T::a", "crash", "float32", ["abs"])))
    assert cli.main(["report", str(new), "--against", str(old)]) == 1
    for text in (visit(new).inner_text("#changes"), (new / "summary.md").read_text()):
        assert "Newly failing (1)" in text and "pass -> crash" in text and "Regression." in text


def test_the_page_of_bench_fits_a_phone_and_leads_from_a_kernel_to_its_calls(visit, tmp_path):
    hostile = timing(NASTY, 1e-3, operations=10**6)
    found = bench([*recorded(2).timings, hostile], bytes=1e10, float32=1e10)
    bench_reports.write(Summary(found, make_run(passing()), Changes(recorded(0), found)), tmp_path)
    page = visit(tmp_path)
    assert is_on_screen(page.get_by_text("SIMULATED DEVICE")) and page.locator("svg.plot").count() == 2
    assert "log2 got slower" in page.locator("#changes").inner_text()
    page.set_viewport_size({"width": 390, "height": 800})
    assert not page.evaluate(WIDER_THAN_THE_WINDOW) and SHOWN in page.locator("#tuning").inner_text()
    page.locator("#tuning").get_by_role("link", name="log2").click()
    assert is_on_screen(page.get_by_role("heading", name="log2"))
