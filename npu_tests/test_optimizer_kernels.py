"""One step of each optimizer kernel, from a state that is not the initial one.

Rates and epsilons are far larger than in training, so that each term of an update is well above the
rounding of the parameter. As in Paddle's optimizers, a half parameter has float32 state and master weights.
"""

import numpy as np

from npu_tests.families import update_rules
from npu_tests.families.elementwise import ALIGNED, FLOATS, LARGE, USUAL, without_gaps
from op_test_base import OpTest, Sample, dtypes

from paddle import _C_ops


class Update(OpTest):
    """Samples pass every tensor by keyword. `state` names those the kernel updates, in its order."""

    modes = ["dygraph", "static"]
    state = ()
    variants = ({},)

    def __init_subclass__(cls):
        cls.updates = ["param", *cls.state, "master"]
        super().__init_subclass__()

    def api(self, **arguments):
        arguments = {name: without_gaps(value) for name, value in arguments.items()}
        self.launch(**arguments)
        return [arguments[name] for name in self.updates if arguments[name] is not None]

    def reference(self, param, master, **arguments):
        arguments["rate"] = arguments["rate"].reshape(())
        results = self.rule(param if master is None else master, **arguments)
        return [new for new in (*results, None if master is None else results[0]) if new is not None]

    def verify(self, outputs, **arguments):
        """Beside a half parameter, state and master weights still have the precision of float32."""
        if arguments["master"] is not None:
            for got, expected in list(zip(outputs, self.reference(**arguments)))[1:]:
                np.testing.assert_allclose(got, expected, rtol=2**-16, atol=2**-16)

    def tensors(self, wide, shape, **attributes):
        """The state before the step. `wide(shape, low, high)` draws it."""
        return {}

    def sample(self, make, shape, **attributes):
        is_half = make.dtype in dtypes.HALVES
        state_dtype = "float32" if is_half else make.dtype

        def wide(shape, low=-2, high=2):
            return make(*shape, low=low, high=high, dtype=state_dtype)

        master = wide(shape)
        # Paddle may convert the rate to the parameter's dtype before the kernel sees it.
        rate = make(1, low=0.25, high=0.75).astype(state_dtype)
        arguments = {"param": make.array(master), "grad": make(*shape), "rate": rate}
        arguments |= attributes | self.tensors(wide, shape, **attributes)
        arguments["master"] = master if is_half else None
        return Sample(**arguments).returns(make.dtype, *[state_dtype] * 7)

    def samples(self, make):
        for attributes in self.variants:
            yield self.sample(make, USUAL, **attributes).named(" ".join(attributes))
        for shape in (LARGE, ALIGNED, (), (0, 3)):
            yield self.sample(make, shape, **self.variants[0])
        for special in (np.nan, np.inf):
            sample = self.sample(make, (19,), **self.variants[0])
            sample.kwargs["grad"][[0, 5, 18]] = make.array([special, 0, -special])
            yield sample.named(str(special))

    def random_sample(self, make):
        return self.sample(make, make.shape(), **self.variants[0])


class TestSgdKernel(Update):
    kernels = ["sgd"]
    dtypes = ["float32", "float16", "float64"]
    rule = staticmethod(update_rules.sgd)

    def launch(self, param, grad, rate, master):
        _C_ops.sgd_(param, rate, grad, master, master is not None)


MOMENTUM = [
    {"mu": 0.875},
    {"mu": 0.25, "nesterov": True},
    {"mu": 0.875, "decay": 0.375},
    {"mu": 0.875, "rescale": 0.25},
]


class TestMomentumKernel(Update):
    kernels = ["momentum"]
    dtypes = ["float32", "float16", "float64"]
    state = ["velocity"]
    variants = MOMENTUM
    rule = staticmethod(update_rules.momentum)

    def launch(self, param, grad, rate, velocity, master, mu, nesterov=False, decay=0.0, rescale=1.0):
        method = "l2_decay" if decay else ""
        _C_ops.momentum_(
            param, grad, velocity, rate, master, mu, nesterov, method, decay, master is not None, rescale
        )

    def tensors(self, wide, shape, **attributes):
        return {"velocity": wide(shape)}


class TestMergedMomentumKernel(OpTest):
    """Several parameters in one launch, with one rate or a rate each, and a decay each."""

    kernels = ["merged_momentum"]
    dtypes = ["float32", "float16"]
    modes = ["dygraph"]  # the PIR executor gives it outputs apart from its inputs, which it refuses
    updates = [0, 2, 4]

    def api(self, params, grads, velocities, rates, masters, mu, nesterov=False, decays=(), rescale=1.0):
        params, velocities, masters = without_gaps([params, velocities, masters])
        methods = ["l2_decay" if decay else "" for decay in decays]
        attributes = mu, nesterov, methods, list(decays), bool(masters), rescale
        _C_ops.merged_momentum_(params, grads, velocities, rates, masters, *attributes)
        return params, velocities, masters or []

    def reference(self, params, grads, velocities, rates, masters, mu, decays=(), **attributes):
        steps = [
            update_rules.momentum(
                param, grads[i], rates[i % len(rates)][0], velocities[i], mu,
                decay=decays[i] if decays else 0, **attributes,
            )
            for i, param in enumerate(masters or params)
        ]  # fmt: skip
        params, velocities = zip(*steps)
        return params, velocities, params if masters else ()

    def sample(self, make, shapes, rates=1, **attributes):
        masters, velocities = ([make(*shape, dtype="float32") for shape in shapes] for _ in range(2))
        return Sample(
            [make.array(master) for master in masters],
            [make(*shape) for shape in shapes],
            velocities,
            [make(1, low=0.25, high=0.75, dtype="float32") for _ in range(rates)],
            masters if make.dtype in dtypes.HALVES else None,
            **attributes,
        ).returns(*[make.dtype] * len(shapes), *["float32"] * 2 * len(shapes))

    def samples(self, make):
        shapes = [USUAL, (1,), (33,)]
        yield self.sample(make, shapes, mu=0.875)
        yield self.sample(make, shapes, rates=3, mu=0.25, nesterov=True)
        yield self.sample(make, shapes, rates=3, mu=0.875, decays=(0.375, 0.0, 0.125))
        yield self.sample(make, shapes, mu=0.875, rescale=0.25).named("rescale")
        yield self.sample(make, [LARGE, ALIGNED], mu=0.875)
        yield self.sample(make, [(), (2,)], mu=0.875)
        yield self.sample(make, [(0, 3), (2,)], mu=0.875).named("empty")
        for special in (np.nan, np.inf):
            sample = self.sample(make, [ALIGNED], mu=0.875)
            sample.args[1][0].flat[-1] = special
            yield sample.named(str(special))


