"""Samples and references for resizing signals, images and volumes."""

import numpy as np

from npu_tests.families.windows import channels_first, in_format, pixel_weights
from op_test_base import OpTest, Sample

import paddle.nn.functional as F

FORMATS = {1: ("NCW", "NWC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}


def mix(matrices, x):
    """A matrix for each spatial axis. A NaN reaches only the outputs that give it weight."""
    for axis, matrix in enumerate(matrices, 2):
        rows = np.moveaxis(x, axis, -1)
        if np.isfinite(x).all() and x.dtype.kind == "f":
            rows = rows @ matrix.T
        else:
            shares = matrix if (matrix % 1).any() else matrix.astype(x.dtype)
            rows = np.where(matrix != 0, rows[..., None, :] * shares, 0).sum(-1)
        x = np.moveaxis(rows, -1, axis)
    return x


class Resize(OpTest):
    """Resizing is linear: a subclass gives `weights`, the matrix of one axis."""

    mode, rank = None, 2

    def api(self, x, data_format=None, **attributes):
        return F.interpolate(
            x, mode=self.mode, data_format=data_format or FORMATS[self.rank][0], **attributes
        )

    def matrices(self, x, size=None, scale_factor=None, align_corners=False, **attributes):
        for axis, old in enumerate(x.shape[2:]):
            new = int(size[axis] if scale_factor is None else old * scale_factor[axis])
            if align_corners:
                step = (old - 1) / max(new - 1, 1)
            else:
                step = old / new if scale_factor is None else 1 / scale_factor[axis]
            yield self.weights(np.arange(new), step, old, align_corners, **attributes)

    def reference(self, x, data_format="NCHW", **attributes):
        x = channels_first(x, data_format)
        return in_format(mix(self.matrices(x, **attributes), x), data_format).astype(x.dtype)

    def reference_grad(self, upstream, x, data_format="NCHW", **attributes):
        matrices = [matrix.T for matrix in self.matrices(channels_first(x, data_format), **attributes)]
        return in_format(mix(matrices, channels_first(upstream, data_format)), data_format), None

    def sample(self, make, leading, old, new, channels_last=False, **attributes):
        """Sizes are given for three axes, of which the last are used."""
        old, new = old[-self.rank :], list(new[-self.rank :])
        if make.dtype == "float64":  # Paddle computes positions in float32, which holds only binary fractions
            ends = attributes.get("align_corners", False)
            new = [size if size == 1 else ends + 2 ** int(np.log2(size - ends) + 0.5) for size in new]
        x = make(*leading, *old)
        if make.is_integer and not self.exact:  # how a result is rounded is left open, so all are whole
            new, x = [2 * size for size in old], make(*leading, *old, low=0, high=3) * make.array(64)
            attributes.pop("align_corners", None)
        if channels_last:
            x, attributes["data_format"] = np.moveaxis(x, 1, -1).copy(), FORMATS[self.rank][1]
        return Sample(x, size=new, **attributes)

    def samples(self, make):
        # Sizes share no factor or have an exact ratio, so rounding cannot move a position past a pixel.
        usual = make, (2, 3), (3, 5, 7)
        for new in ((4, 8, 9), (2, 3, 4), (3, 5, 7), (2, 8, 4)):
            yield self.sample(*usual, new)
        yield self.sample(*usual, (2, 8, 4), align_corners=True)
        yield self.sample(*usual, (2, 3, 8), channels_last=True)
        yield self.sample(*usual, (1, 1, 1), align_corners=True)
        sample = self.sample(*usual, (2, 4, 9))
        yield Sample(*sample.args, size=np.array(sample.kwargs["size"], "int32")).named("size as a tensor")
        if make.is_float:
            yield Sample(*self.sample(*usual, (1, 1, 1)).args, scale_factor=[1.0, 2.0, 0.5][-self.rank :])
        yield self.sample(make, (1, 17 if self.rank > 1 else 131), (1, 9, 7), (2, 10, 11))
        yield self.sample(make, (1, 16), (2, 4, 4), (2, 8, 8))
        yield self.sample(make, (1, 2), (1, 1, 1), (1, 33, 35)).named("one pixel")
        yield self.sample(make, (0, 2), (3, 3, 3), (4, 4, 4)).named("empty batch")

    def real_size_samples(self, make):
        for batch, channels, *old in make.lengths("n c " + " ".join("dhw"[-self.rank :])):
            # From one pixel to two, or from many to a few: no position needs more digits than float32 has.
            yield Sample(make(batch, channels, *old), size=[2 if size < 3 else 4 for size in old])

    def random_sample(self, make):
        old, new = make.rng.choice([3, 5, 7], 3).tolist(), make.rng.choice([2, 4, 8, 11], 3).tolist()
        return self.sample(make, (make.choice([1, 2]), make.choice([1, 3])), old, new)

    def invalid_samples(self, make):
        yield Sample(make(1, 2, *[3] * self.rank), size=[0, 0, -1][-self.rank :])


class Linear(Resize):
    def weights(self, outputs, step, size, align_corners, align_mode=0):
        shift = 0 if align_corners or align_mode else 0.5
        return pixel_weights(np.clip((outputs + shift) * step - shift, 0, size - 1), size)

    def samples(self, make):
        yield from super().samples(make)
        yield self.sample(make, (2, 3), (3, 5, 7), (4, 8, 9), align_mode=1)
        if make.is_float:
            x = make(1, 3, *[4] * self.rank)
            x[(0, slice(None), *[1] * self.rank)] = np.nan, np.inf, -np.inf
            yield Sample(x, size=[2] * self.rank).named("nan")


class Nearest(Resize):
    mode, exact = "nearest", True

    def weights(self, outputs, step, size, align_corners):
        return pixel_weights(np.floor(outputs * step + 0.5 * align_corners), size)

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make.extremes(1, 1, 3, 3), size=[6, 6]).named("nan")
