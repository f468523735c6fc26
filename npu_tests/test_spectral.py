"""Complex numbers and their parts, and Fourier transforms."""

import numpy as np

from npu_tests.families.adjust import each_sample, eager_only
from npu_tests.families.elementwise import Binary, Unary
from npu_tests.families.gradient import gradients
from npu_tests.families.kinds import complex_dtype, is_complex, real_dtype, state_dtype
from op_test_base import OpTest, Sample
from op_test_base.dtypes import HALVES

import paddle
from paddle import _C_ops

NO_HALVES = {"all": HALVES}  # Paddle has no complex type for their results


class Part(Unary):
    exact = True
    reference_grad = None


class TestReal(Part):
    api, reference, kernels = paddle.real, np.real, ["real", "real_grad"]


class TestImag(Part):
    api, reference, kernels = paddle.imag, np.imag, ["imag", "imag_grad"]


class TestConj(Part):
    reference, kernels = np.conj, ["conj"]

    def api(self, x):
        return _C_ops.conj(x)


class TestAsReal(Part):
    api, kernels = paddle.as_real, ["as_real"]

    def reference(self, x):
        return np.stack([x.real, x.imag], -1)


class TestAsComplex(Part):
    api, kernels = paddle.as_complex, ["as_complex"]

    def reference(self, x):
        return np.ascontiguousarray(x).view(np.result_type(x, np.complex64))[..., 0]

    def random_sample(self, make):
        return Sample(make.values("x", (*make.dims(ranks=(2, 1, 0, 3, 4)), 2)))

    def samples(self, make):
        for sample in super().samples(make):
            (x,) = sample.args
            yield Sample(np.stack([x, np.flip(x)], -1)).named(sample.label)


class TestAngle(Unary):
    api, reference = paddle.angle, np.angle
    kernels = ["angle", "angle_grad"]
    kinks, nan_gradient = (0,), False
    undefined = ("zeros",)  # Paddle gives -0.0 the angle 0, and NumPy pi

    def reference_grad(self, upstream, x):
        return [upstream * 1j / x.conj() if np.iscomplexobj(x) else np.zeros_like(x)]

    def complex_samples(self, make):
        # The negative real axis is where the angle jumps.
        return (sample.wrt() for sample in super().complex_samples(make))


@eager_only(*HALVES)
@each_sample(lambda sample, make: sample.returns(state_dtype(make)))
class TestComplex(Binary):
    kernels = ["complex", "complex_grad"]
    exact = True
    except_dtypes = {"grad": HALVES}
    reference_grad = None

    def api(self, x, y):
        return paddle.as_real(paddle.complex(x, y))

    def reference(self, x, y):
        return np.stack(np.broadcast_arrays(x, y), -1)


class Transform(OpTest):
    """A subclass names the function, which Paddle and NumPy call alike."""

    except_dtypes = NO_HALVES
    axes = "bn n=4"

    def api(self, x, axes, norm="backward", inverse=False):
        return getattr(paddle.fft, self.names[inverse])(x, axes=axes, norm=norm)

    def reference(self, x, axes, norm="backward", inverse=False):
        return getattr(np.fft, self.names[inverse])(x, axes=axes, norm=norm)

    def samples(self, make):
        for norm in ("backward", "ortho", "forward"):
            yield Sample(make(3, 17), [-1], norm)
        if len(self.names) > 1:
            yield Sample(make(3, 17), [-1], inverse=True)
        for shape, axes in (
            ((6, 5), [0]),
            ((3, 6, 10), [0, 2]),
            ((1031,), [0]),  # a prime
            ((2, 256), [1]),
            ((2, 3, 1, 4, 5), [-4, 3, 4]),
            ((3, 2), [1]),
        ):
            yield Sample(make(*shape), axes)
        yield Sample(make.array([[1, np.nan, 2, 0], [1, 2, 3, 5]]), [1]).named("nan")

    def random_sample(self, make):
        shape = [size + 1 for size in make.shape(elements=100)]
        return Sample(make(*shape), [int(make.rng.integers(len(shape)))], make.choice(["backward", "ortho"]))

    def invalid_samples(self, make):
        yield Sample(make(2, 4), [2])


class TestFft(Transform):
    kernels, names = ["fft_c2c", "fft_c2c_grad"], ("fftn", "ifftn")


class TestRealFft(Transform):
    kernels, names = ["fft_r2c"], ("rfftn",)


class TestInverseRealFft(Transform):
    kernels, names = ["fft_c2r"], ("irfftn",)


class OfSpectrum:
    """These gradient kernels are chosen by the dtype of their upstream, which is not that of the input."""

    modes = ["dygraph", "static"]
    random_sample = invalid_samples = None

    def api(self, upstream, x, *args):
        x.stop_gradient = False
        return gradients([super().api(x, *args)], [x], [upstream])

    def reference(self, upstream, x, axes, norm="backward"):
        """The transform is linear, so its gradient is its adjoint: a transform the other way."""
        other = {"backward": "forward", "forward": "backward"}.get(norm, norm)
        if np.iscomplexobj(upstream):
            return np.fft.ifftn(upstream, [x.shape[axis] for axis in axes], axes, other).real
        spectrum = np.moveaxis(np.fft.rfftn(upstream, axes=axes, norm=other), axes[-1], -1)
        spectrum[..., 1:-1] *= 2  # these stand for their mirror images too
        return np.moveaxis(spectrum, -1, axes[-1])

    def samples(self, make):
        return self.with_upstream(make, super().samples(make))

    def real_size_samples(self, make):
        return self.with_upstream(make, (Sample(make(*shape), [-1]) for shape in make.lengths("batch n=4")))

    def with_upstream(self, make, samples):
        dtype = real_dtype(make) if is_complex(make) else complex_dtype(make)
        for sample in samples:
            x = make(*sample.args[0].shape, dtype=dtype)
            yield Sample(make(*super().reference(x, *sample.args[1:]).shape), x, *sample.args[1:])


class TestRealFftGrad(OfSpectrum, TestRealFft):
    kernels = ["fft_r2c_grad"]


class TestInverseRealFftGrad(OfSpectrum, TestInverseRealFft):
    kernels = ["fft_c2r_grad"]


class TestStft(OpTest):
    kernels = ["stft", "stft_grad"]
    except_dtypes = NO_HALVES
    differentiable = [0]
    axes = "bt - t=10..16385 b=..16385; bt - t=10"

    def api(self, x, window, hop, normalized=False):
        """`paddle.signal.stft` composes it of other kernels."""
        return paddle.as_real(_C_ops.stft(x, window, window.shape[0], hop, normalized, True))

    def reference(self, x, window, hop, normalized=False):
        frames = np.lib.stride_tricks.sliding_window_view(x, len(window), -1)[:, ::hop] * window
        spectra = np.fft.rfft(frames, norm="ortho" if normalized else None).swapaxes(1, 2)
        return np.stack([spectra.real, spectra.imag], -1)

    def samples(self, make):
        for attributes in ({}, {"normalized": True}):
            yield Sample(make(3, 33), make(10, low=0.25), 3, **attributes)
        yield Sample(make(1, 1031), make(17, low=0.25), 7)
        yield Sample(make(2, 128), make(16, low=0.25), 16)
