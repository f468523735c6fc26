"""Several cards must compute what one would on the joined batch."""

import functools

import numpy as np

from npu_tests.families.kinds import state_dtype
from npu_tests.families.runtime import computed
from op_test_base import RankTest, device_test, dtypes

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.api import dtensor_from_local, dtensor_to_local
from paddle.nn.initializer import Assign

NORM_DTYPES = ["float16", "bfloat16", "float32", "float64"]
MOMENTUM, EPSILON = 0.75, 2.0**-10
LAYOUTS = [("NCHW", (5, 3, 7)), ("NHWC", (3, 7, 5)), ("NCHW", (5,))]  # five channels in each


class BatchNorm:
    """Batch norm of a joined batch in float64, channels last, beside the layer that is to match it."""

    def __init__(self, make, layout):
        self.axis = 1 if layout == "NCHW" else -1
        arrays = [make(5, low=0.5, dtype=state_dtype(make)) for _ in range(4)]
        self.layer = paddle.nn.SyncBatchNorm(5, MOMENTUM, EPSILON, data_format=layout)
        if make.dtype == "float64":
            self.layer.to(dtype="float64")
        self.layer.set_state_dict(dict(zip(["weight", "bias", "_mean", "_variance"], arrays)))
        self.weight, self.bias, self.mean, self.variance = map(dtypes.widen, arrays)

    def columns(self, array):
        return np.moveaxis(dtypes.widen(array), self.axis, -1).reshape(-1, 5)

    def shaped(self, columns, like):
        return np.moveaxis(columns.reshape(np.moveaxis(like, self.axis, -1).shape), -1, self.axis)

    def output(self, x, mean, variance):
        return self.shaped(
            (self.columns(x) - mean) / np.sqrt(variance + EPSILON) * self.weight + self.bias, x
        )

    def gradients(self, x, upstream):
        values, dy = self.columns(x), self.columns(upstream)
        inverse = 1 / np.sqrt(values.var(0) + EPSILON)
        normal = (values - values.mean(0)) * inverse
        dx = self.weight * inverse * (dy - dy.mean(0) - normal * (dy * normal).mean(0))
        return self.shaped(dx, x), (dy * normal).sum(0), dy.sum(0)


