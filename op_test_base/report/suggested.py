"""suggested-limits.toml: a device file with the conditions that were tested."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator

from op_test_base.formats.device_file import FORMAT
from op_test_base.report.kernels import Kernel
from op_test_base.report.verdict import Verdict

_PREAMBLE = f"""\
# Each limit was tested: fresh calls inside it failed, and fresh calls just outside passed.
# Copy one into your device file only if you mean not to offer those calls, and give your own reason.
format = {FORMAT}
"""


def render(verdict: Verdict) -> list[str]:
    """Empty if there is no limit to suggest."""
    limits = [text for kernel in verdict.kernels.values() for text in _limits(kernel)]
    return [_PREAMBLE, *limits] if limits else []


def _limits(kernel: Kernel) -> Iterator[str]:
    """A kernel gets none if one of its bad calls lies outside them all, or if it is always wrong."""
    dtypes: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for bad in kernel.bad_calls:
        dtypes[tuple(bad.problem.when or ())].update(filter(None, [bad.problem.dtype or bad.result.dtype]))
    for when, names in () if () in dtypes else dtypes.items():
        fields = {
            "kernels": [kernel.name],
            "dtypes": sorted(names),
            "when": when,
            "reason": "these calls go wrong",
        }
        yield "\n[[limit]]\n" + "".join(
            f"{key} = {json.dumps(value)}\n" for key, value in fields.items() if value
        )
