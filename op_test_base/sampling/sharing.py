"""Make samples whose operands share memory from an ordinary one, as `x * x` and `x[1:] - x[:-1]` do."""

from __future__ import annotations

import itertools

import numpy as np

from op_test_base.core.sample import Sample
from op_test_base.sampling.make import Make

_SHIFT = 3  # elements from the start of one overlapping view to that of the other


def of_sample(make: Make, sample: Sample) -> list[Sample]:
    """If two of its arrays were drawn alike, either is a valid value for the other. Else there are none."""
    arrays = [array for _, _, array in sample.arrays()]
    free = [at for at, array in enumerate(arrays) if array.size > _SHIFT]
    pairs = (
        pair for pair in itertools.combinations(free, 2) if make.drew_alike(*(arrays[at] for at in pair))
    )
    if sample.keeps_layout or not (pair := next(pairs, None)):
        return []

    def with_operands(remark: str, *operands: np.ndarray) -> Sample:
        chosen = dict(zip(pair, operands))
        shared = sample.with_arrays([chosen.get(at, array.copy()) for at, array in enumerate(arrays)])
        shared.remark = remark
        return shared.as_laid_out().once()

    x, y = (arrays[at].copy() for at in pair)
    memory = np.concatenate([x.ravel(), y.ravel()[:_SHIFT]])
    return [
        with_operands("one tensor as two operands", x, x),
        with_operands(
            "overlapping views", memory[:-_SHIFT].reshape(x.shape), memory[_SHIFT:].reshape(x.shape)
        ),
    ]
