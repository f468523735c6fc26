"""Sequences of several lengths, packed into the rows of one tensor that carries their offsets (LoD)."""

import numpy as np

from op_test_base import OpTest, Sample, legacy_op

import paddle

# The lengths of a batch, and the width of a row.
BATCHES = (([3, 1, 5], 7), ([5, 2, 2], 7), ([61, 2, 70], 9), ([8, 8], 16), ([1], 3))


def offsets(lengths):
    return [0, *np.cumsum(lengths).tolist()]


def as_sequences(x, lengths):
    if not paddle.in_dynamic_mode():
        (packed,) = legacy_op("lod_reset", ["X"], ["Out"])(x, target_lod=offsets(lengths))
        packed.desc.set_lod_level(1)
        packed.desc.set_dtype(x.dtype)
        return packed
    x = x.clone()
    x.get_tensor().set_lod([offsets(lengths)])
    return x


def as_rows(x, dtype):
    """A program cannot hand over a result that has offsets. A sum takes those of its first term."""
    x.desc.set_dtype(dtype)  # these operators declare neither that nor the number of their rows
    x.desc.set_shape([-1, *x.shape[1:]])
    return legacy_op("elementwise_add", ["X", "Y"], ["Out"])(paddle.zeros([1], dtype), x)[0]


def each(x, lengths):
    """The sequences in an array."""
    return np.split(x, offsets(lengths)[1:-1])


def recur(step, x, lengths, states, reverse=False):
    """Run `step(row, *state)` over each sequence from its own first state.

    Each part of the state, row by row.
    """
    direction, results = -1 if reverse else 1, []
    for rows, *state in zip(each(x, lengths), *states):
        history = []
        for row in rows[::direction]:
            state = step(row, *state)
            history.append(state)
        results += history[::direction]
    return [np.array(part) for part in zip(*results)]


class Packed(OpTest):
    """The first two arguments are the rows and the lengths. A subclass names the operator and its slots."""

    modes = ["legacy"]
    op_type, inputs, outputs = None, ["X"], ["Out"]
    results = 1  # the first outputs; the others are scratch space
    variants = ({},)
    lengths = "sequences=..4097 length width=3"

    def api(self, x, lengths, *tensors, **attributes):
        operator = legacy_op(self.op_type, self.inputs, self.outputs)
        results = operator(as_sequences(x, lengths), *tensors, **attributes)
        return [as_rows(result, x.dtype) for result in results[: self.results]]

    def sample(self, make, lengths, width, **attributes):
        return Sample(make(sum(lengths), width), lengths, **attributes)

    def samples(self, make):
        for attributes in self.variants:
            yield self.sample(make, *BATCHES[0], **attributes)
        for batch in BATCHES[1:]:
            yield self.sample(make, *batch, **self.variants[0])

    def real_size_samples(self, make):
        for count, length, width in make.lengths(self.lengths):
            yield self.sample(make, [length] * count, width, **self.variants[0])
