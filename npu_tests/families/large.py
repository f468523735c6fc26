"""Tests on tensors of more than 2^31 elements. docs/system-tests.md explains the method."""

from dataclasses import replace

import numpy as np
import psutil

from npu_tests.families.tall import Layout, Tall
from op_test_base import OpTest, current_device, device_test, dtypes

import paddle

__unittest = __tracebackhide__ = True

EDGES = {"small": 2**15, "large": 2**31}
NARROW_FLOATS = ("float16", "bfloat16", "float32")
GIB = 2**30
_HOST_RESERVE = GIB // 2  # for Python, Paddle and the piece in transit
_SECONDS = 1800
_REFUSALS = (ValueError, NotImplementedError)  # what InvalidArgument and Unimplemented become


class LargeTest(OpTest):
    """Declare `kernels`, `inputs`, `call` and `expect`; output and gradients are tested at both sizes.

    inputs(make)     the arguments: `Tall` tensors and ordinary arrays
    call(*tensors)   the Paddle call; it returns a tensor or a list
    expect(*arrays)  the same from NumPy, given only the distinct rows of each `Tall`
    """

    narrowest = NARROW_FLOATS  # the dtypes that will do, in order of preference
    differentiable = (0,)
    # Temporaries, and results kept for the backward pass, in multiples of the largest input.
    workspace = {"output": 0, "grad": 0}
    host_copies = 0  # of the largest input
    # A gradient is a sum over all rows. It stays exact if only marked rows have an upstream gradient.
    sums_rows = False
    refused_by_gpu = ""  # a size that Paddle's own GPU kernel refuses, so that a device may too

    def __init_subclass__(cls, **kwargs):
        for check in ("output", "grad"):
            if kernels := cls.kernels_of(check):
                for size in EDGES:
                    large = size == "large"
                    declare = device_test(
                        kernels,
                        [cls.dtype_of(check)],
                        large=large,
                        seconds=_SECONDS if large else None,
                        quick=False,
                    )
                    setattr(cls, f"test_{check}_{size}", declare(_body(check, size)))
        super().__init_subclass__(**kwargs)

    @classmethod
    def kernels_of(cls, check):
        return [kernel for kernel in cls.kernels if kernel.endswith("_grad") == (check == "grad")]

    @classmethod
    def dtype_of(cls, check):
        usable = [dtype for dtype in cls.narrowest if check == "output" or dtype in dtypes.FLOATS]
        kernels = cls.kernels if check == "grad" else cls.kernels_of(check)
        offered = (
            dtype for dtype in usable if all(current_device().has(kernel, dtype) for kernel in kernels)
        )
        return next(offered, usable[-1])

    def prepare(self, make, size):
        """Set the layout; return the inputs and the expected outputs."""
        inputs = self.inputs(make)
        self.layout = Layout(EDGES[size], max(item.width for item in inputs if isinstance(item, Tall)))
        return inputs, _listed(self.expect(*map(_reference_values, inputs)))

    def memory_need(self, check, inputs, outputs):
        """The most bytes that the device holds at a time."""

        def sizes(items):
            return [self.layout.nbytes(item, self._dtype(item)) for item in items if isinstance(item, Tall)]

        need = sum(sizes(inputs)) + sum(sizes(outputs)) + self.workspace[check] * max(sizes(inputs))
        if check == "grad":  # the outputs have made way for their upstream gradients
            need += sum(sizes(inputs[position] for position in self.differentiable))
        return int(need)

    def examine(self, make, check, size):
        self.dtype = make.dtype
        inputs, expected = self.prepare(make, size)
        need = self.memory_need(check, inputs, expected)
        if size == "large":
            self._require_host_memory(need, self.host_copies * EDGES[size] * np.dtype(make.dtype).itemsize)
            self.skip_if_paddle_is_wrong(check)
            self._require_device_memory(need)
        try:
            with self.on_device():
                self._run(make, check, inputs, expected)
        except Exception as error:
            if size == "large" and self.refused_by_gpu and isinstance(error, _REFUSALS):
                self.skipTest(f"the device refuses {self.refused_by_gpu}, as Paddle's GPU kernel does")
            if size == "small" or not _is_out_of_memory(error):
                raise
            self.skipTest(f"needs {_gib(need)} for its tensors, and with the kernels' own the device ran out")

    def _run(self, make, check, inputs, expected):
        tensors = [self._upload(item) for item in inputs]
        for position in self.differentiable if check == "grad" else ():
            tensors[position].stop_gradient = False
        outputs = _listed(self.call(*tensors))
        self.assertEqual(len(outputs), len(expected))
        for number, wanted in enumerate(expected):
            self._compare(outputs[number], wanted, f"output {number}", self.exact)
        if check == "output":
            return
        upstream = [self._upstream(make, wanted) for wanted in expected]
        loss = _Seed.apply(lambda: [self._upload(item) for item in upstream], *outputs)
        del outputs
        loss.backward()
        for position in self.differentiable:
            wanted = self._numeric_gradient(inputs, position, upstream)
            self._compare(tensors[position].grad, wanted, f"the gradient of input {position}", False)

    def _upload(self, item):
        return self.layout.upload(item) if isinstance(item, Tall) else self.tensor(item)

    def _dtype(self, item):
        return self.dtype if item.rows.dtype == np.float64 else item.rows.dtype

    def _upstream(self, make, wanted):
        values = make(*_rows(wanted).shape, low=0.5, high=2)
        if isinstance(wanted, Tall) and self.sums_rows:
            np.moveaxis(values, wanted.axis, 0)[0] = 0
        return _like(wanted, values)

    def _numeric_gradient(self, inputs, position, upstream):
        """Central differences on the distinct rows, each of which counts as often as it occurs."""
        arrays = [_reference_values(item).copy() for item in inputs]
        weights = [_reference_values(item) * self._counts(item) for item in upstream]
        moved, step = arrays[position], 2.0**-17
        gradient = np.zeros(moved.shape)
        for index in np.ndindex(moved.shape):
            middle, sides = moved[index], []
            for sign in (1, -1):
                moved[index] = middle + sign * step
                sides.append([np.array(_rows(output)) for output in _listed(self.expect(*arrays))])
            moved[index] = middle
            gradient[index] = sum(np.vdot(above - below, v) for above, below, v in zip(*sides, weights))
        return _like(inputs[position], gradient / (2 * step) / self._counts(inputs[position]))

    def _counts(self, item):
        if not isinstance(item, Tall):
            return 1
        return self.layout.counts.reshape([-1] + [1] * (item.rows.ndim - item.axis - 1))

    def _compare(self, tensor, wanted, name, exact):
        if tensor is None or not isinstance(wanted, Tall):
            return self.assert_close(tensor, _rows(wanted), name, exact=exact)
        self.assert_close(np.array(tensor.shape), self.layout.shape(wanted), f"the shape of {name}")

        def judge(got, expected, start):
            part = f"{name}, from its element {start:,} on,"
            self.assert_close(got, expected, part, exact=exact)

        self.layout.compare(tensor.detach().contiguous(), wanted, judge)

    def _require_host_memory(self, need, copies):
        free = psutil.virtual_memory().available
        if free < (on_host := _HOST_RESERVE + copies + need * current_device().is_cpu):
            self.skipTest(f"needs {_gib(on_host)} of host memory, and {_gib(free)} are available")

    def _require_device_memory(self, need):
        device = current_device()
        if not device.is_cpu and not _can_allocate(device, need):
            self.skipTest(f"needs {_gib(need)} on {device.name}, which has less free")


