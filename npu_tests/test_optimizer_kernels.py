"""One step of each optimizer kernel, from a state that is not the initial one.

Rates and epsilons are far larger than in training, so that each term of an update is well above the
rounding of the parameter. As in Paddle's optimizers, a half parameter has float32 state and master weights.
"""

import numpy as np

from npu_tests.families import kinds, update_rules
from npu_tests.families.elementwise import ALIGNED, LARGE, USUAL, without_gaps
from npu_tests.families.legacy import append
from npu_tests.families.scope import Rows, selected_rows
from op_test_base import OpTest, Sample, dtypes, legacy_op

import paddle
from paddle import _C_ops


class Update(OpTest):
    """Samples pass every tensor by keyword. `state` names those the kernel updates, in its order."""

    modes = ["dygraph", "static"]
    state = ()
    variants = ({},)
    takes_master = has_wide_state = True
    specials = (np.nan, np.inf)  # in the gradient
    tensor_ranks, least = (2, 1, 3, 4, 5, 0), 0

    def __init_subclass__(cls):
        cls.updates = ["param", *cls.state, "master"]
        super().__init_subclass__()

    def api(self, **arguments):
        arguments = {name: without_gaps(value) for name, value in arguments.items()}
        master = arguments["master"]
        if master is not None and master.dtype == arguments["param"].dtype:
            # A half-precision call, widened for Paddle's CPU. Its float32 kernels ignore master weights.
            self.launch(**arguments | {"param": master, "master": None})
            arguments["param"] = master
        else:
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
        has_master = self.takes_master and make.dtype in dtypes.HALVES
        state_dtype = "float32" if make.dtype in dtypes.HALVES and self.has_wide_state else make.dtype

        def wide(shape, low=-2, high=2):
            return make(*shape, low=low, high=high, dtype=state_dtype)

        master = wide(shape)
        # Paddle may convert the rate to the parameter's dtype before the kernel sees it.
        rate = make(1, low=0.25, high=0.75).astype(state_dtype)
        arguments = {"param": make.array(master), "grad": make(*shape), "rate": rate}
        arguments |= attributes | self.tensors(wide, shape, **attributes)
        arguments["master"] = master if has_master else None
        return Sample(**arguments).returns(make.dtype, *[state_dtype] * 9)

    def random_sample(self, make):
        variants = {f"{at}: {' '.join(each)}": each for at, each in enumerate(self.variants)}
        attributes = make.choice(variants, "attributes")
        sample = self.sample(make, make.dims(ranks=self.tensor_ranks, least=self.least), **attributes)
        return sample.named(" ".join(attributes))

    def samples(self, make):
        for attributes in self.variants:
            yield self.sample(make, USUAL, **attributes).named(" ".join(attributes))
        for special in self.specials:
            sample = self.sample(make, (19,), **self.variants[0])
            sample.kwargs["grad"][[0, 5, 18]] = make.array([special, 0, -special])
            yield sample.named(str(special))


class TestSgdKernel(Update):
    kernels = ["sgd"]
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
        wide = "float32" if make.dtype in dtypes.HALVES else make.dtype
        masters, velocities = ([make(*shape, dtype=wide) for shape in shapes] for _ in range(2))
        return Sample(
            [make.array(master) for master in masters],
            [make(*shape) for shape in shapes],
            velocities,
            [make(1, low=0.25, high=0.75, dtype=wide) for _ in range(rates)],
            masters if make.dtype in dtypes.HALVES else None,
            **attributes,
        ).returns(*[make.dtype] * len(shapes), *[wide] * 2 * len(shapes))

    def random_sample(self, make):
        shapes = [make.dims(least=1), *[(33,)] * make.choice([2, 0, 1, 16], "further tensors")]
        attributes = {"mu": make.real("mu", 0.875, 0, 1), "nesterov": make.flag("nesterov")}
        if make.flag("decays"):
            attributes["decays"] = tuple(np.resize([0.375, 0.0, 0.125], len(shapes)).tolist())
        return self.sample(make, shapes, len(shapes) if make.flag("a rate each") else 1, **attributes)

    def real_size_samples(self, make):
        yield self.sample(make, [(3,)] * 161, mu=0.875).named("as many parameters as ResNet-50")

    def samples(self, make):
        shapes = [USUAL, (1,), (33,)]
        yield self.sample(make, shapes, mu=0.875, rescale=0.25).named("rescale")
        yield self.sample(make, [(0, 3), (2,)], mu=0.875).named("empty")
        for special in (np.nan, np.inf):
            sample = self.sample(make, [ALIGNED], mu=0.875)
            sample.args[1][0].flat[-1] = special
            yield sample.named(str(special))


