"""Sparse tensors as their parts. `positions` is [indices] in the format COO, and [crows, cols] in CSR."""

import math

import numpy as np

from op_test_base import OpTest

import paddle
from paddle.base import core


def assembled(values, positions, shape):
    """No kernel takes part."""
    build = core.eager.sparse_coo_tensor if len(positions) == 1 else core.eager.sparse_csr_tensor
    return build(*(part.contiguous() for part in (*positions, values)), list(shape), True)


def parts(tensor):
    """The values, the positions and the shape, with no kernel of the card.

    `Tensor.cpu` takes a sparse tensor for a dense one and crashes, and `values` is a kernel. So the tensor is
    copied into one on the host. There that kernel lacks bfloat16, but we still hold the values' memory.
    """
    held = [tensor.indices()] if tensor.is_sparse_coo() else [tensor.crows(), tensor.cols()]
    positions, shape = [part.numpy() for part in held], tensor.shape
    block = shape[len(np.atleast_2d(positions[0])) :] if tensor.is_sparse_coo() else []
    dtype = str(tensor.dtype).removeprefix("paddle.")
    blank = np.full((positions[-1].shape[-1], *block), 77, dtype.replace("bfloat16", "uint16"))
    values, *copies = (core.eager.Tensor(array, paddle.CPUPlace()) for array in (blank, *positions))
    (copy := assembled(values, copies, shape)).copy_(tensor, True)
    values = values if dtype == "bfloat16" else copy.values()
    return values.numpy().view(dtype), positions, np.array(shape)


def coordinates(positions, shape):
    """An index for each sparse axis."""
    if len(positions) == 1:
        return tuple(np.atleast_2d(positions[0]))
    counts = np.diff(positions[0].reshape(-1, shape[-2] + 1)).ravel()
    return *np.unravel_index(np.repeat(np.arange(counts.size), counts), shape[:-1]), positions[1]


def dense(values, positions, shape):
    """Entries at one place add up."""
    where, whole = coordinates(positions, shape), np.zeros(tuple(shape), values.dtype)
    np.add.at(whole, where, values.reshape(len(where[0]), *shape[len(where) :]))
    return whole


def positions_of(stored, form, dtype="int64"):
    """Of the places at which a boolean array is true."""
    if form == "coo":
        return [np.array(np.nonzero(stored), dtype)]
    ends = np.cumsum(stored.sum(-1), -1)
    crows = np.concatenate([np.zeros_like(ends[..., :1]), ends], -1)
    return [crows.ravel().astype(dtype), np.nonzero(stored)[-1].astype(dtype)]


class OnSparse(OpTest):
    """The name of its kernel tells the format."""

    modes = ["dygraph"]
    ranks_of_coo, ranks_of_csr = (2, 1, 4), (2, 3)
    has_dense_axes = True  # in COO, an entry may be a block along the last axes
    index_dtypes = ("int64", "int32")

    @property
    def form(self):
        return "csr" if "csr" in self.kernels[0] else "coo"

    def pattern(self, make):
        """Which places hold an entry, and the whole tensor's shape."""
        make.allow(1 / 4)
        shape = make.dims(ranks=getattr(self, f"ranks_of_{self.form}"), least=1)
        has_blocks = self.form == "coo" and self.has_dense_axes and len(shape) > 1
        sparse_axes = len(shape) - (make.choice([0, 1], "dense axes") if has_blocks else 0)
        share = make.choice({"some": 0.4, "all": 1, "few": 0.05, "one": 0}, "entries", minor=True)
        stored = make.rng.random(shape[:sparse_axes]) < share
        stored.flat[make.rng.integers(math.prod(stored.shape))] = True
        return stored, tuple(shape)

    def positions(self, make, stored):
        return positions_of(stored, self.form, make.choice(self.index_dtypes, "index dtype", minor=True))

    def operand(self, make, kinds=()):
        stored, shape = self.pattern(make)
        values = make.values("values", (int(stored.sum()), *shape[stored.ndim :]), kinds)
        return values, self.positions(make, stored), shape

    def extremes(self, make):
        """An operand of 22 entries."""
        return make.extremes(22), positions_of(np.arange(44).reshape(4, 11) % 2 == 0, self.form), (4, 11)
