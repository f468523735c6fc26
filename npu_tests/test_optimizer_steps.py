"""Paddle's optimizers over several steps, against NumPy.

The loss is the sum of parameter * given array, so the gradients are exact and any error is the update's.
"""

from dataclasses import dataclass

import numpy as np

from npu_tests.families import update_rules
from op_test_base import OpTest, device_test, dtypes

import paddle
from paddle.nn.initializer import Assign, Constant

STEPS = 4
RATE = 0.25
DECAY = 0.375
SHAPES = [(3, 17), (1031,)]
# Large, or the first step is the gradient's sign, which rounding decides where the gradient is near zero.
EPSILON = 2.0**-4


def clipped_by_value(grads):
    return [np.clip(grad, -0.5, 0.75) for grad in grads]


def clipped_by_norm(grads):
    """The limit lies between the norms of the two gradients, so that only one of them shrinks."""
    return [grad * min(1, 16 / np.linalg.norm(grad)) for grad in grads]


def clipped_by_global_norm(grads):
    return [grad * min(1, 16 / np.linalg.norm(np.concatenate(grads, None))) for grad in grads]


CLIPS = {
    clipped_by_value: lambda: paddle.nn.ClipGradByValue(0.75, -0.5),
    clipped_by_norm: lambda: paddle.nn.ClipGradByNorm(16.0),
    clipped_by_global_norm: lambda: paddle.nn.ClipGradByGlobalNorm(16.0),
}


@dataclass
class Run:
    """The parameters at the start, and their gradients at each step."""

    start: list
    grads: list

    @classmethod
    def draw(cls, make):
        start, *grads = ([make(*shape) for shape in SHAPES] for _ in range(1 + STEPS))
        return cls(start, grads)


def parameter(array):
    return paddle.create_parameter(array.shape, array.dtype.name, default_initializer=Assign(array))


def loss_with_gradients(params, grads):
    return sum((param * grad).sum() for param, grad in zip(params, grads))


class Steps(OpTest):
    """A subclass names its `kernel`, and gives `optimizer(**options)` and the same `step` in NumPy."""

    kernel = sparse_kernel = None
    has_master_weights = True

    def __init_subclass__(cls):
        for name in ("dygraph", "static", "parameter_groups", "weight_decay", "clipping"):
            setattr(cls, f"test_{name}", device_test([cls.kernel])(getattr(cls, f"check_{name}")))
        if cls.sparse_kernel:
            cls.test_sparse_gradients = device_test([cls.sparse_kernel])(cls.check_sparse_gradients)
        if cls.has_master_weights:
            cls.test_master_weights = device_test([cls.kernel], dtypes.HALVES)(cls.check_master_weights)
        super().__init_subclass__()

    def expected(self, run, rates=(RATE, RATE), decays=(0, 0), clip=list):
        """The parameters after each step. Gradients are clipped before the decay is added."""
        states = [(dtypes.widen(array),) for array in run.start]
        for grads in run.grads:
            grads = clip([dtypes.widen(grad) for grad in grads])
            states = [
                self.step(state[0], grad, rate, decay, *state[1:])
                for state, grad, rate, decay in zip(states, grads, rates, decays)
            ]
            yield [state[0] for state in states]

    def in_dygraph(self, run, group=list, **options):
        history = []
        with self.on_device():
            params = [parameter(array) for array in run.start]
            optimizer = self.optimizer(learning_rate=RATE, parameters=group(params), **options)
            for grads in run.grads:
                loss_with_gradients(params, map(self.tensor, grads)).backward()
                optimizer.step()
                optimizer.clear_grad()
                history.append([param.numpy() for param in params])
        return history

    def in_static(self, run, **options):
        main, startup, scope = paddle.static.Program(), paddle.static.Program(), paddle.static.Scope()
        names, history = [f"grad_{position}" for position in range(len(run.start))], []
        with self.on_device("static"), paddle.static.scope_guard(scope):
            with paddle.static.program_guard(main, startup):
                params = [parameter(array) for array in run.start]
                grads = [paddle.static.data(name, shape, "float32") for name, shape in zip(names, SHAPES)]
                loss = loss_with_gradients(params, grads)
                self.optimizer(learning_rate=RATE, **options).minimize(loss)
            executor = paddle.static.Executor()
            executor.run(startup)
            for grads in run.grads:
                executor.run(main, dict(zip(names, grads)), [loss])
                history.append([np.array(scope.find_var(param.name).get_tensor()) for param in params])
        return history

    def assert_follows(self, history, expected, setting=""):
        for step, (params, wanted) in enumerate(zip(history, expected, strict=True), 1):
            for position, (got, values) in enumerate(zip(params, wanted, strict=True)):
                self.assert_close(got, values, f"parameter {position} after step {step}{setting}")

    def check_dygraph(self, make):
        run = Run.draw(make)
        self.assert_follows(self.in_dygraph(run), self.expected(run))

    def check_static(self, make):
        run = Run.draw(make)
        self.assert_follows(self.in_static(run), self.expected(run))

    def check_parameter_groups(self, make):
        """A group's learning rate is a factor on the optimizer's."""

        def group(params):
            return [
                {"params": params[:1]},
                {"params": params[1:], "learning_rate": 0.5, "weight_decay": DECAY},
            ]

        run = Run.draw(make)
        self.assert_follows(self.in_dygraph(run, group), self.expected(run, (RATE, RATE / 2), (0, DECAY)))

    def check_weight_decay(self, make):
        run = Run.draw(make)
        for train in (self.in_dygraph, self.in_static):
            self.assert_follows(train(run, weight_decay=DECAY), self.expected(run, decays=(DECAY, DECAY)))

    def check_clipping(self, make):
        run = Run.draw(make)
        for clip, layer in CLIPS.items():
            expected = list(self.expected(run, decays=(DECAY, DECAY), clip=clip))
            for train in (self.in_dygraph, self.in_static)[: 1 + (clip is clipped_by_global_norm)]:
                history = train(run, grad_clip=layer(), weight_decay=DECAY)
                self.assert_follows(history, expected, f", {clip.__name__.replace('_', ' ')},")

    def sparse_optimizer(self, table):
        return self.optimizer(learning_rate=RATE, parameters=[table])

    def check_sparse_gradients(self, make):
        """An embedding's rows: repeated ones add up, and absent ones count as a gradient of zero."""
        run, history = Run([make(11, 17)], []), []
        with self.on_device():
            table = parameter(run.start[0])
            optimizer = self.sparse_optimizer(table)
            for _ in range(STEPS):
                rows, upstream = make.indices(11, 5)[[0, 1, 2, 0, 3, 4, 0]], make(7, 17)
                looked_up = paddle.nn.functional.embedding(self.tensor(rows), table, sparse=True)
                looked_up.backward(self.tensor(upstream))
                optimizer.step()
                optimizer.clear_grad()
                history.append([table.numpy()])
                run.grads.append([np.eye(11)[rows].T @ upstream])
        self.assert_follows(history, self.expected(run))

    def check_master_weights(self, make):
        """Each update is too small to move a half parameter; only the master weights can add them up."""
        rate = float(make.limits.eps) / 8
        run = Run([make(1031, low=1, high=2)], [[make(1031, low=0.5, high=1)] for _ in range(3 * STEPS)])
        with self.on_device():
            if paddle.get_device() == "cpu":
                self.skipTest("Paddle's CPU kernels ignore master weights")
            param = paddle.create_parameter([1031], make.dtype, default_initializer=Constant(0))
            param.set_value(self.tensor(run.start[0]))
            optimizer = self.optimizer(learning_rate=rate, parameters=[param], multi_precision=True)
            for (grad,) in run.grads:
                param.grad = self.tensor(grad)
                optimizer.step()
            master = optimizer.state_dict()["master_weights"][param.name].numpy()
        *_, (expected,) = self.expected(run, rates=[rate])
        start = run.start[0].astype("float32")
        self.assert_close(
            master - start, expected - start, "the change of the master weights", dtype="float32"
        )
        self.assert_close(param, expected, "the parameter")


