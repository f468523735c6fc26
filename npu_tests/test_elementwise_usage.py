"""Elementwise operators as programs use them: accumulated gradients, names, and refused arguments."""

import numpy as np

from op_test_base import OpTest, Sample, device_test

import paddle
import paddle.nn.functional as F


class TestAccumulatedGradients(OpTest):
    @device_test(["add", "add_grad"])
    def test_broadcast_add_over_two_backward_passes(self, make):
        x, y, upstreams = make(3, 1, 17), make(5, 1), make(2, 3, 5, 17)
        with self.on_device():
            left, right = self.tensor(x, True), self.tensor(y, True)
            for upstream in upstreams:
                (left + right).backward(self.tensor(upstream))
        total = upstreams.astype("float64").sum(0)
        self.assert_close(left.grad, total.sum(1, keepdims=True), "the gradient of x")
        self.assert_close(right.grad, total.sum((0, 2))[:, None], "the gradient of y")

    @device_test(["add_n"])
    def test_add_n_of_a_repeated_input(self, make):
        x, y, upstream = make(3, 17), make(3, 17), make(3, 17)
        for mode in ("dygraph", "static"):
            seen = self.observe(
                lambda x, y: paddle.add_n([x, y, x]), Sample(x, y).wrt(0, 1), mode, [upstream]
            )
            self.assert_close(seen.outputs[0], 2 * x.astype("float64") + y)
            self.assert_close(seen.gradients[0], 2 * upstream, "the gradient of x")
            self.assert_close(seen.gradients[1], upstream, "the gradient of y")

    @device_test(["multiply", "multiply_grad"])
    def test_multiply_in_place_twice(self, make):
        """The backward pass needs the values that each product overwrote."""
        x, y, upstream = (make(3, 17) for _ in range(3))
        with self.on_device():
            left, right = self.tensor(x, True), self.tensor(y, True)
            product = left.clone()
            product.multiply_(right).multiply_(right)
            product.backward(self.tensor(upstream))
        x, y = x.astype("float64"), y.astype("float64")
        self.assert_close(product, x * y * y)
        self.assert_close(left.grad, upstream * y * y, "the gradient of x")
        self.assert_close(right.grad, upstream * 2 * x * y, "the gradient of y")


class TestNamedOutputs(OpTest):
    @device_test(["relu", "leaky_relu", "hardtanh"])
    def test_activations_fetched_by_name(self, make):
        """In a legacy program: a PIR value does not take its operator's name."""
        x = make(3, 17).astype("float64")
        expected = {F.relu: x.clip(0), F.leaky_relu: np.maximum(x, x / 100), F.hardtanh: x.clip(-1, 1)}

        def named_activations(x):
            fetched = [function(x, name=f"my_{function.__name__}").name for function in expected]
            self.assertTrue(all(name.startswith("my_") for name in fetched), fetched)
            return fetched

        seen = self.observe(named_activations, Sample(make.array(x)), "legacy")
        for got, (function, values) in zip(seen.outputs, expected.items()):
            self.assert_close(got, values, function.__name__)


class TestRefusedWhenTheGraphIsBuilt(OpTest):
    def refuses(self, function, *arguments):
        with self.on_device("static"), paddle.static.program_guard(paddle.static.Program()):
            inputs = [
                paddle.static.data(f"input_{position}", [2, 3, 4, 4], item) if isinstance(item, str) else item
                for position, item in enumerate(arguments)
            ]
            with self.assertRaises(TypeError):
                function(*inputs)

    @device_test(["add"])
    def test_add(self, make):
        x, y = make(2, 3, 4, 4), make(2, 3, 4, 4)
        self.refuses(paddle.add, x, "float32")
        self.refuses(paddle.add, "int32", "float32")
        self.assert_close(self.observe(paddle.add, Sample(x, y), "static").outputs[0], x + y)

    @device_test(["huber_loss"])
    def test_smooth_l1(self, make):
        x, y = make(2, 3, 4, 4), make(2, 3, 4, 4)
        self.refuses(F.smooth_l1_loss, x, "float32")
        self.refuses(F.smooth_l1_loss, "float32", y)
        self.refuses(F.smooth_l1_loss, "int32", "int32")
        gap = np.abs(x.astype("float64") - y)
        seen = self.observe(F.smooth_l1_loss, Sample(x, y, "none"), "static")
        self.assert_close(seen.outputs[0], np.where(gap < 1, gap * gap / 2, gap - 0.5))

    @device_test(["batch_norm"])
    def test_sync_batch_norm(self, make):
        """The layer needs several ranks to run, so plain batch norm shows that the device is unharmed."""
        x = make(2, 3, 4, 4)
        for wrong in (x, "int32"):
            self.refuses(lambda x: paddle.nn.SyncBatchNorm(3)(x), wrong)
        mean, variance = make(3), make(3, low=0.5, high=2)
        sample = Sample(x, mean, variance, np.ones_like(mean), np.zeros_like(mean), epsilon=0.25)
        expected = (x.astype("float64") - mean[:, None, None]) / np.sqrt(variance[:, None, None] + 0.25)
        self.assert_close(self.observe(F.batch_norm, sample, "static").outputs[0], expected)
