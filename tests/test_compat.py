"""Files as vendors write them, run unchanged in processes of their own."""

import os
import subprocess
import sys

import numpy as np
import pytest

from op_test_base.compat.op_test import convert_float_to_uint16, convert_uint16_to_float
from op_test_base.formats import results

CLASSIC = """
import unittest
import numpy as np
import paddle
import paddle_custom_device
from tests.op import Operator
from tests.op_test import OpTest, skip_check_grad_ci
from tests.utils import static_guard
from tests.white_list import op_accuracy_white_list
from tests.factors import FACTOR

paddle.enable_static()

@skip_check_grad_ci(reason="none is wanted")
class TestScale(OpTest):
    api, kernels, dtypes, samples, tensor = "mine", ["mine"], 3, 4, 5

    def setUp(self):
        self.__class__.use_custom_device = True
        self.op_type, self.place = "scale", paddle.CustomPlace("other_chip", 0)
        x = np.random.rand(4, 5).astype("float32")
        self.inputs = {"X": OpTest.np_dtype_to_base_dtype(x)}
        self.attrs, self.outputs = {"scale": FACTOR}, {"Out": FACTOR * x}

    def test_check_output(self):
        self.check_output_with_place(self.place, check_dygraph=False, check_pir=True)

def test_factory(parent, name):
    globals()[name] = type("Same", (parent,), {})

test_factory(TestScale, "TestFirst")
test_factory(TestScale, "TestSecond")

class TestPlain(unittest.TestCase):
    def test_operator(self):
        scope, place = paddle.base.core.Scope(), paddle.CustomPlace("npu", 0)
        scope.var("x").get_tensor().set(np.ones(3, "float32"), place)
        out = scope.var("out").get_tensor()
        Operator("scale", X="x", Out="out", scale=2, bias=0.5).run(scope, place)
        self.assertEqual(np.array(out).tolist(), [2.5] * 3)
        self.assertIn("cann", paddle_custom_device.npu.version())

    def test_fluid_is_not_there_unasked(self):
        self.assertFalse(hasattr(paddle, "fluid") or hasattr(paddle, "NPUPlace"))

if __name__ == "__main__":
    unittest.main()
"""

MESSY = """
import os, unittest
import paddle
from op_test import OpTest
import sibling

def make_a_mess():
    paddle.enable_static()
    paddle.static.data("left_behind", [1])
    paddle.set_default_dtype("float64")
    paddle.set_device("cpu")
    paddle.set_flags({"FLAGS_check_nan_inf": True})
    os.environ["LEFT_BEHIND"] = "1"
    OpTest._get_places = lambda self: []

make_a_mess()

class TestMessy(unittest.TestCase):
    def test_keeps_its_own_state(self):
        self.assertEqual((paddle.in_dynamic_mode(), paddle.get_default_dtype()), (False, "float64"))
        self.assertEqual(sibling.NAME, "messy")
        paddle.static.data("also_left_behind", [1])
"""

TIDY = """
import os, unittest
import paddle
from op_test import OpTest
import sibling

def state():
    return (
        paddle.in_dynamic_mode(), paddle.get_default_dtype(), paddle.get_device(),
        len(paddle.static.default_main_program().global_block().ops), os.environ.get("LEFT_BEHIND"),
        paddle.get_flags("FLAGS_check_nan_inf")["FLAGS_check_nan_inf"], len(OpTest()._get_places()),
        sibling.NAME,
    )

AT_IMPORT = state()

class TestTidy(unittest.TestCase):
    def test_meets_nothing(self):
        self.assertEqual([AT_IMPORT, state()], 2 * [(True, "float32", "npu:0", 0, None, False, 1, "tidy")])
"""