class TestSeveralCards(RankTest):
    def share(self, joined):
        return np.split(joined, self.ranks)[self.rank]

    def joined_batch(self, make, shape):
        """Each rank's part has a mean of its own, so statistics of one part alone are far off."""
        return np.concatenate([make(4, *shape, low=rank - 2, high=rank + 1) for rank in range(self.ranks)])

    def norms(self, make):
        dist.barrier()  # the kernel expects the communicator, which Paddle makes on first use
        for layout, shape in LAYOUTS:
            yield (
                BatchNorm(make, layout),
                self.joined_batch(make, shape),
                f"{layout} of rank {len(shape) + 1}:",
            )

    @device_test(["sync_batch_norm"], NORM_DTYPES)
    def test_sync_batch_norm_training(self, make):
        with self.on_device():
            for norm, x, name in self.norms(make):
                mean, variance = norm.columns(x).mean(0), norm.columns(x).var(0)
                got, state = norm.layer(self.tensor(self.share(x))), norm.layer.state_dict()
                self.assert_close(got, self.share(norm.output(x, mean, variance)), f"{name} the output")
                for key, old, new in ("_mean", norm.mean, mean), ("_variance", norm.variance, variance):
                    running = MOMENTUM * old + (1 - MOMENTUM) * new
                    self.assert_close(state[key], running, f"{name} {key}", dtype=state_dtype(make))

    @device_test(["sync_batch_norm"], NORM_DTYPES)
    def test_sync_batch_norm_inference(self, make):
        with self.on_device():
            for norm, x, name in self.norms(make):
                norm.layer.eval()
                got, state = norm.layer(self.tensor(self.share(x))), norm.layer.state_dict()
                self.assert_close(
                    got, self.share(norm.output(x, norm.mean, norm.variance)), f"{name} the output"
                )
                for key, old in ("_mean", norm.mean), ("_variance", norm.variance):
                    self.assert_close(state[key], old, f"{name} {key}", dtype=state_dtype(make), exact=True)

    @device_test(["sync_batch_norm_grad"], NORM_DTYPES)
    def test_sync_batch_norm_grad(self, make):
        with self.on_device():
            for norm, x, name in self.norms(make):
                upstream = self.joined_batch(make, x.shape[1:])
                tensor = self.tensor(self.share(x), requires_grad=True)
                norm.layer(tensor).backward(self.tensor(self.share(upstream)))
                dx, *parameter_gradients = norm.gradients(x, upstream)
                self.assert_close(tensor.grad, self.share(dx), f"{name} the gradient of x")
                # Whether a rank holds its own part or the average, the ranks' sum is the whole gradient.
                for key, expected in zip(("weight", "bias"), parameter_gradients):
                    gradient = getattr(norm.layer, key).grad
                    dist.all_reduce(gradient)
                    self.assert_close(
                        gradient, expected, f"{name} the gradient of {key}", dtype=state_dtype(make)
                    )

    @device_test(["matmul", "matmul_grad", "sgd"])
    def test_data_parallel_training(self, make):
        """The ranks start from different weights; all must follow one card that starts from rank 0's."""
        starts = [make(self.ranks, *shape, low=-0.5, high=0.5) for shape in [(17, 9), (9, 3)]]
        first, second = (dtypes.widen(start[0]) for start in starts)
        with self.on_device():
            layers = [paddle.nn.Linear(*start.shape[1:], Assign(start[self.rank]), False) for start in starts]
            model = paddle.DataParallel(paddle.nn.Sequential(*layers))
            optimizer = paddle.optimizer.SGD(0.125, model.parameters())
            for step in range(3):
                x, upstream = self.joined_batch(make, (17,)), make(4 * self.ranks, 3, low=-0.5, high=0.5)
                model(self.tensor(self.share(x))).backward(self.tensor(self.share(upstream)))
                optimizer.step()
                optimizer.clear_grad()
                x, upstream = dtypes.widen(x), dtypes.widen(upstream) * 0.125 / self.ranks
                first, second = first - x.T @ upstream @ second.T, second - (x @ first).T @ upstream
                for number, expected in enumerate((first, second)):
                    self.assert_close(layers[number].weight, expected, f"weight {number} after step {step}")

    def mesh(self):
        return dist.ProcessMesh(list(range(self.ranks)), dim_names=["cards"])

    def part(self, values, axis):
        return values if axis is None else np.split(values, self.ranks, axis)[self.rank]

    def distribute(self, values, axis):
        """Replicated, or sharded along the axis from parts cut here: see test_shard_tensor_and_reshard."""
        if axis is None:
            return dist.shard_tensor(self.tensor(values), self.mesh(), [dist.Replicate()])
        return dtensor_from_local(self.tensor(self.part(values, axis)), self.mesh(), [dist.Shard(axis)])

    def local(self, tensor):
        return dtensor_to_local(tensor, tensor.process_mesh, tensor.placements).detach()

    @device_test([], needs=["add"])
    def test_sharded_and_replicated_sum(self, make):
        x, y = (make(2 * self.ranks, 3 * self.ranks) for _ in range(2))
        with self.on_device():
            for axis in None, 0, 1:
                total = self.distribute(x, axis) + self.distribute(y, axis)
                self.assertEqual(total.shape, list(x.shape))
                self.assert_close(
                    self.local(total), self.part(dtypes.widen(x) + y, axis), f"the sum cut at {axis}"
                )

    @device_test(["matmul", "matmul_grad"])
    def test_sharded_matmul(self, make):
        x, y, upstream = (make(*(self.ranks * size for size in shape)) for shape in [(2, 5), (5, 3), (2, 3)])
        expected = dtypes.widen(x) @ y
        gradients = dtypes.widen(upstream) @ y.T, x.T @ dtypes.widen(upstream)
        with self.on_device():
            for axis, cuts in enumerate([(0, None), (None, 1)]):  # by the rows of x, by the columns of y
                operands = [self.distribute(values, cut) for values, cut in zip((x, y), cuts)]
                operands[axis].stop_gradient = False
                product = paddle.matmul(*operands)
                self.assert_close(
                    self.local(product), self.part(expected, axis), f"the product cut at {axis}"
                )
                product.backward(self.distribute(upstream, axis))
                gradient = self.local(operands[axis].grad)
                self.assert_close(
                    gradient, self.part(gradients[axis], axis), f"the gradient of operand {axis}"
                )
            partial = self.local(paddle.matmul(self.distribute(x, 1), self.distribute(y, 0)))
            own = dtypes.widen(self.part(x, 1)) @ self.part(y, 0)
            self.assert_close(partial, own, "the product cut along the summed axis")
            dist.all_reduce(partial)
            self.assert_close(partial, expected, "the sum of the ranks' products", blamed=["xccl_all_reduce"])

    @device_test([], needs=["add"])
    def test_shard_tensor_and_reshard(self, make):
        x = make(2 * self.ranks, 3 * self.ranks)
        check = functools.partial(self.assert_close, exact=True)
        with self.on_device():
            for axis in 0, 1:
                try:
                    sharded = dist.shard_tensor(computed(self, x), self.mesh(), [dist.Shard(axis)])
                except NotImplementedError as error:
                    if "in reshard only supported" not in str(error):
                        raise
                    self.skipTest("this build of Paddle reshards only on its own devices, not on a plugin's")
                check(self.local(sharded), self.part(x, axis), f"the shard along axis {axis}")
                whole = dist.reshard(sharded, self.mesh(), [dist.Replicate()])
                check(self.local(whole), x, f"the tensor gathered along axis {axis}")