class TestSgdSteps(Steps):
    kernel, sparse_kernel = "sgd", "sgd_dense_param_sparse_grad"

    def optimizer(self, **options):
        return paddle.optimizer.SGD(**options)

    def step(self, param, grad, rate, decay):
        return update_rules.sgd(param, grad + decay * param, rate)


class TestMomentumSteps(Steps):
    kernel, sparse_kernel = "momentum", "momentum_dense_param_sparse_grad"

    def optimizer(self, **options):
        return paddle.optimizer.Momentum(momentum=0.75, **options)

    def step(self, param, grad, rate, decay, velocity=0):
        return update_rules.momentum(param, grad, rate, velocity, 0.75, decay=decay)

    @device_test(["momentum"])
    def test_decay_in_the_kernel_equals_decay_on_the_gradient(self, make):
        run = Run.draw(make)
        in_kernel = self.in_dygraph(run, weight_decay=paddle.regularizer.L2Decay(DECAY))
        decayed = [
            [grad + np.float32(DECAY) * param for grad, param in zip(grads, params)]
            for grads, params in zip(run.grads, [run.start, *in_kernel])
        ]
        self.assert_follows(in_kernel, self.in_dygraph(Run(run.start, decayed)))


class TestAdagradSteps(Steps):
    kernel, sparse_kernel = "adagrad", "adagrad_dense_param_sparse_grad"
    has_master_weights = False  # its constructor offers none

    def optimizer(self, **options):
        return paddle.optimizer.Adagrad(epsilon=EPSILON, initial_accumulator_value=0.125, **options)

    def step(self, param, grad, rate, decay, moment=0.125):
        return update_rules.adagrad(param, grad + decay * param, rate, moment, EPSILON)


BETAS = {"beta1": 0.75, "beta2": 0.875, "epsilon": EPSILON}
FIRST_STATE = (0, 0, None, BETAS["beta1"], BETAS["beta2"])


class TestAdamSteps(Steps):
    kernel, sparse_kernel = "adam", "adam_dense_param_sparse_grad"
    first_state = FIRST_STATE

    def optimizer(self, **options):
        return paddle.optimizer.Adam(**BETAS, **options)

    def step(self, param, grad, rate, decay, *state):
        return update_rules.adam(param, grad + decay * param, rate, *(state or self.first_state), **BETAS)

    def sparse_optimizer(self, table):
        """Late in training, when the powers of beta are zero.

        Before that Paddle's own sparse kernel is wrong: it corrects the bias with the next step's powers.
        """
        optimizer = super().sparse_optimizer(table)
        table.grad = paddle.zeros_like(table)
        optimizer.step()  # creates the state, and changes nothing else
        optimizer.clear_grad(set_to_zero=False)
        for name, state in optimizer.state_dict().items():
            if "pow" in name:
                state.zero_()
        self.first_state = (*FIRST_STATE[:3], 0, 0)
        return optimizer


class TestAdamwSteps(Steps):
    """It decays the parameter itself, and Paddle refuses it sparse gradients."""

    kernel = "adamw"

    def optimizer(self, weight_decay=0.0, **options):
        return paddle.optimizer.AdamW(weight_decay=weight_decay, **BETAS, **options)

    def step(self, param, grad, rate, decay, *state):
        return update_rules.adam(param, grad, rate, *(state or FIRST_STATE), **BETAS, decay=decay)
