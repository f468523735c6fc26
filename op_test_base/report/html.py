"""report.html: one file with its style, script and data inside. The verdict reads without the script."""

from __future__ import annotations

import json
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from op_test_base.records import schema
from op_test_base.records.device_file import DTYPES
from op_test_base.records.results import STATUSES, WRONG
from op_test_base.records.text import visible
from op_test_base.report.verdict import Verdict


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _tag(name: str, text: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{escape(visible(text))}</{name}>"


def _shown(value: Any) -> Any:
    """The same data with every text visible. Numbers become finite, as JSON wants."""
    if isinstance(value, str):
        return visible(value, lines=True)
    if isinstance(value, list):
        return [_shown(item) for item in value]
    if isinstance(value, dict):
        return {visible(key): _shown(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and value - value != 0 else value


def _data(verdict: Verdict) -> str:
    """Results in order of id, each as [id, units, seconds, the number of its other fields in `shared`]."""
    rows: list[list[Any]] = []
    shared: dict[str, int] = {}  # most passing tests differ in nothing else, which keeps the page small
    for result in sorted(verdict.run.results, key=lambda result: result.id):
        rest = json.loads(schema.dumps(result))
        test_id, units, seconds = (rest.pop(name, None) for name in ("id", "units", "seconds"))
        if result.status in (*WRONG, "known"):
            rest["rerun"] = verdict.command(result)
        number = shared.setdefault(json.dumps(rest), len(shared))
        rows.append([visible(test_id), units and _shown(float(f"{units:.3g}")), seconds, number])
    data = {
        "statuses": STATUSES,
        "dtypes": DTYPES,
        "offered": _shown(verdict.header.kernels),
        "shared": [_shown(json.loads(text)) for text in shared],
        "rows": rows,
    }
    # With no `<` in it, nothing in the data can end the script element that holds it.
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def render(verdict: Verdict) -> str:
    headings, *rows = verdict.table()
    counts = [f"<tr>{''.join(_tag('th', heading) for heading in headings)}</tr>"]
    for status, *numbers in rows:
        cells = "".join(_tag("td", number, ' class="zero"' if number == "0" else "") for number in numbers)
        counts.append(f'<tr><th><span class="mark {status}"></span> {status}</th>{cells}</tr>')
    lists = [
        f"<details open>{_tag('summary', f'{title} ({len(lines)})')}"
        f"<ul>{''.join(_tag('li', str(line)) for line in lines)}</ul></details>"
        for title, lines in verdict.caveats
    ]
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=_asset("page.js"),
        data=_data(verdict),
        device=escape(visible(verdict.header.device)),
        tone="bad" if verdict.exit_status else "good",
        word=verdict.word,
        sentence=escape(visible(verdict.sentence)),
        notices="".join(_tag("p", notice, ' class="notice"') for notice in verdict.notices()),
        counts="".join(counts),
        facts="".join(_tag("dt", name) + _tag("dd", value) for name, value in verdict.facts()),
        lists="".join(lists),
    )