class TestAdagradKernel(Update):
    kernels = ["adagrad"]
    state = ["moment"]
    variants = [{"epsilon": 0.25}, {"epsilon": 2.0**-20}]
    rule = staticmethod(update_rules.adagrad)

    def launch(self, param, grad, rate, moment, master, epsilon):
        _C_ops.adagrad_(param, grad, moment, rate, master, epsilon, master is not None)

    def tensors(self, wide, shape, **attributes):
        return {"moment": wide(shape, 0.125, 2)}


class TestAdadeltaKernel(Update):
    kernels = ["adadelta"]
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
        type(self).function(*tensors, beta1, beta2, epsilon, *self.decay_attributes(**arguments), *flags)


class TestAdamKernel(Adam):
    kernels = ["adam"]
    function = _C_ops.adam_

    def decay_attributes(self):
        return ()


class TestAdamwKernel(Adam):
    kernels = ["adamw"]
    function = _C_ops.adamw_
    variants = [
        *(attributes | {"decay": 0.375} for attributes in Adam.variants),
        BETAS | {"decay": 0.375, "with_decay": False},
        BETAS | {"decay": 0.125, "ratio": 0.5},
    ]

    def decay_attributes(self, decay, ratio=1.0, with_decay=True):
        return ratio, decay, with_decay


class Several(Adam):
    """Adam for a list of parameters. Here each tensor is cut into three parts, which make up the lists."""

    modes = ["dygraph"]
    variants = [each for each in Adam.variants if "skip" not in each]
    tensor_ranks, least = (2, 3, 4), 3

    def api(self, grad, rate, skip, **arguments):
        def parts(name, tensor):
            if name.startswith("power"):
                return [tensor.clone() for _ in range(3)]
            return [part.clone() for part in paddle.split(tensor, [1, 1, -1])]

        lists = {name: arguments.pop(name) for name in self.updates}
        lists = {name: None if tensor is None else parts(name, tensor) for name, tensor in lists.items()}
        param, *state, master = lists.values()
        self.launch(param, parts("grad", grad), rate.contiguous(), state, master, **arguments)
        return [each[-1] if "power" in name else paddle.concat(each) for name, each in lists.items() if each]


class TestMergedAdamKernel(Several):
    kernels = ["merged_adam"]

    def launch(self, param, grad, rate, state, master, beta1, beta2, epsilon, shared_powers=False):
        flags = master is not None, shared_powers, state[2] is not None
        _C_ops.merged_adam_(param, grad, [rate] * 3, *state, master, beta1, beta2, epsilon, *flags)


class TestFusedAdamKernel(Several):
    kernels = ["fused_adam"]
    variants = [*Several.variants, BETAS | {"decay": 0.375}]
    takes_master = has_wide_state = False

    def launch(self, param, grad, rate, state, master, beta1, beta2, epsilon, shared_powers=False, decay=0.0):
        flags = bool(decay), False, shared_powers, state[2] is not None
        _C_ops.fused_adam_(param, grad, rate, *state, None, None, beta1, beta2, epsilon, 65536, decay, *flags)


class TestAdamaxKernel(Update):
    kernels = ["adamax"]
    state = ["first", "peak"]
    variants = Adam.variants[:2]
    rule = staticmethod(update_rules.adamax)

    def launch(self, param, grad, rate, first, peak, power, master, beta1, beta2, epsilon):
        _C_ops.adamax_(
            param, grad, rate, first, peak, power, master, beta1, beta2, epsilon, master is not None
        )

    def tensors(self, wide, shape, **attributes):
        return {"first": wide(shape), "peak": wide(shape, 0.5, 2), "power": wide([1], 0.25, 0.5)}


class TestLambKernel(Update):
    kernels = ["lamb"]
    state = ["first", "second", "power1", "power2"]
    variants = [BETAS | {"decay": 0.375}, Adam.variants[1] | {"decay": 0.0}]
    least, specials = 1, ()  # one NaN reaches every element through the norms
    rule = staticmethod(update_rules.lamb)

    def launch(self, param, grad, rate, master, decay, beta1, beta2, epsilon, **state):
        attributes = decay, beta1, beta2, epsilon, False, master is not None
        _C_ops.lamb_(param, grad, rate, *(state[name] for name in self.state), master, None, *attributes)

    def tensors(self, wide, shape, **attributes):
        return {
            name: tensor for name, tensor in Adam.tensors(self, wide, shape).items() if name in self.state
        }


