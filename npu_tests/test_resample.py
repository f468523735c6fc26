"""Reading an image between its pixels: bilinear and nearest resizing, and grid_sample."""

import numpy as np

from npu_tests.families.windows import channels_first, in_format, pixel_weights
from op_test_base import OpTest, Sample
from op_test_base.dtypes import FLOATS, HALVES

import paddle
import paddle.nn.functional as F


class Resize(OpTest):
    """Resizing is linear: a matrix for the rows and one for the columns, which `weights` gives."""

    dtypes = FLOATS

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
        rows, columns = self.matrices(x, **attributes)

        return in_format(mix(columns, mix(rows, x.swapaxes(2, 3)).swapaxes(2, 3)), data_format)

    def reference_grad(self, upstream, x, data_format="NCHW", **attributes):
        rows, columns = self.matrices(channels_first(x, data_format), **attributes)
        return in_format(rows.T @ channels_first(upstream, data_format) @ columns, data_format), None

    def samples(self, make):
        # Sizes share no factor or have an exact ratio, so rounding cannot move a position past a pixel.
        for attributes in (
            {"size": [8, 9]},
            {"size": [3, 4]},
            {"size": [5, 7]},
            {"size": [8, 4], "align_corners": True},
            {"size": [8, 4]},
            {"scale_factor": [2.0, 0.5]},
            {"size": [3, 8], "data_format": "NHWC"},
        ):
            yield Sample(
                make(2, 3, 5, 7) if "data_format" not in attributes else make(2, 5, 7, 3), **attributes
            )
        yield Sample(make(2, 3, 5, 7), size=np.array([4, 9], "int32")).named("size as a tensor")
        yield Sample(make(1, 17, 9, 7), size=[10, 11])
        yield Sample(make(1, 16, 4, 4), size=[8, 8])
        yield Sample(make(1, 2, 1, 1), size=[33, 35]).named("one pixel")
        yield Sample(make(1, 2, 5, 7), size=[1, 1], align_corners=True)
        yield Sample(make(0, 2, 3, 3), size=[4, 4]).named("empty batch")

    def random_sample(self, make):
        old, new = make.rng.choice([3, 5, 7], 2).tolist(), make.rng.choice([2, 4, 8, 11], 2).tolist()
        return Sample(make(make.choice([1, 2]), make.choice([1, 3, 9]), *old), size=new)

    def invalid_samples(self, make):
        yield Sample(make(1, 2, 3, 3), size=[0, -1])


def mix(matrix, x):
    """Along the last axis. A NaN reaches only the outputs that give it weight."""
    if np.isfinite(x).all():
        return x @ matrix.T
    return np.where(matrix > 0, x[..., None, :] * matrix, 0).sum(-1)


class TestBilinearInterp(Resize):
    kernels = ["bilinear_interp", "bilinear_interp_grad"]
    dtypes = [*HALVES, "float32"]  # Paddle computes positions in float32, so float64 is no more exact

    def api(self, x, **attributes):
        return F.interpolate(x, mode="bilinear", **attributes)

    def weights(self, outputs, step, size, align_corners, align_mode=0):
        shift = 0 if align_corners or align_mode else 0.5
        return pixel_weights(np.clip((outputs + shift) * step - shift, 0, size - 1), size)

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make(2, 3, 5, 7), size=[8, 9], align_mode=1)
        x = make(1, 3, 4, 4)
        x[0, :, 1, 1] = np.nan, np.inf, -np.inf
        yield Sample(x, size=[2, 2]).named("nan")


class TestNearestInterp(Resize):
    kernels = ["nearest_interp", "nearest_interp_grad"]
    exact = True

    def api(self, x, align_corners=False, **attributes):
        if align_corners:  # only exported models ask for it; interpolate refuses
            return paddle._C_ops.nearest_interp(
                x, None, None, None, "NCHW", -1, *attributes["size"], [], "nearest", True, 1
            )
        return F.interpolate(x, mode="nearest", **attributes)

    def weights(self, outputs, step, size, align_corners):
        return pixel_weights(np.floor(outputs * step + 0.5 * align_corners), size)

    def samples(self, make):
        yield from super().samples(make)
        yield Sample(make.extremes(1, 1, 3, 3), size=[6, 6]).named("nan")


