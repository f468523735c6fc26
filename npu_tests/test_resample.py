"""Reading an image between its pixels: resizing, grid_sample and the grids that it takes."""

import itertools
import math

import numpy as np

from npu_tests.families.resize import Linear, Nearest, Resize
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

    def api(self, x, align_corners=False, data_format="NCHW", **attributes):
        if align_corners:  # only exported models ask for it; interpolate refuses
            return paddle._C_ops.nearest_interp(
                x, None, None, None, data_format, -1, *attributes["size"], [], "nearest", True, 1
            )
        return super().api(x, data_format, **attributes)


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
    has_corners = False

    def api(self, x, **attributes):
        return super().api(x, antialias=True, **attributes)

    def weights(self, outputs, step, size, align_corners):
        gap = np.abs(((outputs + 0.5) * step - 0.5)[:, None] - np.arange(size))
        shares = np.maximum(1 - gap / max(step, 1), 0)
        return shares / shares.sum(1, keepdims=True)

    def random_sample(self, make):
        sample = super().random_sample(make)
        reason = "each weight is divided by the sum of all in its window, which may have hundreds"
        is_wide = max(sample.args[0].shape) > 256
        return (
            sample.within(Tolerance(reason=reason, units=128, dtypes=["float32", "float64"]))
            if is_wide
            else sample
        )


class Legacy:
    modes = ["legacy"]
    invalid_samples, has_scales = None, False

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

    def sample(self, make, shape, positions, align_corners=True, **attributes):
        """Points in and around the image, off the whole and half pixels where the result bends or jumps."""
        sizes, count = np.array(shape[:1:-1]), (shape[0], *positions, len(shape) - 2)
        pixels = make.rng.integers(-4, 2 * sizes + 2, count) / 2 + make.rng.uniform(0.1, 0.4, count)
        grid = 2 * pixels / (sizes - 1) - 1 if align_corners else (2 * pixels + 1) / sizes - 1
        return Sample(make(*shape), make.array(grid), align_corners=align_corners, **attributes).together()

    def random_sample(self, make):
        rank, mode = make.choice([2, 3], "spatial axes"), make.choice(["bilinear", "nearest"], "mode")
        padding_mode = make.choice(["zeros", "border", "reflection"], "padding_mode")
        leading = make.length("batch", 2), make.length("channels", least=1)
        # A half type has too few digits for a position among more pixels.
        most = 9 if make.dtype in HALVES else None
        names = ["width", "height", "depth"][:rank]
        sizes = [make.length(name, 5, least=2, most=most, minor=True) for name in names][::-1]
        points = [
            make.length(f"grid {name}", 4, least=1, beside=name, minor=name == "depth") for name in names
        ]
        corners = make.flag("align_corners", True)
        sample = self.sample(
            make, (*leading, *sizes), points[::-1], corners, mode=mode, padding_mode=padding_mode
        )
        # So few digits that a kernel rounds none away as it turns them into positions.
        sample.args[1][...] = np.round(sample.args[1].astype(float) * 2**19) / 2**19
        return sample

    def reference(self, x, grid, mode="bilinear", padding_mode="zeros", align_corners=True):
        sizes, neighbours = x.shape[2:], []
        for size, coordinates in zip(sizes, np.moveaxis(grid, -1, 0)[::-1]):
            low, high = (0, size - 1) if align_corners else (-0.5, size - 0.5)
            positions = low + (coordinates + 1) / 2 * (high - low)
            if padding_mode == "reflection":
                positions = reflect(positions, low, high)
            if padding_mode != "zeros":
                positions = np.clip(positions, 0, size - 1)
            below = np.floor(positions)
            shares = [(below, 1 + below - positions), (below + 1, positions - below)]
            neighbours.append([(np.round(positions), 1.0)] if mode == "nearest" else shares)
        batch = np.arange(len(x)).reshape(-1, *[1] * len(sizes))
        total = np.zeros((*grid.shape[:-1], x.shape[1]))
        for corner in itertools.product(*neighbours):
            pixels = [np.clip(pixel, 0, size - 1).astype(int) for (pixel, _), size in zip(corner, sizes)]
            share = math.prod(part * (pixel == inside) for (pixel, part), inside in zip(corner, pixels))
            total += share[..., None] * np.moveaxis(x, 1, -1)[(batch, *pixels)]
        return np.moveaxis(total, -1, 1)

    def samples(self, make):
        yield self.sample(make, (2, 3, 5, 7), (4, 9)).wrt(0)
        yield self.sample(make, (2, 3, 5, 7), (4, 9)).wrt(1).named("gradient of the grid alone")
        x = make(1, 3, 2, 2)
        x[0, 1, 0] = np.nan, np.inf
        yield Sample(x, make(1, 2, 3, 2, low=-0.75, high=0.75)).named("nan")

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
