"""Training under auto_cast with a dynamic loss scale, through a step whose gradients overflow."""

from unittest import mock

import numpy as np

from op_test_base import OpTest, Tolerance, device_test

import paddle

RATE = 0.125
OVERFLOW = 2  # the step
# Doubled after two good steps in a row, and quartered by an overflow.
SCALES = [256, 512, 128, 128, 256]
SUMMED = Tolerance(reason="the weight is a sum of four gradients, each allowed 4 units of float16", units=16)


class Projection(paddle.nn.Layer):
    def __init__(self, shape):
        super().__init__()
        self.weight = self.create_parameter(shape, default_initializer=paddle.nn.initializer.Constant(0))

    def forward(self, x):
        return paddle.matmul(x, self.weight)


class TestLossScalingThroughAnOverflow(OpTest):
    """The loss is the sum of output * given array, so the weight's gradient is one matrix product.

    Only in float16: Paddle does not scale the loss for bfloat16.
    """

    def batches(self, make):
        for step in range(len(SCALES)):
            # Exact in the half type.
            x, upstream = make(33, 17), make(33, 5).astype("float32")
            if step == OVERFLOW:
                upstream[-1, -1] = float(make.limits.max) / 64  # finite until it is scaled
            yield x.astype("float32"), upstream

    def train(self, make, level):
        with self.on_device():
            if paddle.get_device() == "cpu":
                self.skipTest("Paddle switches mixed precision off on the CPU")
            model = Projection([17, 5])
            optimizer = paddle.optimizer.SGD(RATE, model.parameters())
            model, optimizer = paddle.amp.decorate(model, optimizer, level, make.dtype)
            scaler = paddle.amp.GradScaler(
                init_loss_scaling=256.0,
                incr_ratio=2.0,
                decr_ratio=0.25,
                incr_every_n_steps=2,
                decr_every_n_nan_or_inf=1,
            )
        expected, before = np.zeros((17, 5)), None
        for step, (x, upstream) in enumerate(self.batches(make)):
            with self.on_device():
                with paddle.amp.auto_cast(level=level, dtype=make.dtype):
                    output = model(self.tensor(x))
                scaler.scale((output.astype("float32") * self.tensor(upstream)).sum()).backward()
                scaler.step(optimizer)
                # The scaler prints float(scale), which NumPy 2.4 refuses for the shape [1].
                with mock.patch.object(paddle.Tensor, "__float__", lambda tensor: float(tensor.item())):
                    scaler.update()
                optimizer.clear_grad()
                weight = model.weight.astype("float32").numpy()
            scale = np.reshape(scaler.state_dict()["scale"], ())
            self.assert_close(scale, np.float32(SCALES[step]), f"the loss scale after step {step + 1}")
            if step == OVERFLOW:
                self.assert_close(weight, before, "the weight after the overflow", exact=True)
            else:
                expected = expected - RATE * x.T.astype("float64") @ upstream
                name = f"the weight after step {step + 1}"
                self.assert_close(weight, expected, name, dtype="float32", tolerance=SUMMED)
            before = weight

    @device_test(["matmul", "matmul_grad"], ["float16"])
    def test_float32_weights(self, make):
        self.train(make, "O1")

    @device_test(["matmul", "matmul_grad", "sgd"], ["float16"])
    def test_half_weights_with_masters(self, make):
        self.train(make, "O2")