class TestAdagradKernel(Update):
    kernels = ["adagrad"]
    dtypes = ["float32", "float64"]
    state = ["moment"]
    variants = [{"epsilon": 0.25}, {"epsilon": 2.0**-20}]
    rule = staticmethod(update_rules.adagrad)

    def launch(self, param, grad, rate, moment, master, epsilon):
        _C_ops.adagrad_(param, grad, moment, rate, master, epsilon, master is not None)

    def tensors(self, wide, shape, **attributes):
        return {"moment": wide(shape, 0.125, 2)}


class TestAdadeltaKernel(Update):
    kernels = ["adadelta"]
    dtypes = ["float32", "float64"]
    state = ["squared_grad", "squared_update"]
    variants = [{"rho": 0.875, "epsilon": 0.25}, {"rho": 0.25, "epsilon": 2.0**-20}]
    rule = staticmethod(update_rules.adadelta)

    def launch(self, param, grad, rate, squared_grad, squared_update, master, rho, epsilon):
        _C_ops.adadelta_(
            param, grad, squared_grad, squared_update, rate, master, rho, epsilon, master is not None
        )

    def tensors(self, wide, shape, **attributes):
        return {name: wide(shape, 0.125, 2) for name in self.state}


class TestRmspropKernel(Update):
    kernels = ["rmsprop"]
    dtypes = ["float32", "float64"]
    state = ["moment", "mean_square", "mean_grad"]
    variants = [
        {"rho": 0.875, "mu": 0.375, "epsilon": 0.25, "mean_grad": True},
        {"rho": 0.25, "mu": 0.0, "epsilon": 2.0**-20},
        {"rho": 0.5, "mu": 0.625, "epsilon": 0.125},
    ]
    rule = staticmethod(update_rules.rmsprop)

    def launch(self, param, grad, rate, moment, mean_square, mean_grad, master, rho, mu, epsilon):
        attributes = epsilon, rho, mu, mean_grad is not None, master is not None
        _C_ops.rmsprop_(param, mean_square, grad, moment, rate, mean_grad, master, *attributes)

    def tensors(self, wide, shape, mean_grad=False, **attributes):
        mean = wide(shape, -0.75, 0.75) if mean_grad else None
        return {"moment": wide(shape), "mean_square": wide(shape, 1, 2), "mean_grad": mean}


BETAS = {"beta1": 0.75, "beta2": 0.875, "epsilon": 0.25}


class Adam(Update):
    dtypes = FLOATS
    state = ["first", "second", "peak", "power1", "power2"]
    variants = [
        BETAS,
        {"beta1": 0.25, "beta2": 0.5, "epsilon": 2.0**-20},
        BETAS | {"peak": True},
        BETAS | {"skip": True},
        BETAS | {"skip": False},
        BETAS | {"shared_powers": True},
    ]

    def tensors(self, wide, shape, peak=False, skip=None, **attributes):
        return {
            "first": wide(shape),
            "second": wide(shape, 0.125, 2),
            "peak": wide(shape, 0.125, 2) if peak else None,
            "power1": wide([1], 0.25, 0.5),
            "power2": wide([1], 0.5, 0.75),
            "skip": None if skip is None else np.array([skip]),
        }

    def rule(self, param, skip, shared_powers=False, ratio=1.0, with_decay=True, decay=0.0, **arguments):
        before = [param, *(arguments[name] for name in self.state)]
        if skip:
            return before
        arguments["rate"] = arguments["rate"] * ratio
        after = update_rules.adam(param, decay=decay * with_decay, **arguments)
        after = [after[0].reshape(param.shape), *after[1:]]
        return [*after[:-2], *before[-2:]] if shared_powers else after

    def launch(self, beta1, beta2, epsilon, shared_powers=False, **arguments):
        tensors = [arguments.pop(name) for name in ("param", "grad", "rate", *self.state, "master", "skip")]
        flags = False, 1000, tensors[-2] is not None, shared_powers, tensors[5] is not None
        kernel = getattr(_C_ops, f"{self.kernels[0]}_")
        kernel(*tensors, beta1, beta2, epsilon, *self.decay_attributes(**arguments), *flags)


class TestAdamKernel(Adam):
    kernels = ["adam"]

    def decay_attributes(self):
        return ()


class TestAdamwKernel(Adam):
    kernels = ["adamw"]
    variants = [
        *(attributes | {"decay": 0.375} for attributes in Adam.variants),
        BETAS | {"decay": 0.375, "with_decay": False},
        BETAS | {"decay": 0.125, "ratio": 0.5},
    ]

    def decay_attributes(self, decay, ratio=1.0, with_decay=True):
        return ratio, decay, with_decay