class TestNadamKernel(Update):
    """Paddle keeps the powers and the product of the momenta for each element."""

    kernels = ["nadam"]
    state = ["decay_power", "power2", "product", "first", "second"]
    variants = [BETAS | {"decay": 0.375}, Adam.variants[1] | {"decay": 2.0}]

    def launch(self, param, grad, rate, master, beta1, beta2, epsilon, decay, **state):
        attributes = beta1, beta2, epsilon, decay, master is not None
        _C_ops.nadam_(param, grad, rate, *(state[name] for name in self.state), master, *attributes)

    def rule(
        self, param, grad, rate, decay_power, power2, product, first, second, beta1, beta2, epsilon, decay
    ):
        decay_power, power2 = decay_power * 0.96, power2 * beta2
        now, then = (beta1 * (1 - 0.5 * power**decay) for power in (decay_power, decay_power * 0.96))
        product = product * now
        first, second = beta1 * first + (1 - beta1) * grad, beta2 * second + (1 - beta2) * grad**2
        ahead = then * first / (1 - product * then) + (1 - now) * grad / (1 - product)
        param = param - rate * ahead / (np.sqrt(second / (1 - power2)) + epsilon)
        return param, decay_power, power2, product, first, second

    def tensors(self, wide, shape, **attributes):
        return {name: wide(shape, 0.25, 0.75) for name in self.state}


class TestRadamKernel(Update):
    """`rho` is t beta2^t / (1 - beta2^t). While the variance is too uncertain, a step does without it."""

    kernels = ["radam"]
    state = ["power1", "power2", "rho", "first", "second"]
    variants = [
        BETAS | {"step": 20},
        BETAS | {"step": 2},
        {"beta1": 0.25, "beta2": 0.75, "epsilon": 2.0**-20, "step": 12},
    ]
    least = 1  # Paddle's own kernel reads the first element of an empty `rho`

    def launch(self, param, grad, rate, master, beta1, beta2, epsilon, step, **state):
        attributes = beta1, beta2, epsilon, master is not None
        _C_ops.radam_(param, grad, rate, *(state[name] for name in self.state), master, *attributes)

    def rule(self, param, grad, rate, power1, power2, rho, first, second, beta1, beta2, epsilon, step):
        power1, power2 = power1 * beta1, power2 * beta2
        rho = (rho * (beta2 - power2) + power2) / (1 - power2)
        first, second = beta1 * first + (1 - beta1) * grad, beta2 * second + (1 - beta2) * grad**2
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * rho
        rectified = np.sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
        factor = np.where(length > 5, rectified * np.sqrt(1 - power2) / (np.sqrt(second) + epsilon), 1)
        return param - rate * first / (1 - power1) * factor, power1, power2, rho, first, second

    def tensors(self, wide, shape, beta1, beta2, step, **attributes):
        constants = beta1**step, beta2**step, step * beta2**step / (1 - beta2**step)
        drawn = {"first": wide(shape), "second": wide(shape, 0.125, 2)}
        return drawn | {name: wide(shape, value, value) for name, value in zip(self.state, constants)}


class TestAsgdKernel(Update):
    kernels = ["asgd"]
    state = ["total", "last"]
    takes_master = has_wide_state = False
    rule = staticmethod(update_rules.asgd)

    def launch(self, param, grad, rate, total, last, count, master):
        _C_ops.asgd_(param, grad, rate, total, last, count, None, False)

    def tensors(self, wide, shape):
        return {"total": wide(shape), "last": wide(shape), "count": wide([1], 3, 3)}


class TestRpropKernel(Update):
    kernels = ["rprop"]
    state = ["last", "rates"]
    takes_master = has_wide_state = False
    specials = (np.inf,)  # NaN has no sign

    def launch(self, param, grad, rate, last, rates, bounds, factors, master):
        _C_ops.rprop_(param, grad, last, rates, None, bounds, factors, False)

    def rule(self, param, rate, **arguments):
        return update_rules.rprop(param, **arguments)

    def tensors(self, wide, shape):
        pairs = {"bounds": (0.25, 0.875), "factors": (0.5, 1.25)}
        pairs = {name: np.stack([wide((), value, value) for value in pair]) for name, pair in pairs.items()}
        return {"last": wide(shape), "rates": wide(shape, 0.25, 0.875), **pairs}


