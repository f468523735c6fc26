"""The support table, for the vendor's customers: each kernel's dtypes and limits, as Markdown and CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator

from op_test_base.core.vocabulary import DTYPES, ReferenceKind
from op_test_base.formats.text import published
from op_test_base.report.environment import setting
from op_test_base.report.kernels import Kernel
from op_test_base.report.markdown import escaped
from op_test_base.report.verdict import Verdict

ANY = "any"  # the column of tests that name no dtype
_REFERENCES: dict[str, str] = {
    ReferenceKind.INDEPENDENT: "independent",
    ReferenceKind.PADDLE_CPU: "Paddle's CPU",
    ReferenceKind.STATED: "stated in the test",
}


def dtypes_of(verdict: Verdict) -> list[str]:
    used = {dtype for kernel in verdict.kernels.values() for dtype in kernel.dtypes}
    return [dtype for dtype in dict.fromkeys([*DTYPES, *sorted(used - {""}), ""]) if dtype in used]


def references_of(kernel: Kernel) -> str:
    return ", ".join(_REFERENCES.get(kind, kind) for kind in kernel.references)


def _rows(verdict: Verdict) -> Iterator[list[str]]:
    dtypes = dtypes_of(verdict)
    yield ["kernel", "standing", *(dtype or ANY for dtype in dtypes), "limits", "reference", "not judged"]
    for kernel in verdict.kernels.values():
        if not kernel.is_callback:
            cells = [kernel.dtypes.get(dtype, "") for dtype in dtypes]
            notes = "; ".join(kernel.limits), references_of(kernel), "; ".join(kernel.unjudged)
            yield [kernel.name, kernel.standing, *cells, *notes]


def as_markdown(verdict: Verdict) -> Iterator[str]:
    yield f"# Kernels of {escaped(verdict.header.device_name)}\n\n"
    yield escaped(f"{verdict.word} on {setting(verdict.header)}. {verdict.kernel_sentence}") + "\n\n"
    for notice in verdict.notices():
        yield f"> {escaped(notice)}\n\n"
    for number, row in enumerate(_rows(verdict)):
        yield f"| {' | '.join(map(escaped, row))} |\n" + f"|{'---|' * len(row)}\n" * (number == 0)


def as_csv(verdict: Verdict) -> Iterator[str]:
    """Each row says which run it is from, since rows get copied apart."""
    device = "the simulated NPU" if verdict.header.device_name == "sim" else verdict.header.device_name
    text, run = io.StringIO(), f"{verdict.word} on {device}"
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(
        map(_not_a_formula, [*row, run if number else "run"]) for number, row in enumerate(_rows(verdict))
    )
    yield "\ufeff"  # without it, Excel does not read UTF-8
    yield text.getvalue()


def _not_a_formula(cell: str) -> str:
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + published(cell)
