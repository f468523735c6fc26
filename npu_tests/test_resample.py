"""Reading an image between its pixels: resizing, grid_sample and the grids that it takes."""

import numpy as np

from npu_tests.families.resize import Linear, Nearest, Resize
from npu_tests.families.windows import pixel_weights
from op_test_base import OpTest, Sample, Tolerance, legacy_op
from op_test_base.dtypes import HALVES

import paddle
import paddle.nn.functional as F


class TestLinearInterp(Linear):
    kernels, mode, rank = ["linear_interp", "linear_interp_grad"], "linear", 1


class TestBilinearInterp(Linear):
    kernels, mode = ["bilinear_interp", "bilinear_interp_grad"], "bilinear"


class TestTrilinearInterp(Linear):
    kernels, mode, rank = ["trilinear_interp", "trilinear_interp_grad"], "trilinear", 3


class TestNearestInterp(Nearest):
    kernels = ["nearest_interp", "nearest_interp_grad"]

    def api(self, x, align_corners=False, **attributes):
        if align_corners:  # only exported models ask for it; interpolate refuses
            return paddle._C_ops.nearest_interp(
                x, None, None, None, "NCHW", -1, *attributes["size"], [], "nearest", True, 1
            )
        return super().api(x, **attributes)


class TestBicubicInterp(Resize):
    kernels, mode = ["bicubic_interp", "bicubic_interp_grad"], "bicubic"

    def weights(self, outputs, step, size, align_corners):
        """Keys' kernel with a = -0.75. Beyond the image lies its border."""
        shift, pixels = 0 if align_corners else 0.5, np.arange(-2, size + 2)
        gap = np.abs(((outputs + shift) * step - shift)[:, None] - pixels)
        shares = np.where(
            gap < 1, (1.25 * gap - 2.25) * gap**2 + 1, -0.75 * (gap - 1) * (gap - 2) ** 2 * (gap < 2)
        )
        shares[:, 2] += shares[:, :2].sum(1)
        shares[:, -3] += shares[:, -2:].sum(1)
        return shares[:, 2:-2]


class TestAntialiasedInterp(Resize):
    """When shrinking, the bilinear kernel widens to cover the pixels that it would step over."""

    kernels, mode = ["interp_antialias", "interp_antialias_grad"], "bilinear"

    def api(self, x, **attributes):
        return super().api(x, antialias=True, **attributes)

    def weights(self, outputs, step, size, align_corners):
        gap = np.abs(((outputs + 0.5) * step - 0.5)[:, None] - np.arange(size))
        shares = np.maximum(1 - gap / max(step, 1), 0)
        return shares / shares.sum(1, keepdims=True)

    def samples(self, make):
        return (sample for sample in super().samples(make) if "align_corners" not in sample.kwargs)

    def real_size_samples(self, make):
        reason = "each weight is divided by the sum of all in its window, which has tens of thousands"
        tolerance = Tolerance(reason=reason, units=2048, dtypes=["float32", "float64"])
        # How an integer mean is rounded is left open.
        return (sample.within(tolerance) for sample in super().real_size_samples(make) if make.is_float)


class Legacy:
    modes = ["legacy"]
    invalid_samples = None

    def api(self, x, size, align_corners=False, align_mode=0, data_format="NCHW"):
        attributes = {"align_corners": align_corners, "align_mode": align_mode, "data_layout": data_format}
        operator = legacy_op(f"{self.mode}_interp", ["X"], ["Out"])
        return operator(x, out_h=size[0], out_w=size[1], interp_method=self.mode, **attributes)

    def samples(self, make):
        return (sample for sample in super().samples(make) if isinstance(sample.kwargs.get("size"), list))


class TestLegacyBilinearInterp(Legacy, Linear):
    kernels, mode = ["legacy_bilinear_interp", "legacy_bilinear_interp_grad"], "bilinear"


class TestLegacyNearestInterp(Legacy, Nearest):
    kernels = ["legacy_nearest_interp", "legacy_nearest_interp_grad"]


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

    def real_size_samples(self, make):
        for batch, channels, rows, columns in make.lengths("n c rows columns"):
            yield self.sample(make, (batch, channels, 2, 2), (rows, columns))
        for sizes in ((2**16 + 1, 2), (2, 2**16 + 1), (257, 257)) if make.dtype not in HALVES else ():
            sample = self.sample(make, (1, 2, *sizes), (1, 3))
            # So few digits that a kernel rounds none away as it turns them into positions.
            sample.args[1][...] = np.round(sample.args[1] * 2**19) / 2**19
            yield sample

    def random_sample(self, make):
        sizes = make.rng.integers(3, 9, 4).tolist()
        padding_mode = make.choice(["zeros", "border", "reflection"])
        return self.sample(
            make, (2, 2, *sizes[:2]), sizes[2:], make.choice([True, False]), padding_mode=padding_mode
        )

    def invalid_samples(self, make):
        yield Sample(make(1, 2, 3, 3), make(1, 2, 2, 3)).raises(ValueError)
        yield Sample(make(1, 2, 3, 3), make(2, 2, 2, 2)).raises(ValueError)


class TestAffineGrid(OpTest):
    """Each point of a grid from -1 to 1, as (x, y, z, 1), times a matrix."""

    api = F.affine_grid
    kernels = ["affine_grid", "affine_grid_grad"]
    modes = ["dygraph", "static"]
    axes = "n.. 1:n.hw h=2 w=2"

    def reference(self, theta, shape, align_corners=True):
        axes = [np.linspace(-1, 1, size) * (1 if align_corners else 1 - 1 / size) for size in shape[2:]]
        points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(shape[2:])], -1)
        return np.einsum("nij,...j->n...i", theta, points)

    def samples(self, make):
        for shape in ([2, 3, 5, 7], [1, 1, 23, 25], [2, 1, 8, 8], [2, 1, 3, 5, 4]):
            for align_corners in (True, False):
                yield Sample(make(shape[0], len(shape) - 2, len(shape) - 1), shape, align_corners)
