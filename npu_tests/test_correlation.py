"""The cost volume of optical flow."""

import itertools

import numpy as np

from npu_tests.families.adjust import all_gradients_together
from npu_tests.families.images import spatial_lengths
from op_test_base import OpTest, Sample, value_classes

from paddle import _C_ops


def pairs(shape, pad, window, reach, stride, step):
    """For each shift and tap: the shift's number, and the pixels of the two padded images that meet."""
    counts = [-(-(size + 2 * (pad - reach - window // 2)) // stride) for size in shape[2:]]
    shifts, taps = step * np.arange(-(reach // step), reach // step + 1), np.arange(window) - window // 2

    def pixels(corner):
        return ..., *(slice(at, at + (count - 1) * stride + 1, stride) for at, count in zip(corner, counts))

    for number, shift in enumerate(itertools.product(shifts, shifts)):
        for tap in itertools.product(reach + taps, reach + taps):
            yield number, pixels(tap), pixels(np.add(tap, shift))


def padded(x, pad):
    return np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])


@all_gradients_together
class TestCorrelation(OpTest):
    """For each shift of the second image, the mean product over the channels and a window."""

    kernels = ["correlation", "correlation_grad"]

    def api(self, first, second, *geometry):
        return _C_ops.correlation(first, second, *geometry, 1)

    def reference(self, first, second, pad, window, *rest):
        one, other, sums = padded(first, pad), padded(second, pad), {}
        for shift, here, there in pairs(first.shape, pad, window, *rest):
            sums[shift] = sums.get(shift, 0) + (one[here] * other[there]).mean(1)
        return np.stack(list(sums.values()), 1) / window**2

    def reference_grad(self, upstream, first, second, pad, window, *rest):
        one, other = padded(first, pad), padded(second, pad)
        both, upstream = np.zeros((2, *one.shape)), upstream / (window**2 * first.shape[1])
        for shift, here, there in pairs(first.shape, pad, window, *rest):
            both[0][here] += upstream[:, [shift]] * other[there]
            both[1][there] += upstream[:, [shift]] * one[here]
        return tuple(both[..., pad : pad + first.shape[2], pad : pad + first.shape[3]])

    def samples(self, make):
        """Without padding, whose zeros a kernel may multiply or leave out."""
        first = make(2, 3, 5, 7)
        first[0, 0, 2, 2:5] = np.nan, np.inf, -np.inf
        yield Sample(first, make(2, 3, 5, 7, avoid=[0]), 0, 1, 1, 1, 1).named("nan")

    def random_sample(self, make):
        # Paddle's GPU kernel centres a window on the reach, so for a wide one the shifts stop short of it.
        forms = {
            "near": (1, 1, 1),
            "far": (1, 2, 1),
            "in steps": (1, 4, 2),
            "wide": (3, 3, 2),
            "still": (1, 0, 1),
        }
        window, reach, step = make.choice(forms, "window, reach and step")
        pad = make.choice({"the reach": reach, "none": 0, "more": reach + 2}, "padding")
        # Its gradient rounds the bounds of a window the wrong way under a stride.
        stride = 1 if make.gradient else make.choice([1, 2, 3], "stride")
        make.allow(0.5 / (window * (2 * (reach // step) + 1)) ** 2)
        batch, channels = make.length("batch", 2, least=1), make.length("channels", least=1)
        shape = (
            batch,
            channels,
            *np.maximum(spatial_lengths(make, 2), 2 * (reach + window // 2 - pad) + 1).tolist(),
        )
        return Sample(
            make.values("x", shape, value_classes.FINITE), make(*shape), pad, window, reach, stride, step
        )
