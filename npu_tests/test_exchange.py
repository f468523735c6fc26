"""Tensors that come from, or go to, Python objects, files and other libraries.

No kernel does that work, so each test has the device's `assign` read the tensor that arrived.
"""

import io
import pickle
import struct
import tempfile
from pathlib import Path

import numpy as np

from op_test_base import OpTest, device_test

import paddle

DTYPES = ["float16", "float32", "int64", "bool"]


class Exchange(OpTest):
    def assert_arrived(self, tensor, expected):
        with self.on_device():
            self.assert_close(paddle.assign(tensor), expected, exact=True)

    def scratch_file(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        return Path(folder.name, "tensors.pdparams")


class TestToTensor(Exchange):
    @device_test(["assign"], dtypes=DTYPES)
    def test_from_lists(self, make):
        for x in (make(3, 17), make(2, 1, 3, 2), make()):
            with self.on_device():
                tensor = paddle.to_tensor(x.tolist(), make.dtype)
            self.assert_arrived(tensor, x)

    @device_test(["assign"], dtypes=DTYPES)
    def test_from_arrays_that_are_not_contiguous(self, make):
        x = make(6, 17)
        for view in (x.T, x[1::2, ::-3], np.asfortranarray(x), np.broadcast_to(x[0], (3, 17))):
            with self.on_device():
                tensor = paddle.to_tensor(view)
            self.assert_arrived(tensor, view)


class TestSaveAndLoad(Exchange):
    @device_test(["assign"], dtypes=DTYPES)
    def test_pickle(self, make):
        if "__reduce_ex__" not in vars(paddle.Tensor):
            self.skipTest(f"Paddle {paddle.__version__} cannot pickle a tensor, on any device")
        for x in (make(5, 257), make.extremes(), make()):
            with self.on_device():
                tensor = pickle.loads(pickle.dumps(self.tensor(x).clone()))
            self.assert_arrived(tensor, x)

    @device_test(["assign"], dtypes=[*DTYPES, "bfloat16"])
    def test_nested_tensors_in_a_file(self, make):
        arrays, path = [make(5, 257), make.extremes(), make(), make(0, 3)], str(self.scratch_file())
        with self.on_device():
            paddle.save({"tensors": [self.tensor(x).clone() for x in arrays], "step": 7}, path)
            loaded = paddle.load(path)
        self.assertEqual((loaded["step"], len(loaded["tensors"])), (7, len(arrays)))
        for tensor, x in zip(loaded["tensors"], arrays):
            self.assert_arrived(tensor, x)

    @device_test(["assign"])
    def test_a_view_in_a_stream(self, make):
        x, stream = make(6, 17), io.BytesIO()
        with self.on_device():
            paddle.save(self.tensor(x)[1::2, 3:], stream)
            stream.seek(0)
            tensor = paddle.load(stream)
        self.assert_arrived(tensor, x[1::2, 3:])

    @device_test(["assign"])
    def test_parameters_from_paddle_2_0(self, make):
        """A pickle of plain arrays and a table of their names; a huge parameter is stored in flat pieces."""
        weight, bias, path = make(6, 17), make(17), self.scratch_file()
        pieces = dict(zip(["weight@@.0", "weight@@.1"], np.split(weight.ravel(), [60])))
        state = {
            **pieces,
            "bias": bias,
            "UnpackBigParamInfor@@": {"weight": {"OriginShape": weight.shape, "slices": list(pieces)}},
            "StructuredToParameterName@@": {"weight": "linear_0.w_0", "bias": "linear_0.b_0"},
        }
        path.write_bytes(pickle.dumps(state, protocol=2))
        with self.on_device():
            loaded = paddle.load(str(path))
        self.assertEqual(set(loaded), {"weight", "bias"})
        self.assert_arrived(loaded["weight"], weight)
        self.assert_arrived(loaded["bias"], bias)

    @device_test(["assign"])
    def test_a_binary_tensor_from_paddle_1(self, make):
        """A version, no levels of detail, another version, a TensorDesc message and the elements."""
        x, path = make(6, 17), self.scratch_file()
        description = bytes([0x08, 5, 0x10, 6, 0x10, 17])  # field 1 is the type (5: FP32), field 2 the sizes
        path.write_bytes(struct.pack("<IQIi", 0, 0, 0, len(description)) + description + x.tobytes())
        with self.on_device():
            tensor = paddle.to_tensor(paddle.load(str(path), return_numpy=True))
        self.assert_arrived(tensor, x)


class TestDLPack(Exchange):
    """DLPack has no device type for a plugin, so tensors cross on the host."""

    @device_test(["assign"], dtypes=DTYPES)
    def test_there_and_back(self, make):
        for x in (make(5, 257), make.extremes()):
            with self.on_device():
                capsule = paddle.utils.dlpack.to_dlpack(self.tensor(x).clone().cpu())
                tensor = paddle.utils.dlpack.from_dlpack(capsule).to(paddle.get_device())
            self.assert_arrived(tensor, x)

    @device_test(["assign"])
    def test_from_numpy(self, make):
        x = make(6, 17)
        with self.on_device():
            tensor = paddle.utils.dlpack.from_dlpack(x.__dlpack__()).to(paddle.get_device())
        self.assert_arrived(tensor, x)
