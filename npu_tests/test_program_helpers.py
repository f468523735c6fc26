"""Kernels that describe, seed, print or store a program's tensors. A few plugins bring their own."""

import contextlib
import os
import re
import struct
import tempfile
from pathlib import Path

import numpy as np

from npu_tests.families.kinds import is_signed
from npu_tests.families.legacy import append, new_tensor
from npu_tests.families.movement import Movement
from op_test_base import NPUPlace, OpTest, Sample, device_test, legacy_op
from op_test_base.dtypes import FLOATS

import paddle
from paddle import _C_ops

SHAPES = [(3, 17), (), (2, 1, 3, 2, 5), (16, 16), (3, 17), (2**16 + 1,), (1, 2**16 + 1, 1)]
# The numbers of VarType in Paddle's framework.proto.
TYPE_CODES = {"int16": 1, "int32": 2, "int64": 3, "float16": 4, "float32": 5, "float64": 6}
TYPE_CODES |= {"uint8": 20, "int8": 21, "bfloat16": 22}


class TestShape(Movement):
    api, kernels, modes, result = _C_ops.shape, ["shape"], ["dygraph"], "int32"

    def reference(self, x):
        return np.array(x.shape, self.result)

    def random_sample(self, make):
        return Sample(make(*make.dims()))


class TestShape64(TestShape):
    kernels, result = ["shape64"], "int64"

    def api(self, x):
        return _C_ops.shape64(x)


class TestEmpty(OpTest):
    """Its values are free, so two results must each hold what is then copied into them."""

    def assert_usable(self, make, allocate):
        for shape in SHAPES:
            arrays = make(*shape), make(*shape)
            sources = [self.tensor(array) for array in arrays]
            with self.on_device():
                tensors = [allocate(source) for source in sources]
                for tensor, source in zip(tensors, sources):
                    self.assertEqual((tensor.shape, tensor.dtype), (source.shape, source.dtype))
                    start = tensor.data_ptr()
                    tensor.copy_(source, True)
                    self.assertEqual(tensor.data_ptr(), start, "the result had too little memory on the card")
            for tensor, array in zip(tensors, arrays):
                self.assert_close(tensor, array, exact=True)

    @device_test(["empty"], [...])
    def test_empty(self, make):
        self.assert_usable(make, lambda like: _C_ops.empty(like.shape, like.dtype, NPUPlace()))

    @device_test(["empty_like"], [...])
    def test_empty_like(self, make):
        self.assert_usable(make, lambda like: _C_ops.empty_like(like, like.dtype, NPUPlace()))


class TestFlatten2(Movement):
    """To a matrix, whose columns begin at the axis."""

    kernels, modes = ["flatten2", "flatten2_grad"], ["legacy"]

    def api(self, x, axis):
        return legacy_op("flatten2", ["X"], ["Out", "XShape"])(x, axis=axis)[0]

    def reference(self, x, axis):
        return x.reshape(int(np.prod(x.shape[:axis])), int(np.prod(x.shape[axis:])))

    def random_sample(self, make):
        shape = make.dims(ranks=(3, 1, 2, 4, 5))
        return Sample(make.values("x", shape), make.integer("axis", 1, 0, len(shape)))


class TestSeed(OpTest):
    @device_test(["seed"], ["int32"])
    def test_seed(self, make):
        """A program hands on the seed that it is given, and draws one in place of 0."""

        def seeds(*given):
            def api():
                return [legacy_op("seed", [], ["Out"])(seed=seed) for seed in given]

            return np.concatenate(self.observe(api, Sample(), "legacy").outputs)

        self.assert_close(seeds(1, 123, 2**31 - 1), np.array([1, 123, 2**31 - 1], "int32"))
        self.assertGreater(len(set(seeds(0, 0, 0, 0))), 2, "the drawn seeds repeat")


