"""Small models trained on the device must follow the same training in float64 on the CPU.

Values are compared in the order in which they are computed, so the first that differs names the layer at
fault, and the runner finds the kernel. Kernels that fell back to the CPU are listed in the result.
"""

import contextlib
import tempfile
from pathlib import Path

import numpy as np

from npu_tests.families import models
from op_test_base import OpTest, Tolerance, device_test

import paddle

STEPS = 3
ACCUMULATED = "the rounding of up to 13 layers and 3 steps adds up, where the rule allows for one kernel"


@contextlib.contextmanager
def float64_on_cpu():
    device, dtype = paddle.get_device(), paddle.get_default_dtype()
    paddle.set_device("cpu")
    paddle.set_default_dtype("float64")
    try:
        with paddle.base.dygraph.guard(paddle.CPUPlace()):
            yield
    finally:
        paddle.set_default_dtype(dtype)
        paddle.set_device(device)


class Training:
    """A model with its optimizer, on the current device and in the default dtype."""

    def __init__(self, build, weights=None, to_static=False):
        with paddle.utils.unique_name.guard():  # an optimizer's saved state goes by the parameters' names
            self.model = build()
        for name, tensor in self.model.state_dict().items():
            if weights and name in weights:
                tensor.set_value(weights[name].astype(paddle.get_default_dtype()))
        self.optimizer = paddle.optimizer.Momentum(0.03125, 0.75, self.model.parameters())
        self.forward = (
            paddle.jit.to_static(self.model, full_graph=True, backend=None) if to_static else self.model
        )
        self.to_static = to_static

    def step(self, x, labels):
        """Train on one batch, and return every value on the way."""
        layers = [
            (layer, f"layer {at} ({type(layer).__name__})") for at, layer in enumerate(self.model.layers)
        ]
        outputs = self.forward(
            paddle.to_tensor(x, paddle.get_default_dtype() if x.dtype.kind == "f" else None)
        )
        for output in outputs:
            output.retain_grads()
        loss = paddle.nn.functional.cross_entropy(outputs[-1], paddle.to_tensor(labels))
        values = {}

        def note(name, tensor):
            values[name] = tensor.numpy()

        for (layer, name), output in zip(layers, outputs):
            note(f"the output of {name}", output)
            for key, statistic in layer.named_parameters():
                if statistic.stop_gradient:
                    note(f"the running {key.strip('_')} of {name}", statistic)
        note("the loss", loss)
        with paddle.utils.unique_name.guard():
            loss.backward()
            note("the gradient of the loss", outputs[-1].grad)
            for position, (layer, name) in reversed(list(enumerate(layers))):
                for key, param in trainable(layer):
                    note(f"the gradient of {key} of {name}", param.grad)
                # A program keeps the gradients between its layers to itself.
                if position and not self.to_static:
                    note(f"the gradient of the input of {name}", outputs[position - 1].grad)
            self.optimizer.step()
        self.optimizer.clear_grad()
        for layer, name in layers:
            for key, param in trainable(layer):
                note(f"the updated {key} of {name}", param)
        return values

    def save(self, folder):
        paddle.save(self.model.state_dict(), str(folder / "model"))
        paddle.save(self.optimizer.state_dict(), str(folder / "optimizer"))

    def load(self, folder):
        self.model.set_state_dict(paddle.load(str(folder / "model")))
        self.optimizer.set_state_dict(paddle.load(str(folder / "optimizer")))


def trainable(layer):
    return [(key, param) for key, param in layer.named_parameters() if not param.stop_gradient]


def initial(make, name, shape):
    """Small enough that no layer amplifies the errors of those before it. A norm's scale is near 1."""
    reach = min(0.5, 2 / np.sqrt(max(*shape, np.prod(shape[1:]))))
    return make(*shape, low=-reach, high=reach) + (name.endswith("weight") and len(shape) == 1)


class Model(OpTest):
    """A subclass gives `build`, `inputs(make)` and the kernels that must run on the device."""

    def __init_subclass__(cls):
        for name in ("dygraph", "to_static", "save_and_load"):
            setattr(cls, f"test_{name}", device_test(cls.kernels)(getattr(cls, f"check_{name}")))
        super().__init_subclass__()

    def inputs(self, make):
        return make.indices(11, models.BATCH, 7)

    def reference_run(self, make):
        """The starting weights, and each batch with the values that it should give."""
        batches = [(self.inputs(make), make.indices(models.CLASSES, models.BATCH)) for _ in range(STEPS)]
        with float64_on_cpu():
            weights = {name: initial(make, name, param.shape) for name, param in trainable(self.build())}
            training = Training(self.build, weights)
            return weights, [(batch, training.step(*batch)) for batch in batches]

    def follow(self, training, step, batch, expected):
        with self.on_device():
            values = training.step(*batch)
        tolerance = Tolerance(reason=ACCUMULATED, units=128)
        for name, array in values.items():
            self.assert_close(array, expected[name], f"at step {step}, {name}", tolerance=tolerance)

    def check_dygraph(self, make, **options):
        weights, steps = self.reference_run(make)
        with self.on_device():
            training = Training(self.build, weights, **options)
        for step, (batch, expected) in enumerate(steps, 1):
            self.follow(training, step, batch, expected)

    def check_to_static(self, make):
        self.check_dygraph(make, to_static=True)

    def check_save_and_load(self, make):
        """After every step, a fresh model and optimizer take over from the files."""
        weights, steps = self.reference_run(make)
        with tempfile.TemporaryDirectory() as folder:
            with self.on_device():
                training = Training(self.build, weights)
            for step, (batch, expected) in enumerate(steps, 1):
                self.follow(training, step, batch, expected)
                with self.on_device():
                    training.save(Path(folder))
                    training = Training(self.build)
                    training.load(Path(folder))


class TestConvolutionalNet(Model):
    build = staticmethod(models.convolutional)
    kernels = ["conv2d", "conv2d_grad", "batch_norm", "batch_norm_grad", "momentum"]

    def inputs(self, make):
        return make(models.BATCH, 3, 10, 10)


class TestLstmNet(Model):
    build = staticmethod(models.recurrent)
    kernels = ["embedding", "rnn", "momentum"]


class TestTransformerBlock(Model):
    build = staticmethod(models.transformer)
    kernels = ["matmul", "matmul_grad", "layer_norm", "layer_norm_grad", "momentum"]
