"""A tensor of any height, described by four rows. It never exists on the host in one piece."""

import math
from dataclasses import dataclass

import numpy as np

from op_test_base import buffers, dtypes

import paddle

# The usual row, then three marked ones: one a third of the way down, the first past the edge, and the last.
KINDS = 4
_PIECE = 1 << 20  # elements copied at a time


@dataclass(frozen=True)
class Tall:
    """`rows` has KINDS entries along `axis`. The first is repeated wherever there is no marked row."""

    rows: np.ndarray
    axis: int = 0
    flat: bool = False  # the tensor has a single, long axis

    @property
    def width(self):
        return self.rows.size // KINDS


class Layout:
    """Where the rows lie when tensors of this width reach just past the element `edge`."""

    def __init__(self, edge, width):
        self.height = math.ceil(edge / width) + 2
        self.marks = np.array([self.height // 3, self.height - 2, self.height - 1])
        self.counts = np.array([self.height - 3, 1, 1, 1])

    def shape(self, tall):
        shape = list(tall.rows.shape)
        shape[tall.axis] = self.height
        return [math.prod(shape)] if tall.flat else shape

    def nbytes(self, tall, dtype):
        return self.height * tall.width * np.dtype(dtype).itemsize

    def pieces(self, tall):
        """Runs of equal rows, in memory order: the first element's index, the row, how many there are."""
        blocks = tall.rows.reshape(math.prod(tall.rows.shape[: tall.axis]), KINDS, -1)
        width = blocks.shape[2]
        step = max(_PIECE // width, 1)
        for number, block in enumerate(blocks):
            base, start = number * self.height, 0
            for kind, mark in enumerate(self.marks.tolist(), 1):
                for first in range(start, mark, step):
                    yield (base + first) * width, block[0], min(step, mark - first)
                yield (base + mark) * width, block[kind], 1
                start = mark + 1

    def upload(self, tall):
        tensor = paddle.empty(self.shape(tall), tall.rows.dtype.name)
        made, values = None, None
        for start, row, count in self.pieces(tall):
            if made != (made := (row.tobytes(), count)):
                values = np.tile(row, count)
            buffers.write(tensor, start, values)
        return tensor

    def compare(self, tensor, tall, judge):
        """Call `judge(got, expected, start)` on every piece, but for exact repeats of an accepted one."""
        accepted = None
        for start, row, count in self.pieces(tall):
            got = buffers.read(tensor, start, start + row.size * count)
            if accepted != (accepted := (row.tobytes(), got.tobytes())):
                judge(got, np.tile(dtypes.widen(row), count), start)
