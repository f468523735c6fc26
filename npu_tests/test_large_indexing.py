"""Reading and writing by index, and moving whole tensors, past 2^31 elements."""

import os
import shutil
import tempfile

import numpy as np

from npu_tests.families.large import GIB, NARROW_FLOATS, LargeTest
from npu_tests.families.tall import KINDS, Tall

import paddle

WIDTH = 67


class Indexing(LargeTest):
    narrowest = ["int8", "uint8", *NARROW_FLOATS]

    def table(self, make, **options):
        return Tall(make(KINDS, WIDTH, low=1, high=50), **options)

    def marks(self):
        return self.tensor(self.layout.marks)


class TestLargeSlice(Indexing):
    kernels = ["slice", "slice_grad"]
    exact = True

    def inputs(self, make):
        return [self.table(make, flat=True)]

    def call(self, x):
        return paddle.slice(x, [0], [int(self.layout.marks[1]) * WIDTH + 3], [x.shape[0] - 1])

    def expect(self, x):
        return x[2:].ravel()[3:-1]


class Update(Indexing):
    differentiable = (0, 1)

    def inputs(self, make):
        return [self.table(make), make(KINDS - 1, WIDTH, low=60, high=70)]


class TestLargeIndexAdd(Update):
    kernels = ["index_add", "index_add_grad"]

    def call(self, x, values):
        return paddle.index_add(x, self.marks(), 0, values)

    def expect(self, x, values):
        return Tall(np.concatenate([x[:1], x[1:] + values]))


class TestLargeIndexPut(Update):
    kernels = ["index_put", "index_put_grad"]
    exact = True

    def call(self, x, values):
        return paddle.index_put(x, [self.marks()], values)

    def expect(self, x, values):
        return Tall(np.concatenate([x[:1], values]))


class TestLargeEmbedding(Indexing):
    kernels = ["embedding", "embedding_grad"]
    exact = True

    def inputs(self, make):
        return [self.table(make)]

    def call(self, weight):
        return paddle.nn.functional.embedding(self.tensor(self.layout.marks[[2, 0, 1, 2]]), weight)

    def expect(self, weight):
        return weight[[3, 1, 2, 3]]


class RoundTrip(LargeTest):
    """The tensor that comes back is negated on the device, which shows that kernels can use it there."""

    narrowest = ["int8", "uint8", "bool"]

    def inputs(self, make):
        return [Tall(make(KINDS, WIDTH))]

    def expect(self, x):
        return Tall(~x)


class TestLargeSaveLoad(RoundTrip):
    kernels = ["bitwise_not"]
    workspace = {"output": 1}
    host_copies = 3

    def call(self, x):
        with tempfile.TemporaryDirectory() as folder:
            need = np.prod(x.shape, dtype=np.int64) * 1.01
            if shutil.disk_usage(folder).free < need:
                self.skipTest(f"needs {need / GIB:.1f} GiB on the disk of {folder}")
            path = os.path.join(folder, "tensor.pdtensor")
            paddle.save(x, path)
            return paddle.bitwise_not(paddle.load(path))


class TestLargeDlpack(RoundTrip):
    """Through the host, since DLPack has no code for most plugins' devices."""

    kernels = ["bitwise_not"]
    workspace = {"output": 1}
    host_copies = 1

    def call(self, x):
        dlpack = paddle.utils.dlpack
        shared = dlpack.from_dlpack(dlpack.to_dlpack(x.cpu()))
        return paddle.bitwise_not(shared.to(x.place))