class Returning(Update):
    """These return the new parameter and state, and leave the old ones as they are."""

    modes = ["dygraph"]
    takes_master = has_wide_state = False

    def __init_subclass__(cls):
        super().__init_subclass__()
        cls.updates = ()

    def api(self, master, **arguments):
        return self.launch(**arguments)


class TestDecayedAdagradKernel(Returning):
    kernels = ["decayed_adagrad"]
    variants = [{"decay": 0.875, "epsilon": 0.25}, {"decay": 0.25, "epsilon": 2.0**-20}]
    rule, tensors = staticmethod(update_rules.decayed_adagrad), TestAdagradKernel.tensors

    def launch(self, param, grad, rate, moment, decay, epsilon):
        return _C_ops.decayed_adagrad(param, grad, moment, rate, decay, epsilon)


class TestFtrlKernel(Returning):
    kernels = ["ftrl"]
    variants = [{"l1": 0.375, "l2": 0.25, "power": -0.5}, {"l1": 0.125, "l2": 1.5, "power": -0.75}]
    specials = ()  # a NaN is neither inside nor outside the bound l1
    rule = staticmethod(update_rules.ftrl)

    def launch(self, param, grad, rate, squares, linear, l1, l2, power):
        return _C_ops.ftrl(param, squares, linear, grad, rate, l1, l2, power)

    def tensors(self, wide, shape, **attributes):
        return {"squares": wide(shape, 0.125, 2), "linear": wide(shape)}


class TestDpsgdKernel(Returning):
    """Without its noise, it is SGD with a bound on the gradient's norm."""

    kernels = ["dpsgd"]
    variants = [{}, {"bound": 1.5}]
    specials = ()

    def launch(self, param, grad, rate, bound=2.0**20):
        return _C_ops.dpsgd(param, grad, rate, bound, 16.0, 0.0, 1)

    def rule(self, param, grad, rate, bound=2.0**20):
        return update_rules.sgd(param, grad / max(np.linalg.norm(grad.ravel()) / bound, 1), rate)


class TestDgcMomentumKernel(Update):
    """Divides the gradient among the ranks. Then momentum until compression begins, and SGD from there on."""

    kernels = ["dgc_momentum"]
    modes, state, takes_master = ["legacy"], ["grad", "velocity"], False
    tensor_ranks, least = (2, 1, 3, 4, 5), 1
    variants = [
        {"begin": 5.0, "mu": 0.875},
        {"begin": 5.0, "mu": 0.25, "nesterov": True},
        {"begin": 2.0, "mu": 0.875},
    ]

    def api(self, param, grad, rate, velocity, step, ranks, master, begin, mu, nesterov=False):
        inputs = {"Param": param, "Grad": grad, "Velocity": velocity, "LearningRate": rate}
        outputs = {"ParamOut": param, "Grad_out": grad, "VelocityOut": velocity}
        attributes = {"mu": mu, "use_nesterov": nesterov, "rampup_begin_step": begin}
        return append(
            "dgc_momentum",
            inputs | {"current_step": step, "nranks": ranks, "MasterParam": param},
            outputs,
            **attributes,
        )

    def sample(self, make, shape, **attributes):
        return super().sample(make, shape, **attributes).returns(None, None, kinds.state_dtype(make))

    def rule(self, param, grad, rate, velocity, step, ranks, begin, **attributes):
        grad = grad / ranks.item()
        if step < begin:
            param, velocity = update_rules.momentum(param, grad, rate, velocity, **attributes)
            return param, grad, velocity
        return *update_rules.sgd(param, grad, rate), grad, velocity

    def tensors(self, wide, shape, **attributes):
        return {"velocity": wide(shape), "step": wide([1], 3, 3), "ranks": wide([1], 4, 4)}


class TestLarsMomentumKernel(Update):
    kernels = ["lars_momentum"]
    modes = ["legacy"]
    state = ["velocity"]
    variants = [{"mu": 0.875, "coefficient": 0.75, "decay": decay, "epsilon": 2.5} for decay in (0.375, 0.0)]
    takes_master, least, specials = False, 1, ()
    rule, tensors = staticmethod(update_rules.lars), TestMomentumKernel.tensors

    def api(self, param, grad, rate, velocity, master, coefficient, decay, **attributes):
        operator = legacy_op(
            "lars_momentum", ["Param", "Grad", "Velocity", "LearningRate"], ["ParamOut", "VelocityOut"]
        )
        return operator(
            param, grad, velocity, rate, lars_coeff=coefficient, lars_weight_decay=[decay], **attributes
        )


