"""Adding a border to a tensor, and cutting one off."""

import numpy as np

from npu_tests.families.adjust import eager_only
from npu_tests.families.movement import Movement, verbatim
from op_test_base import Sample, legacy_op
from op_test_base.dtypes import HALVES

import paddle
import paddle.nn.functional as F


class TestPad(Movement):
    """With a pair of widths for every axis, starting at the first."""

    api = F.pad
    kernels = ["pad", "pad_grad"]
    second_order = True
    axes = "ab"

    def reference(self, x, pad, value=0.0):
        return np.pad(x, np.reshape(pad, (-1, 2)), constant_values=value)

    def samples(self, make):
        yield Sample(make(3, 17), [1, 2, 3, 0], value=3.0).named("a value")
        yield Sample(make(3, 17), [2, 1, 0, 3])
        yield Sample(make(3, 17), [1, 2, 3, 0], value=-1.0 if make.is_integer else -1.375).named("a value")
        yield Sample(make(3, 17), [0, 0, 0, 0])
        yield Sample(make(1031), [2, 33])
        yield Sample(make(16, 16), [0, 0, 8, 8])
        yield Sample(make(2, 1, 3, 2, 1, 2), [0, 1, 1, 0, 0, 0, 2, 1, 0, 0, 1, 1])
        yield Sample(make(0, 3), [0, 0, 1, 1]).named("empty")
        yield Sample(make(0, 3), [1, 1, 0, 1], value=2.0).named("nothing but border")
        yield verbatim(make.extremes(), [1, 2], value=-np.inf if make.is_float else 1.0)

    def random_sample(self, make):
        shape = make.shape(max_rank=4, elements=60)
        return Sample(make(*shape), make.rng.integers(0, 3, 2 * len(shape)).tolist())


class TestPad3d(Movement):
    """With a pair of widths for every spatial axis, starting at the last."""

    api = F.pad
    kernels = ["pad3d", "pad3d_grad"]
    second_order = True
    numpy_modes = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}

    def reference(self, x, pad, mode="constant", value=0.0, data_format="NCDHW"):
        spatial = np.reshape(pad, (-1, 2))[::-1].tolist()
        widths = [(0, 0), (0, 0), *spatial] if data_format[1] == "C" else [(0, 0), *spatial, (0, 0)]
        if mode == "constant":
            return np.pad(x, widths, constant_values=value)
        return np.pad(x, widths, self.numpy_modes[mode])

    def samples(self, make):
        widths = [1, 2, 2, 0, 0, 1]
        for layout in ("NCDHW", "NDHWC"):
            yield Sample(make(2, 3, 3, 4, 5), widths, value=3.0, data_format=layout).named("a value")
            for mode in self.numpy_modes:
                yield Sample(make(2, 3, 3, 4, 5), widths, mode=mode, data_format=layout)
        yield Sample(make(2, 3, 3, 4, 5), widths, data_format="NCDHW")
        yield Sample(make(1, 2, 17, 33), [3, 1, 0, 2], mode="reflect", data_format="NCHW")
        yield Sample(make(2, 16, 8), [9, 7], mode="replicate", data_format="NLC")
        yield Sample(make(0, 2, 2, 2, 2), [1, 0, 0, 1, 1, 1], data_format="NCDHW").named("empty")
        yield verbatim(make.extremes(1, 1, 1, 3, 4), [1, 0, 0, 1, 1, 1], value=-2.0, data_format="NCDHW")

    def real_size_samples(self, make):
        for shape in make.lengths("n c d h w"):
            yield Sample(make(*shape), [1, 0, 0, 0, 0, 1], value=3.0, data_format="NCDHW").named("a value")

    def random_sample(self, make):
        return Sample(
            make(2, *make.rng.integers(3, 5, 4)),
            make.rng.integers(0, 3, 6).tolist(),
            mode=make.choice(["constant", *self.numpy_modes]),
            data_format=make.choice(["NCDHW", "NDHWC"]),
        )

    def invalid_samples(self, make):
        yield Sample(make(1, 1, 2, 2, 2), [1] * 6, mode="mirror", data_format="NCDHW")


class Cropping(Movement):
    axes = "ab 1:ab"

    def reference(self, x, shape, offsets=None):
        """A size of -1 reaches to the end."""
        starts = offsets or [0] * x.ndim
        return x[
            tuple(slice(start, None if size == -1 else start + size) for start, size in zip(starts, shape))
        ]

    def samples(self, make):
        yield Sample(make(5, 17), [2, 9], offsets=[1, 3])
        yield Sample(make(5, 17), [2, 9])
        yield Sample(make(5, 17), [3, -1], offsets=[2, 4])
        yield Sample(make(7, 257), [5, 255], offsets=[1, 1])
        yield Sample(make(2, 3, 2, 4, 3), [1, 2, 2, 3, 1], offsets=[1, 0, 0, 1, 2])
        yield verbatim(make.extremes(2, 11), [1, 11], offsets=[1, 0])


@eager_only(*HALVES)
class TestCrop(Cropping):
    api = paddle.crop
    kernels = ["crop", "crop_grad"]

    def invalid_samples(self, make):
        yield Sample(make(2, 3), [2, 2], offsets=[0, 2])


class TestLegacyCrop(Cropping):
    kernels = ["legacy_crop", "legacy_crop_grad"]
    modes = ["legacy"]

    def api(self, x, shape, offsets=None):
        offsets = offsets or [0] * len(shape)
        shape = [old - start if size == -1 else size for old, start, size in zip(x.shape, offsets, shape)]
        return legacy_op("crop", ["X"], ["Out"])(x, shape=shape, offsets=offsets)