class _Seed(paddle.autograd.PyLayer):
    """Starts the backward pass. `paddle.grad` would keep the outputs and copy each upstream gradient."""

    @staticmethod
    def forward(context, upstream, *outputs):
        context.upstream = upstream
        return paddle.to_tensor(0.0)

    @staticmethod
    def backward(context, _):
        return tuple(context.upstream())


def _body(check, size):
    return lambda self, make: self.examine(make, check, size)


def _listed(result):
    return result if isinstance(result, list) else [result]


def _rows(item):
    return item.rows if isinstance(item, Tall) else np.asarray(item)


def _like(item, values):
    return replace(item, rows=values) if isinstance(item, Tall) else values


def _reference_values(item):
    return dtypes.widen(_rows(item))


def _gib(size):
    return f"{size / GIB:.1f} GiB"


def _is_out_of_memory(error):
    """Paddle reports a plugin's C_FAILED, "resource exhausted", by its number."""
    return isinstance(error, MemoryError) or "CustomDevice error, the error code is : 2." in str(error)


def _can_allocate(device, size):
    """Plugins need not report their free memory, but all of them can refuse a request."""
    before = paddle.get_device()
    paddle.set_device(device.paddle_name)
    try:
        paddle.empty([size], "uint8")
    except (MemoryError, OSError):
        return False
    finally:
        # Else small tensors would split the block, and the last large one would need a block of its own.
        getattr(paddle.device, "empty_cache", bool)()
        paddle.set_device(before)
    return True