FLUID = """
import unittest
import numpy as np
import paddle
import paddle.fluid as fluid
import paddle.fluid.core as core
from paddle.fluid.tests.unittests.op_test import OpTest

paddle.enable_static()

@unittest.skipIf(not paddle.is_compiled_with_npu(), "no NPU")
class TestMean(OpTest):
    op_type = "mean"

    def test_check_output(self):
        x = np.random.rand(3, 4).astype(np.float)
        self.inputs, self.outputs = {"X": x}, {"Out": np.array([x.mean()])}
        self.check_output_with_place(paddle.NPUPlace(0))

class TestRemoved(TestMean):
    op_type = "sampling_id"

class TestLayers(unittest.TestCase):
    def test_training(self):
        main, startup = fluid.Program(), fluid.Program()
        with fluid.program_guard(main, startup):
            x, label = fluid.layers.data("x", [4]), fluid.data("label", [None, 1], "int64")
            guess = fluid.layers.fc(input=paddle.tanh(x), size=2, act="softmax")
            loss = fluid.layers.reduce_mean(fluid.layers.cross_entropy(input=guess, label=label))
            fluid.optimizer.SGD(learning_rate=0.5).minimize(loss)
        executor = fluid.Executor(core.NPUPlace(0))
        executor.run(startup)
        feed = {"x": np.eye(4, dtype="float32"), "label": np.array([[0], [1], [0], [1]])}
        losses = [executor.run(main, feed, [loss])[0][0] for _ in range(5)]
        self.assertEqual(losses, sorted(set(losses), reverse=True))

    def test_item_assignment(self):
        with fluid.program_guard(main := fluid.Program()):
            x = paddle.ones([3])
            x[1:] = 4
        self.assertEqual(np.product(fluid.Executor(core.NPUPlace(0)).run(main, {}, [x])[0]), 16)

    def test_dygraph(self):
        with fluid.dygraph.guard(fluid.NPUPlace(0)):
            x = fluid.dygraph.to_variable(np.ones((2, 3), "float32"))
            self.assertEqual(fluid.layers.reduce_sum(x, dim=1).numpy().tolist(), [3, 3])
        self.assertEqual(paddle.get_flags("FLAGS_selected_npus"), {"FLAGS_selected_npus": "0"})
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendor")
    files = {
        "classic/test_scale.py": CLASSIC,
        "classic/factors.py": "FACTOR = 2.0",
        "classic/op_test.py": "raise SystemExit('a link to the old base class must not be followed')",
        "old/test_fluid.py": FLUID,
    }
    for name, kind, text in (("a", "messy", MESSY), ("b", "tidy", TIDY), ("c", "messy", MESSY)):
        files |= {f"{name}/test_{name}.py": text, f"{name}/sibling.py": f"NAME = {kind!r}"}
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def python(folder, *arguments, **variables):
    environment = {**os.environ, "NPU_TEST_DEVICE": "sim", **variables}
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)


def qualify(folder, out, *arguments, **variables):
    done = python(folder, "op_test_base", "run", *arguments, "--out", str(out), **variables)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return {result.id.partition("::")[2] or result.id: result for result in results.read(out).results}


def test_vendor_files_run_unchanged_and_apart(folder, tmp_path):
    found = qualify(folder, tmp_path, "a", "b", "c", "classic")
    assert {name: result.message for name, result in found.items() if result.status != "pass"} == {}
    assert "TestTidy::test_meets_nothing" in found
    assert found["TestPlain::test_operator"].plain
    for name in ("TestScale", "TestFirst", "TestSecond"):
        assert found[f"{name}::test_check_output"].kernels == ["scale"]


def test_nothing_passes_on_a_device_without_kernels(folder, tmp_path):
    found = qualify(folder, tmp_path, "classic", NPU_SIM_KERNELS="none")
    assert {result.status for result in found.values()} == {"unsupported"}


def test_the_fluid_layer(folder, tmp_path):
    found = qualify(folder, tmp_path, "old", "--fluid")
    removed = found.pop("TestRemoved::test_check_output")
    assert removed.status == "skipped" and "no operator sampling_id" in removed.message
    assert [(result.status, result.message) for result in found.values()] == 4 * [("pass", "")]


def test_a_file_runs_as_a_script(folder):
    done = python(folder, "op_test_base.compat", "classic/test_scale.py")
    assert done.returncode == 0 and "Ran 5 tests" in done.stderr, done.stderr


def test_pytest_collects_as_unittest_does_and_keeps_files_apart(folder):
    done = python(folder, "op_test_base.compat", "pytest", "-q", "a", "b", "classic")
    assert done.returncode == 0 and "7 passed" in done.stdout, done.stdout


def test_importing_the_package_patches_nothing():
    assert not {"op_test", "tests.op_test", "paddle.fluid"} & sys.modules.keys()
    with pytest.raises(ImportError):
        import op_test  # noqa: F401


def test_bfloat16_is_cut_off_not_rounded():
    bits = convert_float_to_uint16(np.array([[1.0, 1.999], [-2.5, np.inf]]).T)
    assert bits.dtype == np.uint16
    assert convert_uint16_to_float(bits).T.tolist() == [[1.0, 1.9921875], [-2.5, np.inf]]
    assert convert_uint16_to_float(convert_float_to_uint16(np.float32(3))).shape == ()
