"""The report page in Chromium: on a screen, on a phone, by keyboard, in the dark and on paper."""

import csv
import io
import re
import shlex
import shutil
import unicodedata

import pytest
from playwright.sync_api import sync_playwright
from pypdf import PdfReader
from runner_support import qualify, run_on_sim
from test_bench_figures import bench, recorded, timing
from test_runner_reports import MISMATCH, NASTY, SHOWN, make_run, passing, saved

from op_test_base import report
from op_test_base.cli import main as cli
from op_test_base.core.result import Result
from op_test_base.core.vocabulary import DTYPES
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


def is_on_screen(locator):
    box, window = locator.bounding_box(), locator.page.viewport_size
    return (
        box["y"] >= -1
        and box["y"] + box["height"] <= window["height"]
        and box["x"] + box["width"] <= window["width"]
    )


def printed(page):
    """The text of the PDF, without white space or ligatures."""
    sheets = PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    return re.sub(r"\s", "", unicodedata.normalize("NFKC", "".join(each.extract_text() for each in sheets)))


def test_the_first_screen_leads_to_each_broken_kernel_in_one_click(visit, faulty):
    page = visit(faulty)
    assert page.locator(".broken a").all_inner_texts() == sorted(FAULTS)
    assert page.locator(".entry").count() == len(FAULTS)
    for kernel in FAULTS:
        page.evaluate("scrollTo(0, 0)")
        link = page.locator(".broken").get_by_text(kernel, exact=True)
        assert is_on_screen(link)
        link.click()
        assert page.url.endswith(f"#kernel-{kernel}") and is_on_screen(
            page.locator(f"#kernel-{kernel} .lead")
        )
    assert page.inner_text("#kernel-exp .lead code") == "empty"
    assert page.locator("#kernel-tanh svg path").count() == 1


def test_the_first_screen_says_what_was_tested_and_counts_the_untested(visit, faulty):
    page = visit(faulty)
    assert is_on_screen(page.locator("#tested"))
    tested = page.inner_text("#tested")
    assert re.search(r"[0-9a-f]{64}", tested) and "--kernel tanh" in tested and "full" in tested
    counts = " ".join(page.locator(".counts a").all_inner_texts())
    assert re.search(r"1 pass with limits 7 fail 1 incomplete \d+ missing [\d,]{3,} untested", counts)


def test_a_failure_shows_no_error_that_is_within_its_limit(visit, faulty):
    rows = visit(faulty).locator(".mismatch tbody tr").all_inner_texts()
    numbers = [[float(cell) for cell in row.split("\t")[1:]] for row in rows]
    assert numbers and all(not abs(got - expected) <= allowed for got, expected, allowed in numbers)


def test_the_copied_command_works_in_another_folder(visit, faulty, tmp_path):
    page = visit(faulty)
    page.click("#kernel-sigmoid button")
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
        assert len(stops) < 80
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


def test_paper_holds_every_row_column_and_test_whatever_is_filtered(visit, wide):
    page = visit(wide, "#q=007&dtype=bool")
    text = printed(page)
    assert text.count("\u2713") == 150 * len(DTYPES) + 1  # and one in the legend
    assert all(f"{dtype}_{number:03}" in text for dtype in DTYPES for number in range(150))
    page.goto((wide / "report.html").as_uri())
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 700, "height": 1000})  # A4 within its margins
    assert not page.evaluate(WIDER_THAN_THE_WINDOW)


def test_paper_holds_every_entry(visit, faulty):
    page = visit(faulty)
    text = printed(page)
    commands = page.locator(".entry .copyable pre, #matrix tbody th").all_inner_texts()
    assert [each for each in commands if re.sub(r"\s", "", each) not in text] == []


def test_text_stays_text(visit, tmp_path):
    failing = Result(f"t.py::T::{NASTY}", "fail", "float16", [NASTY], NASTY, mismatch=MISMATCH)
    formula = Result("t.py::T::sum", "pass", "float32", ["=SUM(A1)"])
    report.write(make_run(passing(relaxed=[NASTY]), failing, formula, notes=[NASTY]), tmp_path)
    page = visit(tmp_path)
    assert page.locator("img").count() == 0 and page.title().startswith("FAILED")
    page.click(".broken a")
    assert page.locator(".entry:target h3").inner_text() == SHOWN and SHOWN in page.inner_text("#caveats")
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
