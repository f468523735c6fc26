"""How far apart two runs of a model are in one result."""

from __future__ import annotations

import math

import numpy as np

from op_test_base import dtypes


def distance(got: np.ndarray, wanted: np.ndarray) -> float:
    """The norm of the difference over the norm of what was wanted. A NaN in the wrong place counts as 1."""
    with np.errstate(all="ignore"):
        got, wanted = (dtypes.widen(array).reshape(-1) + 0.0 for array in (got, wanted))
        differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
        size = float(np.linalg.norm(wanted[np.isfinite(wanted)]))
        ratio = float(np.linalg.norm(got[differs] - wanted[differs])) / size if size else float(differs.any())
    return ratio if math.isfinite(ratio) else 1.0
