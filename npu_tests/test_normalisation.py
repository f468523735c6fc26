"""Normalisation over batches, layers, groups, instances and neighbouring channels."""

import math

import numpy as np

from npu_tests.families.adjust import FROM_ROUNDED_RESULT, all_gradients_together
from npu_tests.families.images import FORMATS, laid_out, spatial_lengths
from npu_tests.families.kinds import state_dtype
from npu_tests.families.movement import resized
from npu_tests.families.normalise import affine, standardise, standardise_grad
from npu_tests.families.windows import channels_first, in_format
from op_test_base import OpTest, Sample, device_test, legacy_op
from op_test_base.dtypes import ALL

import paddle
import paddle.nn.functional as F

EPSILON = float(np.float32(1e-5))  # the default, as kernels get it
LARGEST_EPSILON = 2.0**-10  # some operators refuse more than 0.001; it shows only beside a small variance

FEWEST = 8  # values that share a mean


def hard_inputs(make, *shape):
    """Labelled inputs on which the short cuts to a variance go wrong."""
    yield "below epsilon", make(*shape, low=-0.004, high=0.004)
    yield "squares overflow float16", make(*shape, low=-400, high=400)
    yield "off centre", make(*shape, low=2, high=6)
    # Half of the digits go to the mean, so that the mean of the squares keeps none for the variance.
    centre = min(2 ** (make.limits.nmant // 2 + 1), 1024 if make.gradient else np.inf)
    yield "far off centre", make(*shape, low=centre - 1, high=centre + 1)
    if not make.gradient:
        yield "constant", make.array(np.full(shape, 100.3))
        x = make(*shape)
        x.flat[0] = 3e4
        yield "one outlier", x
    x = make(*shape)
    x.flat[:2] = np.nan, np.inf  # side by side: what an infinity alone does to a mean depends on the method
    yield "nan", x


def to_normalise(make, shape):
    return make.values("x", shape, ["negative", *["tiny", "huge", "far from 0"] * (not make.gradient)])


def chosen_epsilon(make, largest=0.125):
    return make.choice([EPSILON, LARGEST_EPSILON, largest][: 2 + (largest > LARGEST_EPSILON)], "epsilon")


def with_channels(make, ranks, formats=None, most=None):
    """A shape and its layout. Among only a few values some are nearly equal, and magnify every rounding."""
    batch, channels = make.length("batch", 2, least=1), make.length("channels", 5, least=1)
    if not (rank := make.choice(ranks, "spatial axes")):
        return (max(batch, FEWEST), channels), "NC"
    sizes = spatial_lengths(make, rank, most)
    sizes[-1] = max(sizes[-1], -(-FEWEST // (math.prod(sizes[:-1]) * (1 if formats else batch))))
    return laid_out(make, batch, channels, sizes, formats and formats[rank])


def batch_norm(
    x,
    mean,
    variance,
    weight=None,
    bias=None,
    training=False,
    momentum=0.9,
    epsilon=EPSILON,
    data_format="NCHW",
    use_global_stats=None,
):
    """The result, and the running statistics after the step."""
    x = channels_first(x, data_format)
    axes, per_channel = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
    if training if use_global_stats is None else not use_global_stats:
        y, kept = standardise(x, axes, epsilon), float(np.float32(momentum))
        mean = kept * mean + (1 - kept) * x.mean(axes)
        variance = kept * variance + (1 - kept) * x.var(axes)
    else:
        y = (x - mean.reshape(per_channel)) / np.sqrt(variance.reshape(per_channel) + epsilon)
    return in_format(affine(y, weight, bias, per_channel), data_format), mean, variance


def batch_norm_arguments(make, x, data_format="NCHW"):
    channels, dtype = channels_first(x, data_format).shape[1], state_dtype(make)
    mean, weight, bias = (make(channels, dtype=dtype, avoid=[0]) for _ in range(3))
    return x, mean, make(channels, low=0.25, high=2, dtype=dtype), weight, bias


class BatchNorm(OpTest):
    reference = batch_norm
    updates = [1, 2]
    differentiable = [0, 3, 4]
    differentiable_outputs = [0]
    training = False

    def api(self, x, mean, variance, *args, **kwargs):
        if paddle.in_dynamic_mode():  # Paddle would update a copy of strided statistics, before any kernel
            mean, variance = mean.contiguous(), variance.contiguous()
        return F.batch_norm(x, mean, variance, *args, **kwargs), mean, variance

    def sample(self, make, x, arguments=5, **attributes):
        arrays = batch_norm_arguments(make, x, attributes.get("data_format", "NCHW"))[:arguments]
        statistics = state_dtype(make)
        sample = Sample(*arrays, **{"training": self.training, **attributes})
        return sample.returns(None, statistics, statistics).together()

    def random_sample(self, make):
        shape, data_format = with_channels(make, (2, 0, 1, 3))
        attributes = {"momentum": make.real("momentum", 0.875, 0, 1), "epsilon": chosen_epsilon(make)}
        state = make.choice(["trained", "absent", "frozen"][: 2 + make.gradient], "weight and bias")
        x = to_normalise(make, shape)
        sample = self.sample(make, x, 3 if state == "absent" else 5, data_format=data_format, **attributes)
        return sample.wrt(0) if state == "frozen" else sample

    def samples(self, make):
        yield self.sample(make, make(2, 5, 3, 5)).wrt(0)
        yield self.sample(make, make(2, 5, 3, 5)).wrt(3, 4)
        yield self.sample(make, make(3, 1, 37, 37, low=0, high=2)).named("long sum")
        for label, x in hard_inputs(make, 2, 3, 3, 5):
            yield self.sample(make, x).named(label)

    def invalid_samples(self, make):
        yield Sample(make(2, 4, 3, 3), *batch_norm_arguments(make, make(2, 3))[1:]).raises(ValueError)


class TestBatchNormTraining(BatchNorm):
    kernels = ["batch_norm", "batch_norm_grad"]
    training = True

    def samples(self, make):
        yield from super().samples(make)
        yield self.sample(make, make(2, 5, 3, 5), training=False, use_global_stats=False).named(
            "trainable statistics"
        )
        yield self.sample(make, make(2, 5, 3, 5)).wrt(3).named("gradient of the weight alone")


class TestBatchNormGlobalStatistics(BatchNorm):
    kernels = ["batch_norm", "batch_norm_grad"]

    def samples(self, make):
        yield from super().samples(make)
        yield self.sample(make, make(2, 5, 3, 5), training=True, use_global_stats=True).named("frozen")
        yield self.sample(make, make(0, 3, 2, 2)).named("empty batch")


class TestBatchNormSecondOrder(OpTest):
    kernels = ["batch_norm", "batch_norm_double_grad"]
    except_dtypes = {"output": ALL}
    differentiable = [0, 3, 4]
    modes = ["dygraph"]
    # Paddle's time grows with the square of n h w. A channel has eight values or more, as in instance_norm.
    axes = "nchw c c c c n=2..257 h=1..257 w=4..257"

    def api(self, x, mean, variance, *args, **attributes):
        return F.batch_norm(x, mean.clone(), variance.clone(), *args, **attributes)

    def reference(self, *arrays, **attributes):
        return batch_norm(*arrays, **attributes)[0]

    def samples(self, make):
        for shape, attributes in (
            ((2, 5, 3, 5), {}),
            ((2, 5, 3, 5), {"epsilon": 0.125, "data_format": "NHWC"}),
            ((2, 5, 3, 5), {"use_global_stats": True}),
            ((2, 16, 4, 4), {}),
            ((3, 3, 3, 7, 7), {"data_format": "NCDHW"}),
        ):
            yield Sample(*batch_norm_arguments(make, make(*shape)), training=True, **attributes).together()


class TestBatchNormLayer(OpTest):
    @device_test(["batch_norm"], dtypes=["float32"])
    def test_two_steps_then_evaluation(self, make):
        """With `trainable_statistics`, evaluation too uses the batch and moves the running statistics."""
        for trainable in (False, True):
            _, *state = batch_norm_arguments(make, make(1, 5))
            with self.on_device():
                layer = paddle.nn.BatchNorm(5, momentum=0.75, trainable_statistics=trainable)
                layer.set_state_dict(dict(zip(["_mean", "_variance", "weight", "bias"], state)))
                state = [array.astype("float64") for array in state]
                for training in (True, True, False):
                    layer.train() if training else layer.eval()
                    x = make(3, 5, 4, 3)
                    y, *state[:2] = batch_norm(x.astype("float64"), *state, training or trainable, 0.75)
                    self.assert_close(layer(self.tensor(x)), y)
                    self.assert_close(layer.state_dict()["_mean"], state[0], "the running mean")
                    self.assert_close(layer.state_dict()["_variance"], state[1], "the running variance")


class TestBatchNormInfer(OpTest):
    """Paddle picks this kernel for the legacy operator with `is_test`."""

    kernels = ["batch_norm_infer"]
    modes = ["legacy"]

    def api(self, *arrays, data_format="NCHW", **attributes):
        operator = legacy_op(
            "batch_norm",
            inputs=["X", "Mean", "Variance", "Scale", "Bias"],
            outputs=["Y", "MeanOut", "VarianceOut", "SavedMean", "SavedVariance"],
        )
        return operator(*arrays, is_test=True, data_layout=data_format, **attributes)[0]

    def reference(self, *arrays, **attributes):
        return batch_norm(*arrays, **attributes)[0]

    def random_sample(self, make):
        shape, data_format = with_channels(make, (2, 0, 1, 3))
        x, mean, variance, *rest = batch_norm_arguments(make, to_normalise(make, shape), data_format)
        layout = "NCHW" if data_format[1] == "C" else "NHWC"
        epsilon = chosen_epsilon(make, LARGEST_EPSILON)
        return Sample(x, mean, variance / 1024, *rest, epsilon=epsilon, data_format=layout)

    def samples(self, make):
        for label, x in hard_inputs(make, 2, 3, 3, 5):
            yield Sample(*batch_norm_arguments(make, x)).named(label)


class TestLayerNorm(OpTest):
    api = F.layer_norm
    kernels = ["layer_norm", "layer_norm_grad"]

    def reference(self, x, shape, weight=None, bias=None, epsilon=EPSILON):
        return affine(standardise(x, tuple(range(-len(shape), 0)), epsilon), weight, bias, shape)

    def reference_grad(self, upstream, x, shape, weight=None, bias=None, epsilon=EPSILON):
        axes, rows = tuple(range(-len(shape), 0)), (-1, math.prod(shape))
        terms = [(weight, upstream * standardise(x, axes, epsilon)), (bias, upstream)]
        of_x = standardise_grad(affine(upstream, weight, None, shape), x, axes, epsilon)
        return of_x, [term.reshape(rows).sum(0) for parameter, term in terms if parameter is not None]

    def sample(self, make, x, axes=1, parameters=("weight", "bias"), **attributes):
        shape = list(x.shape[-axes:])
        return Sample(
            x, shape, **{name: make(math.prod(shape)) for name in parameters}, **attributes
        ).together()

    def random_sample(self, make):
        shape = make.dims(ranks=(2, 3, 4, 5, 6), least=1)
        axes = make.integer("normalised axes", 1, 1, len(shape) - 1)
        # Among only a few values some are nearly equal, and magnify every rounding.
        if make.gradient or 1 < math.prod(shape[-axes:]) < 4:
            shape = (
                *shape[:-1],
                max(shape[-1], -(-(FEWEST if make.gradient else 4) // math.prod(shape[-axes:-1]))),
            )
        if make.flag("empty batch"):
            shape = (0, *shape[1:])
        width = math.prod(shape[-axes:])
        parameters = {name: make.optional(name, make(width)) for name in ("weight", "bias")}
        epsilon = chosen_epsilon(make, LARGEST_EPSILON)
        sample = Sample(
            to_normalise(make, shape), list(shape[-axes:]), **parameters, epsilon=epsilon
        ).together()
        return sample.tagged("frozen weight", id(parameters["weight"]) in make.frozen)

    def samples(self, make):
        for epsilon in (EPSILON, LARGEST_EPSILON):
            yield self.sample(make, make(2, 5, 7, low=-0.05, high=0.05), epsilon=epsilon)
        yield self.sample(make, make(2, 5, 7, low=-2e-4, high=2e-4), epsilon=2.0**-40).wrt().once()
        yield self.sample(make, make(2, 5, 7)).wrt("weight")
        yield self.sample(make, make(2, 5, 7)).wrt("bias")
        yield self.sample(make, make(2, 5, 7)).wrt(0).named("frozen weight")
        yield self.sample(make, make(1, 4099, low=0, high=2)).named("long sum")
        yield self.sample(make, make.array(np.full((2, 8), 0.5))).wrt().named("constant")
        for label, x in hard_inputs(make, 3, 33):
            yield self.sample(make, x).named(label)

    def invalid_samples(self, make):
        yield Sample(make(2, 5), [5], make(4), make(5)).raises(ValueError)


class TestGroupNorm(OpTest):
    api = F.group_norm
    kernels = ["group_norm", "group_norm_grad"]
    tolerance = FROM_ROUNDED_RESULT

    def reference(self, x, groups, weight=None, bias=None, epsilon=EPSILON, data_format="NCHW"):
        x = channels_first(x, data_format)
        y = standardise(x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), (2,), epsilon)
        return in_format(affine(y.reshape(x.shape), weight, bias, (-1, *[1] * (x.ndim - 2))), data_format)

    def sample(self, make, x, groups, parameters=("weight", "bias"), epsilon=EPSILON, data_format="NCHW"):
        # The gradient kernel recovers the standardised input from the rounded result, dividing by the weight.
        channels = channels_first(x, data_format).shape[1]
        arrays = {name: make(channels, avoid=np.linspace(-0.75, 0.75, 25)) for name in parameters}
        return Sample(x, groups, **arrays, epsilon=epsilon, data_format=data_format)

    def random_sample(self, make):
        groups = make.choice([2, 1, 3, 32], "groups")
        make.allow(1 / groups)
        shape, data_format = with_channels(make, (2, 1, 3), formats=FORMATS)
        shape = resized(
            shape, 1 if data_format[1] == "C" else -1, shape[1 if data_format[1] == "C" else -1] * groups
        )
        parameters = make.choice(
            [("weight", "bias"), ("weight",), ("bias",), ()][: 2 if make.gradient else 4], "parameters"
        )
        x = to_normalise(make, shape)
        sample = self.sample(make, x, groups, parameters, chosen_epsilon(make, 0.375), data_format)
        return sample.together().named("all gradients at once")

    def real_size_samples(self, make):
        for channels, groups in ((320, 32), (4100, 1025)):
            yield self.sample(make, make(2, channels, 3, 2), groups)

    def samples(self, make):
        yield self.sample(make, make(2, 4, 3, 3), 2, parameters=[]).named("no weight")
        yield self.sample(make, make(1, 3, 37, 37, low=0, high=2), 1).named("long sum")
        yield self.sample(make, make(0, 4, 3, 3), 2).together().named("empty batch")
        for label, x in hard_inputs(make, 2, 4, 3, 5):
            yield self.sample(make, x, 2).named(label)
        yield self.sample(make, make(2, 6, 3, 6), 3).together().named("all gradients at once")

    def invalid_samples(self, make):
        yield self.sample(make, make(2, 4, 3, 3), 5).raises(ValueError)


@all_gradients_together
class TestInstanceNorm(OpTest):
    kernels = ["instance_norm", "instance_norm_grad"]
    most_pixels = None  # along one axis

    def api(self, x, weight=None, bias=None, epsilon=EPSILON):
        return F.instance_norm(x, weight=weight, bias=bias, eps=epsilon)

    def reference(self, x, weight=None, bias=None, epsilon=EPSILON):
        return affine(
            standardise(x, tuple(range(2, x.ndim)), epsilon), weight, bias, (-1, *[1] * (x.ndim - 2))
        )

    def sample(self, make, x, **attributes):
        return Sample(x, *(make(x.shape[1], dtype=state_dtype(make)) for _ in range(2)), **attributes)

    def random_sample(self, make):
        shape, _ = with_channels(
            make, (2, 1, 3), formats={rank: both[:1] for rank, both in FORMATS.items()}, most=self.most_pixels
        )
        x, epsilon = to_normalise(make, shape), chosen_epsilon(make, 0.375)
        if make.flag("weight and bias", True):
            return self.sample(make, x, epsilon=epsilon)
        return Sample(x, epsilon=epsilon).named("no weight")

    def samples(self, make):
        yield self.sample(make, make(1, 1, 65, 65, low=0, high=2)).named("long sum")
        yield self.sample(make, make(0, 3, 2, 2)).named("empty batch").wrt()
        for label, x in hard_inputs(make, 2, 3, 3, 5):
            yield self.sample(make, x).named(label)

    def invalid_samples(self, make):
        yield Sample(make(2, 4, 3, 3), make(3), make(3)).raises(ValueError)


class TestInstanceNormSecondOrder(TestInstanceNorm):
    kernels = ["instance_norm", "instance_norm_double_grad"]
    except_dtypes = {"output": ALL}
    invalid_samples = None
    most_pixels = 17  # Paddle's time grows with the square of their number


class TestAffineChannel(OpTest):
    kernels = ["affine_channel", "affine_channel_grad"]
    axes = "nchw c c"

    def api(self, x, weight, bias, data_format="NCHW"):
        return paddle._C_ops.affine_channel(x, weight, bias, data_format)

    def reference(self, x, weight, bias, data_format="NCHW"):
        return affine(x, weight, bias, (-1, *[1] * (x.ndim - 2) * (data_format == "NCHW")))

    def samples(self, make):
        for shape, layout in (
            ((2, 5, 3, 5), "NCHW"),
            ((2, 5, 3, 5), "NHWC"),
            ((65, 17), "NCHW"),
            ((2, 16, 4, 4), "NCHW"),
        ):
            yield Sample(make(*shape), make(shape[1]), make(shape[1]), layout).together()
        yield Sample(make.array([[np.nan, np.inf, 1]]), make(3, avoid=[0]), make(3)).named("nan")


class TestLrn(OpTest):
    """Each element is divided by a power of the squares in the n channels around it."""

    kernels = ["lrn", "lrn_grad"]
    modes = ["legacy"]
    axes = "nchw c=2..1025"

    def api(self, x, **attributes):
        return legacy_op("lrn", ["X"], ["Out", "MidOut"])(x, **attributes)[0]

    def near(self, x, n, data_format):
        channels = np.arange(channels_first(x, data_format).shape[1])
        band = np.abs(channels[:, None] - channels) <= n // 2
        return in_format(
            np.where(band[:, :, None, None], channels_first(x, data_format)[:, None], 0).sum(2), data_format
        )

    def reference(self, x, n, k, alpha, beta, data_format):
        return x * (k + alpha * self.near(x * x, n, data_format)) ** -beta

    def reference_grad(self, upstream, x, n, k, alpha, beta, data_format):
        base = k + alpha * self.near(x * x, n, data_format)
        shared = self.near(upstream * x * base ** (-beta - 1), n, data_format)
        return upstream * base**-beta - 2 * alpha * beta * x * shared

    def samples(self, make):
        usual = {"n": 5, "k": 2.0, "alpha": 0.375, "beta": 0.75, "data_format": "NCHW"}
        for attributes in ({}, {"n": 3, "k": 0.5}, {"alpha": 1.5, "beta": 0.25}, {"data_format": "NHWC"}):
            yield Sample(make(2, 7, 3, 7), **usual | attributes)
        for shape in ((1, 17, 9, 7), (1, 16, 4, 4)):
            yield Sample(make(*shape), **usual)


class TestSpectralNorm(OpTest):
    """The weight over its largest singular value, as so many steps of the power method estimate it."""

    kernels = ["spectral_norm", "spectral_norm_grad"]
    differentiable = [0]

    def api(self, weight, u, v, axis, steps):
        return paddle._C_ops.spectral_norm(weight, u, v, axis, steps, 2.0**-100)

    def reference(self, weight, u, v, axis, steps):
        matrix = np.moveaxis(weight, axis, 0).reshape(len(u), -1)
        for _ in range(steps):
            v = u @ matrix / np.linalg.norm(u @ matrix)
            u = matrix @ v / np.linalg.norm(matrix @ v)
        return weight / (u @ matrix @ v)

    def reference_grad(self, upstream, weight, u, v, axis, steps):
        slope = np.moveaxis(np.outer(u, v).reshape(np.moveaxis(weight, axis, 0).shape), 0, axis)
        value = np.sum(slope * weight)
        return (upstream - slope * np.sum(upstream * weight) / value) / value, None, None

    def samples(self, make):
        for shape, axis, steps in (
            ((5, 3, 7), 0, 0),
            ((5, 3, 7), 1, 2),
            ((5, 3, 7), 1, 0),
            ((33, 35), 0, 1),
            ((4, 4, 2, 2, 4), 0, 0),
        ):
            u, v = (make(size, low=0.1, high=0.3) for size in (shape[axis], math.prod(shape) // shape[axis]))
            sample = Sample(make(*shape, low=-0.5), u, v, axis, steps)
            yield sample.wrt() if steps else sample  # the gradient takes the vectors for constants

    def real_size_samples(self, make):
        for rows, columns in make.lengths("rows columns"):
            u, v = (make(size, low=0.1, high=0.3) / make.array(size**0.5) for size in (rows, columns))
            yield Sample(make(rows, columns, low=-0.5), u, v, 0, 0)


class TestFusedBiasResidualLayerNorm(OpTest):
    kernels = ["fused_bias_residual_layernorm"]

    def api(self, x, weight, shift, bias=None, residual=None, epsilon=EPSILON, alpha=1.0, axis=1):
        results = paddle._C_ops.fused_bias_residual_layernorm(
            x, bias, residual, weight, shift, epsilon, alpha, axis, -1.0, 0, 0.0, 0.0
        )
        # The sum is an output of its own only when it has a residual and is then normalised.
        return results[: 1 if residual is None or weight is None else 2]

    def reference(self, x, weight, shift, bias=None, residual=None, epsilon=EPSILON, alpha=1.0, axis=1):
        total = affine(x if residual is None else x + alpha * residual, None, bias, x.shape[axis:])
        if weight is None:
            return total
        y = affine(standardise(total, tuple(range(axis, x.ndim)), epsilon), weight, shift, x.shape[axis:])
        return y if residual is None else (y, total)

    def sample(self, make, x, axis=1, added=True, **attributes):
        width = math.prod(x.shape[axis:])
        terms = {"bias": make(*x.shape[axis:]), "residual": make(*x.shape)} if added else {}
        return Sample(x, *make(2, width, dtype="float32"), **terms, axis=axis, **attributes)

    def random_sample(self, make):
        shape = make.dims(ranks=(2, 3, 4, 5), least=1)
        axis, added = (
            len(shape) - make.integer("normalised axes", 1, 1, len(shape) - 1),
            make.flag("residual", True),
        )
        attributes = {"alpha": make.real("alpha", 1, -2, 2), "epsilon": chosen_epsilon(make, 0.375)}
        return self.sample(make, make(*shape), axis, added, **attributes)

    def samples(self, make):
        yield Sample(make(3, 17), None, None, bias=make(17), residual=make(3, 17), alpha=-1.5)
        yield self.sample(make, make(1, 4099, low=0, high=2)).named("long sum")
        yield self.sample(make, make(0, 5)).named("empty batch")
        for label, x in hard_inputs(make, 3, 33):
            yield self.sample(make, x, added=False).named(label)