def reflect(positions, low, high):
    span = high - low
    return high - np.abs(np.mod(positions - low, 2 * span) - span)


class TestNearestInterpOfVolumes(OpTest):
    kernels = ["nearest_interp", "nearest_interp_grad"]
    dtypes = ["float32"]
    exact = True

    def api(self, x, size):
        return F.interpolate(x, size, mode="nearest", data_format="NCDHW")

    def reference(self, x, size):
        for axis, new in enumerate(size, 2):
            x = x.take(np.arange(new) * x.shape[axis] // new, axis)
        return x

    def samples(self, make):
        for size in ([4, 8, 9], [2, 3, 4]):
            yield Sample(make(2, 3, 3, 5, 7), size)


class TestGridSample(OpTest):
    api = F.grid_sample
    kernels = ["grid_sample", "grid_sample_grad"]
    dtypes = ["float16", "float32", "float64"]

    def reference(self, x, grid, mode="bilinear", padding_mode="zeros", align_corners=True):
        sizes, weights = x.shape[2:], np.ones((*grid.shape[:-1], 1))
        for size, coordinates in zip(sizes, np.moveaxis(grid, -1, 0)[::-1]):
            low, high = (0, size - 1) if align_corners else (-0.5, size - 0.5)
            positions = low + (coordinates + 1) / 2 * (high - low)
            if padding_mode == "reflection":
                positions = reflect(positions, low, high)
            if padding_mode != "zeros":
                positions = np.clip(positions, 0, size - 1)
            shares = pixel_weights(np.round(positions) if mode == "nearest" else positions, size)
            weights = weights[..., None] * shares[..., None, :]
            weights = weights.reshape(*grid.shape[:-1], np.prod(weights.shape[-2:]))
        return np.einsum("ncp,n...p->nc...", x.reshape(*x.shape[:2], np.prod(sizes)), weights)

    def sample(self, make, shape, positions, align_corners=True, **attributes):
        """Points in and around the image, off the whole and half pixels where the result bends or jumps."""
        sizes, count = np.array(shape[:1:-1]), (shape[0], *positions, len(shape) - 2)
        pixels = make.rng.integers(-4, 2 * sizes + 2, count) / 2 + make.rng.uniform(0.1, 0.4, count)
        grid = 2 * pixels / (sizes - 1) - 1 if align_corners else (2 * pixels + 1) / sizes - 1
        return Sample(make(*shape), make.array(grid), align_corners=align_corners, **attributes).together()

    def samples(self, make):
        for padding_mode in ("zeros", "border", "reflection"):
            for attributes in ({}, {"align_corners": False}, {"mode": "nearest"}):
                yield self.sample(make, (2, 3, 5, 7), (4, 9), padding_mode=padding_mode, **attributes)
        yield self.sample(make, (2, 2, 3, 4, 5), (3, 5, 3))
        yield self.sample(make, (1, 2, 3, 4, 5), (3, 5, 3), align_corners=False, padding_mode="border")
        yield self.sample(make, (2, 3, 5, 7), (4, 9)).wrt(0)
        yield self.sample(make, (2, 3, 5, 7), (4, 9)).wrt(1).named("gradient of the grid alone")
        yield self.sample(make, (1, 17, 7, 9), (5, 13))
        yield self.sample(make, (1, 16, 4, 4), (4, 4))
        yield self.sample(make, (0, 2, 3, 3), (2, 2)).named("empty batch")
        x = make(1, 3, 2, 2)
        x[0, 1, 0] = np.nan, np.inf
        yield Sample(x, make(1, 2, 3, 2, low=-0.75, high=0.75)).named("nan")

    def random_sample(self, make):
        sizes = make.rng.integers(3, 9, 4).tolist()
        padding_mode = make.choice(["zeros", "border", "reflection"])
        return self.sample(
            make, (2, 2, *sizes[:2]), sizes[2:], make.choice([True, False]), padding_mode=padding_mode
        )

    def invalid_samples(self, make):
        yield Sample(make(1, 2, 3, 3), make(1, 2, 2, 3)).raises(ValueError)
        yield Sample(make(1, 2, 3, 3), make(2, 2, 2, 2)).raises(ValueError)