class TestSparseMomentumKernel(Update):
    """The gradient has only the rows or columns that an index names. Repeated ones add up."""

    kernels = ["sparse_momentum"]
    modes = ["legacy"]
    state = ["velocity"]
    variants = [{"mu": 0.875, "axis": 0}, {"mu": 0.25, "axis": 1, "nesterov": True}]
    takes_master = has_wide_state = False
    tensor_ranks, least, specials = (2,), 1, ()

    def api(self, param, grad, rate, velocity, index, master, nesterov=False, **attributes):
        operator = legacy_op(
            "sparse_momentum",
            ["Param", "Grad", "Velocity", "Index", "LearningRate"],
            ["ParamOut", "VelocityOut"],
        )
        return operator(param, grad, velocity, index, rate, use_nesterov=nesterov, **attributes)

    def rule(self, param, grad, rate, velocity, index, axis, **attributes):
        dense = np.zeros_like(param)
        np.add.at(dense, (slice(None),) * axis + (index,), grad)
        return update_rules.momentum(param, dense, rate, velocity, **attributes)

    def tensors(self, wide, shape, axis, **attributes):
        return {"velocity": wide(shape), "index": np.arange(shape[axis])[::-1] // 2 * 2}


class TestAverageAccumulates(OpTest):
    """Adds the parameter to the first sum. When the window is full, the third takes over the other two."""

    kernels = ["average_accumulates"]
    modes = ["dygraph"]
    updates = [1, 2]
    axes = "*"

    def api(self, param, sums, counts, share, longest, shortest):
        return _C_ops.average_accumulates_(param, *without_gaps(sums + counts), share, longest, shortest)

    def reference(self, param, sums, counts, share, longest, shortest):
        held, before, updates = counts[0] + 1, counts[1], counts[2] + 1
        if held >= shortest and held >= min(longest, updates * share):
            return 0 * param, 0 * param, sums[0] + sums[1] + param, 0 * held, held, updates
        return sums[0] + param, *sums[1:], held, before, updates

    def samples(self, make):
        for shape, *window in (
            (USUAL, 0.5, 100, 2),
            (USUAL, 0.125, 100, 2),
            (USUAL, 0.125, 100, 9),
            (USUAL, 0.5, 3, 2),
            (LARGE, 0.5, 100, 2),
            (ALIGNED, 0.5, 3, 2),
        ):
            yield Sample(
                make(*shape),
                [make(*shape) for _ in range(3)],
                [np.array([count]) for count in (3, 5, 19)],
                *window,
            )


class WithSelectedRows:
    """Put this before an optimizer's test: the gradient comes as SelectedRows, without the first row
    and with the last twice.
    """

    modes = ["dygraph"]
    tensor_ranks, least = (2,), 3

    def rows(self, height):
        return [*range(height - 1, 0, -1), height - 1]

    def api(self, grad, **arguments):
        height = grad.shape[0]
        return super().api(grad=selected_rows(grad, self.rows(height), height), **arguments)

    def reference(self, grad, **arguments):
        return super().reference(grad=Rows(grad, self.rows(len(grad)), len(grad)).dense(), **arguments)

    def samples(self, make):
        return (sample for sample in super().samples(make) if sample.kwargs["grad"].ndim > 1)


class TestSparseSgdKernel(WithSelectedRows, TestSgdKernel):
    kernels = ["sgd_dense_param_sparse_grad"]


class TestSparseMomentumOfRowsKernel(WithSelectedRows, TestMomentumKernel):
    kernels = ["momentum_dense_param_sparse_grad"]


class TestSparseAdagradKernel(WithSelectedRows, TestAdagradKernel):
    kernels = ["adagrad_dense_param_sparse_grad"]


class TestSparseRmspropKernel(WithSelectedRows, TestRmspropKernel):
    kernels = ["rmsprop_dense_param_sparse_grad"]


class TestSparseAdamKernel(WithSelectedRows, TestAdamKernel):
    kernels = ["adam_dense_param_sparse_grad"]
    variants = [BETAS | {"shared_powers": True}, BETAS | {"shared_powers": True, "peak": True}, BETAS]

    def rows(self, height):
        return super().rows(height) if height == 2 else list(range(height))[::-1]

    def samples(self, make):
        yield from super().samples(make)
        yield self.sample(make, (2, 5), **self.variants[0]).named("a row without a gradient")


class TestSparseLambKernel(WithSelectedRows, TestLambKernel):
    kernels = ["lamb_sr"]
    takes_master = has_wide_state = False  # Paddle refuses them here
