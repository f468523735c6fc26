"""Samples and references for resizing signals, images and volumes."""

import numpy as np

from npu_tests.families.images import spatial_lengths
from npu_tests.families.windows import channels_first, in_format, pixel_weights
from op_test_base import OpTest, Sample, value_classes

import paddle.nn.functional as F

FORMATS = {1: ("NCW", "NWC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
_FACTORS = (2, 1, 0.5, 4, 0.25, None)  # None: to a few pixels, in no simple ratio


def _sizes(old, factor, corners, is_precise):
    """Before and after. The ratio is exact, or the sizes share no factor: no position is near a pixel."""
    if factor is None:
        return old, corners + (4 if is_precise or old > 10 else 11)
    steps = max(old - corners, 1)
    steps += -steps % int(max(1, 1 / factor))
    return steps + corners, int(steps * factor) + corners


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
    has_corners = has_scales = True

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

    def random_sample(self, make):
        """A kernel computes positions in float32, so the steps between them are binary fractions or few."""
        corners = int(make.is_float and self.has_corners and make.flag("align_corners"))
        factors = [make.choice(_FACTORS, "other factors", minor=True)] * (self.rank - 1)
        factors.append(make.choice(_FACTORS, "factor"))
        if not make.is_float:
            factors = [2] * self.rank  # how a result is rounded is left open, so all are whole
        make.allow(1 / np.prod([max(each or 4, 1 / (each or 1)) for each in factors]))
        leading = make.length("batch", 2), make.length("channels", least=1)
        old = spatial_lengths(make, self.rank, most=1025)
        pairs = [_sizes(size, factor, corners, make.dtype == "float64") for size, factor in zip(old, factors)]
        old, new = map(list, zip(*pairs))
        is_blended = make.is_integer and not self.exact
        x = (
            make(*leading, *old, low=0, high=3) * make.array(64)
            if is_blended
            else make.values("x", (*leading, *old), value_classes.FINITE)
        )
        attributes = {"size": new, **({"align_corners": True} if corners else self.attributes(make))}
        if make.flag("channels last"):
            x, attributes["data_format"] = np.moveaxis(x, 1, -1).copy(), FORMATS[self.rank][1]
        if self.has_scales and not corners and None not in factors and make.flag("by scale_factor"):
            attributes["scale_factor"] = [
                float(after / before) for before, after in zip(old, attributes.pop("size"))
            ]
        sample = Sample(x, **attributes).tagged("one pixel", np.prod(new) > 8 * np.prod(old))
        return sample.tagged("to one pixel", any(after == 1 < before for before, after in zip(old, new)))

    def attributes(self, make):
        return {}

    def samples(self, make):
        # Sizes share no factor or have an exact ratio, so rounding cannot move a position past a pixel.
        usual = make, (2, 3), (3, 5, 7)
        sample = self.sample(*usual, (2, 4, 9))
        yield Sample(*sample.args, size=np.array(sample.kwargs["size"], "int32")).named("size as a tensor")
        yield self.sample(make, (1, 2), (1, 1, 1), (1, 33, 35)).named("one pixel")

    def invalid_samples(self, make):
        yield Sample(make(1, 2, *[3] * self.rank), size=[0, 0, -1][-self.rank :])


class Linear(Resize):
    def weights(self, outputs, step, size, align_corners, align_mode=0):
        shift = 0 if align_corners or align_mode else 0.5
        return pixel_weights(np.clip((outputs + shift) * step - shift, 0, size - 1), size)

    def attributes(self, make):
        return {"align_mode": make.choice([0, 1], "align_mode")}

    def samples(self, make):
        yield from super().samples(make)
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
