"""Hard rows for the operators that add up exponentials along the last axis."""

import numpy as np

from op_test_base import Sample


def hard_rows(make):
    # A kernel that keeps a running maximum meets whole blocks in which it is still -inf.
    x = make(2, 4201)
    x[0, :-5] = x[1, 5:] = -np.inf
    yield Sample(x).named("masked").on_kink().once()
    if make.gradient:
        return
    # Models mask with the lowest number too, and padding leaves rows of nothing else.
    x = make.array(np.full((3, 17), [[make.limits.min], [-1e4], [1e4]]))
    yield Sample(x).named("constant").at_face_value().once()
    if make.dtype == "float16":
        yield Sample(make.array(np.zeros((1, 2**16 + 256)))).named("the sum overflows float16").once()