@contextlib.contextmanager
def written_to_stdout(path):
    saved = os.dup(1)
    with path.open("wb") as file:
        os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
        os.write(1, path.read_bytes())  # the dispatch trace is among it


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def stored(array):
    """A version, no levels of detail, another version, a TensorDesc message and the elements."""
    sizes = b"".join(b"\x10" + varint(size) for size in array.shape)
    description = bytes([0x08, TYPE_CODES[array.dtype.name]]) + sizes
    return struct.pack("<IQIi", 0, 0, 0, len(description)) + description + array.tobytes()


class TestFiles(OpTest):
    """For all but `save`, Paddle selects the float32 kernel whatever the tensors hold."""

    def scratch_file(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        return Path(folder.name, "tensors")

    def assert_saved(self, op_type, arrays):
        path = self.scratch_file()

        def api(*tensors):
            append(op_type, {"X": list(tensors)}, {}, file_path=str(path))
            return []

        self.observe(api, Sample(*arrays), "legacy")
        expected = b"".join(map(stored, arrays))
        self.assert_close(
            *(np.frombuffer(each, "uint8") for each in (path.read_bytes(), expected)), "the file"
        )

    def assert_loaded(self, op_type, arrays):
        (path := self.scratch_file()).write_bytes(b"".join(map(stored, arrays)))

        def api():
            outputs = {"Out": [new_tensor(array.dtype.name) for array in arrays]}
            return append(op_type, {}, outputs, file_path=str(path))

        for got, array in zip(self.observe(api, Sample(), "legacy").outputs, arrays):
            self.assert_close(got, array, exact=True)

    def arrays(self, make):
        return [make(*shape) for shape in SHAPES]

    @device_test(["save"], [...])
    def test_save(self, make):
        for array in self.arrays(make):
            self.assert_saved("save", [array])

    @device_test(["save_combine_tensor"])
    def test_save_combine(self, make):
        self.assert_saved("save_combine", [*self.arrays(make), make(5, 3, dtype="int64")])
        self.assert_saved("save_combine", [make.extremes()])

    @device_test(["load"])
    def test_load(self, make):
        for array in (*self.arrays(make), make.extremes(), make(5, 3, dtype="int64")):
            self.assert_loaded("load", [array])

    @device_test(["load_combine"])
    def test_load_combine(self, make):
        self.assert_loaded("load_combine", [*self.arrays(make), make(5, 3, dtype="int64")])
        self.assert_loaded("load_combine", [make.extremes()])

    @device_test(["print_kernel"], [...])
    def test_print(self, make):
        """It hands its input on, and prints the message and so many of the first elements."""
        path = self.scratch_file()
        for shape, count in (((3, 17), 20), ((2, 3), -1), ((2, 1, 1, 1, 2**15 + 1), 3)):
            x = make.array(make(*shape, low=-9 * is_signed(make), dtype="int32"))
            if make.is_float:
                x.flat[-2:] = np.nan, -np.inf
            tensor = self.tensor(x)
            with (
                self.on_device("static"),
                paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()),
                written_to_stdout(path),
            ):
                fed_value = paddle.static.data("x", shape, make.dtype)
                shown = _C_ops.print(fed_value, -1, "a note", count, *[True] * 5, "FORWARD", True)
                fed = {"x": tensor.get_tensor()}
                (out,) = paddle.static.Executor(NPUPlace()).run(feed=fed, fetch_list=[shown])
            self.assert_close(out, x, exact=True)
            found = re.search(r"message: a note\b.*data: \[?([^]\n]*)", path.read_text(), re.DOTALL)
            self.assertTrue(found, "no message and data were printed")
            if make.dtype not in (*FLOATS, "int32", "int64"):
                continue  # Paddle spells the others in its own way, or calls them unprintable
            expected = x.ravel()[: count if count > 0 else None]
            self.assert_close(
                make.array(list(map(float, found[1].split()))), expected, "the text", exact=True
            )
