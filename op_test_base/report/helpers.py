"""The helper kernels that a plugin lacks, in the order in which to write them."""

from __future__ import annotations

from collections.abc import Iterator

from op_test_base.formats.header import Environment
from op_test_base.operators import facts


def lines(environment: Environment) -> Iterator[str]:
    """A helper counts as lacking in each real dtype that the card computes in."""
    offered = environment.kernels
    of_card = sorted(
        {dtype for names in offered.values() for dtype in names if "float" in dtype and "8" not in dtype}
    )
    for name, gain in facts.HELPERS.items():
        has = {*offered.get(name, ()), *environment.kernels_from_paddle.get(name, ())}
        if lacking := [dtype for dtype in of_card if dtype not in has]:
            dtypes = f" In {', '.join(lacking)}." if len(lacking) < len(of_card) else ""
            yield f"{name:14}{gain}{dtypes}"
