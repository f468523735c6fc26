"""Adding a border to a tensor, and cutting one off."""

import numpy as np

from npu_tests.families.adjust import eager_only
from npu_tests.families.images import image
from npu_tests.families.movement import Movement, verbatim
from npu_tests.families.windows import channels_first
from op_test_base import Sample, legacy_op
from op_test_base.dtypes import HALVES

import paddle
import paddle.nn.functional as F


class TestPad(Movement):
    """With a pair of widths for every axis, starting at the first."""

    api = F.pad
    kernels = ["pad", "pad_grad"]
    second_order = True

    def reference(self, x, pad, value=0.0):
        return np.pad(x, np.reshape(pad, (-1, 2)), constant_values=value)

    def random_sample(self, make):
        make.allow(1 / 8)
        shape, axis = make.dims_and_axis(signed=False)
        widths = [[0, 0]] * len(shape)
        widths[axis - 1] = make.choice({"both": [1, 2], "none": [0, 0], "after": [0, 1]}, "the axis before")
        widths[axis] = [make.integer("before", 1, 0, 70), make.integer("after", 2, 0, 70)]
        value = make.choice([0.0, 3.0, -1.0 if make.is_integer else -1.375], "value")
        return Sample(make.values("x", shape), np.ravel(widths).tolist(), value=value).tagged(
            "a value", value
        )

    def samples(self, make):
        yield Sample(make(0, 3), [1, 1, 0, 1], value=2.0).named("nothing but border")
        yield verbatim(make.extremes(), [1, 2], value=-np.inf if make.is_float else 1.0)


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

    def random_sample(self, make):
        mode, rank = (
            make.choice(["constant", *self.numpy_modes], "mode"),
            make.choice([3, 2, 1], "spatial axes"),
        )
        make.allow(1 / 8)
        shape, data_format = image(make, rank, least_batch=1)
        sizes, widths = channels_first(np.broadcast_to(0, shape), data_format).shape[2:], []
        for at, size in enumerate(sizes[::-1]):
            most = {"reflect": size - 1, "circular": size}.get(mode, 2 if at else 40)
            sides = (f"{side} {'whd'[at]}" for side in ("before", "after"))
            widths += [
                make.integer(side, 1 + at % 2, 0, min(most, 3 if at else 40), minor=bool(at))
                for side in sides
            ]
        value = make.choice([0.0, 3.0], "value") if mode == "constant" else 0.0
        sample = Sample(make.values("x", shape), widths, mode=mode, value=value, data_format=data_format)
        return sample.tagged("a value", value)

    def samples(self, make):
        yield Sample(make(0, 2, 2, 2, 2), [1, 0, 0, 1, 1, 1], data_format="NCDHW").named("empty")
        yield verbatim(make.extremes(1, 1, 1, 3, 4), [1, 0, 0, 1, 1, 1], value=-2.0, data_format="NCDHW")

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
