"""Reproducers fail on the faulty device and pass on the sound one."""

import ast
import importlib
import os
import pkgutil
import subprocess
import sys

import pytest

import npu_tests
from op_test_base import OpTest
from op_test_base.core.errors import SetupError
from op_test_base.sources.declared.description import function_of
from op_test_base.sources.python_writer import PythonWriter

SOURCE = """
import numpy as np
from op_test_base import OpTest, Sample
import paddle

def product(x, y, flip):
    return paddle.matmul(x, y, transpose_y=flip)

class TestProduct(OpTest):
    kernels = ["matmul", "matmul_grad"]
    flip = True

    def api(self, x, y):
        return product(x, y, self.flip)

    def reference(self, x, y):
        return x @ y.T

    def samples(self, make):
        yield Sample(make(40, 33), make(20, 33))
"""
ON_SIM = "from op_test_base import OpTest; import runpy; runpy.run_path('repro.py')"


def python(folder, fault, *arguments):
    environment = os.environ | {"NPU_TEST_DEVICE": "sim", "NPU_SIM_FAULT": fault}
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


def repro(folder, fault, method):
    (folder / "test_product.py").write_text(SOURCE)
    test = f"test_product.py::TestProduct::{method}"
    return python(folder, fault, "-m", "op_test_base", "repro", test, "--out", "repro.py")


@pytest.mark.parametrize(
    "fault, method, call",
    [
        ("matmul:last_element", "test_output_bfloat16", "(bfloat16[1, 2], bfloat16[2, 2])"),
        ("matmul_grad:scaled:static", "test_grad_float32", "(float32[1, 1], float32[1, 1])"),
        ("matmul:crash", "test_output_float32", "(float32[40, 33], float32[20, 33])"),
    ],
)
def test_the_script_is_small_and_shows_the_fault(tmp_path, fault, method, call):
    made = repro(tmp_path, fault, method)
    assert made.returncode == 0, made.stdout + made.stderr
    assert call in made.stdout and "saw it fail" in made.stdout
    tree = ast.parse((tmp_path / "repro.py").read_text())
    imported = {node.names[0].name for node in tree.body if isinstance(node, ast.Import)}
    imported |= {node.module for node in tree.body if isinstance(node, ast.ImportFrom)}
    assert imported - sys.stdlib_module_names == {"numpy", "paddle"}
    sound = python(tmp_path, "", "-c", ON_SIM)
    assert sound.returncode == 0, sound.stderr


def test_a_passing_test_gives_no_script_and_a_file_is_never_overwritten(tmp_path):
    assert "No call" in repro(tmp_path, "", "test_output_float32").stdout
    assert not (tmp_path / "repro.py").exists()
    (tmp_path / "repro.py").write_text("mine")
    assert repro(tmp_path, "matmul:zeros", "test_output_float32").returncode == 2
    assert (tmp_path / "repro.py").read_text() == "mine"


def test_every_call_of_the_shipped_suite_can_be_written_out():
    refused = []
    for module in pkgutil.iter_modules(npu_tests.__path__, "npu_tests."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, type) and issubclass(value, OpTest) and value.api and value.kernels:
                source, names = PythonWriter(), {}
                try:
                    expression = source.expression(function_of(value(), "api"))
                except SetupError as error:
                    refused.append(f"{value.__name__}: {error}")
                    continue
                exec(f"from __future__ import annotations\nimport numpy as np\n{source.text()}", names)
                assert callable(eval(expression, names)), value
    assert not refused, "\n".join(refused)


class Doubling:
    factor = 2

    def api(self, x):
        return x * self.factor


class DoublingAndOne(Doubling):
    def api(self, x):
        return super().api(x) + 1


def test_a_method_that_calls_its_parents_is_written_out_with_it():
    source, names = PythonWriter(), {}
    expression = source.expression(DoublingAndOne().api)
    exec(source.text(), names)
    assert eval(expression, names)(5) == 11


@pytest.mark.parametrize(
    "kernel, test",
    [
        ("sum_coo", "test_sparse.py::TestSumCoo::test_output_float32"),
        ("divide_scalar_csr", "test_sparse.py::TestDivideScalarCsr::test_output_float32"),
    ],
)
def test_a_sparse_kernel_gets_a_script_too(tmp_path, kernel, test):
    test = os.path.join(npu_tests.__path__[0], test)
    made = python(tmp_path, f"{kernel}:zeros", "-m", "op_test_base", "repro", test, "--out", "repro.py")
    assert "saw it fail" in made.stdout, made.stdout + made.stderr
    sound = python(tmp_path, "", "-c", ON_SIM)
    assert sound.returncode == 0, sound.stderr


def test_the_scripts_of_the_shipped_suite_pass_on_a_sound_device(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_TEST_LEVEL", "quick")
    done = python(tmp_path, "", os.path.join(os.path.dirname(__file__), "run_reproducers.py"))
    assert done.returncode == 0, done.stderr[-2000:]
    *bad, passed = done.stdout.splitlines()
    assert not bad and int(passed) > 1000


def test_a_script_that_ends_in_an_error_of_its_own_has_shown_nothing(tmp_path):
    source = SOURCE.replace("transpose_y=flip", "transpose_y=eval('FLIP')") + "FLIP = True"
    (tmp_path / "test_product.py").write_text(source)
    test = "test_product.py::TestProduct::test_output_float32"
    made = python(tmp_path, "matmul:zeros", "-m", "op_test_base", "repro", test)
    assert made.returncode == 2 and "another error: NameError" in made.stderr
    assert "saw it fail" not in made.stdout
