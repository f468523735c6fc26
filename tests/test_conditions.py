"""Conditions: their language, and limits that use them in each source of calls."""

import textwrap
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runner_support import qualify, records

from op_test_base import NPUPlace, OpTest, Sample
from op_test_base.capture.invocation import Invocation
from op_test_base.core import settings as run_settings
from op_test_base.core.condition import Condition
from op_test_base.core.errors import SetupError
from op_test_base.core.operation import TensorInfo
from op_test_base.engine.limits import check_conditions
from op_test_base.formats import device_file
from op_test_base.sources.source import source_of

import paddle

X = TensorInfo("float16", (2, 3, 260))
ARGUMENTS = {"x": X, "xs": [X, X], "bias": None, "axis": -1, "strides": [1, 2], "keep": True, "form": "NHWC"}


@pytest.mark.parametrize(
    ("true", "false"),
    [
        ("keep == true", "keep == false"),
        ("keep is True", "keep != True"),
        ("form == 'NHWC'", 'form == "NCHW"'),
        ("strides[1] > strides[0]", "strides[-1] < 2"),
        ("strides == [1, 2]", "strides == [2, 1]"),
        ("x.ndim == 3", "x.size != 1560"),
        ("x.dtype == float16", "x.dtype == 'float32'"),
        ("x.shape[axis] % 256 == 4", "x.shape[0] % 2 != 0"),
        ("256 < x.shape[-1] <= 260", "256 < x.shape[-1] < 260"),
        ("len(xs) == 2", "len(strides) > 2"),
        ("xs[1].shape[0] == x.shape[0]", "xs[2].ndim >= 0"),
        ("bias == none", "x == None"),
        ("x != none", "bias.ndim >= 0"),
        ("axis == -1", "x.shape[3] != 0"),
        ("axis >= -1.5", "form > 3"),
    ],
)
def test_each_kind_of_term(true, false):
    assert Condition((true,)).fits_arguments(ARGUMENTS)
    assert not Condition((false,)).fits_arguments(ARGUMENTS)
    assert not Condition((true, false)).fits_arguments(ARGUMENTS)


WORDS = [
    *ARGUMENTS,
    "len",
    *"()[].%,-",
    "==",
    "<",
    "shape",
    "ndim",
    "0",
    "2",
    "none",
    "'a'",
    " ",
    "empty",
    "x.shape",
]


@settings(derandomize=True, max_examples=1500, deadline=None, database=None)
@given(st.lists(st.sampled_from(WORDS), max_size=6), st.sampled_from(["==", "<="]), st.sampled_from(WORDS))
def test_any_text_is_refused_or_has_a_value(left, relation, right):
    try:
        condition = Condition((f"{''.join(left)} {relation} {right}",))
    except ValueError:
        return
    assert condition.fits_arguments(ARGUMENTS) in (True, False) and condition.uses


@pytest.fixture
def limit(tmp_path, monkeypatch):
    def write(kernels, *clauses):
        path = tmp_path / f"device{len(list(tmp_path.iterdir()))}.toml"
        lines = "".join(f"    '''{clause} ''',\n" for clause in clauses)
        path.write_text(f'[[limit]]\nkernels = {kernels}\nreason = "not offered"\nwhen = [\n{lines}]\n')
        monkeypatch.setenv(run_settings.DEVICE_FILE, str(path))
        return path

    return write


@pytest.mark.parametrize(
    ("clause", "words"),
    [
        ("transpose_y = true", "not a comparison"),
        ("transpose_y", "no trait, and no comparison"),
        ("emtpy", "did you mean `empty`"),
        ("x.ndim > 1 and y.ndim > 1", "a string of its own"),
        ("x.rank > 1", "and no rank"),
        ("x.ndim + 1 > 2", "is not a term"),
        ("x.size % 0 == 1", "is not a term"),
        ("__import__('os').system('false') == 0", "is not a term"),
        ("1 < 2", "names no parameter"),
        ("x.ndim > " + "9" * 300, "longer than the limit"),
        ("transposey == true", "did you mean `transpose_y`"),
        ("transpose_y == yes", "a string needs quotes"),
        ("x > 3", "`x` is a tensor"),
        ("transpose_y.ndim == 1", "is a single value"),
    ],
)
def test_a_bad_condition_is_refused_with_its_line(limit, clause, words):
    limit(["matmul"], "x.ndim > 1", clause)
    with pytest.raises(SetupError, match=r"device0.toml, line 6: ") as refusal:
        check_conditions()
    assert words in str(refusal.value)


class Product(OpTest):
    kernels, dtypes = ["matmul", "matmul_grad"], ["float32"]

    def api(self, a, b, flip=False):
        """Its own names are not the operator's."""
        return paddle.matmul(a, b, transpose_y=flip)

    def samples(self, make):
        yield Sample(make(2, 5), make(3, 5), flip=True)
        yield Sample(make(2, 300), make(300, 3))
        yield Sample(make(2, 300), make(3, 300), flip=True)


class ClassicProduct(OpTest):
    width = 300

    def setUp(self):
        x, y = (np.random.rand(rows, self.width).astype("float32") for rows in (2, 3))
        self.op_type, self.inputs, self.outputs = "matmul_v2", {"X": x, "Y": y}, {"Out": x @ y.T}
        self.attrs = {"trans_y": True}

    def check(self):
        self.check_output_with_place(NPUPlace(0), rtol=1e-4)


WHEN = "transpose_y == true", "x.shape[-1] > 256"


@pytest.mark.parametrize("method", ["test_output_float32", "test_grad_float32"])
def test_a_limit_covers_the_calls_that_it_names_and_no_others(verdict, limit, method):
    limit(["matmul"], *WHEN)
    test = verdict(Product, method)
    assert (test.status, test.result.calls["limited"]) == ("pass", 1)
    assert test.result.omitted[0].reason == f"matmul: not when {' and '.join(WHEN)} (not offered)"
    wrong = verdict(Product, method, "matmul:zeros")
    assert wrong.status == "fail" and not any("[3, 300]" in each.sample for each in wrong.result.problems)
    assert any("[300, 3]" in each.sample for each in wrong.result.problems)


def test_a_limit_on_a_gradient_kernel_leaves_the_forward_one_alone(verdict, limit):
    limit(["matmul_grad"], *WHEN)
    assert "limited" not in verdict(Product, "test_output_float32").result.calls
    assert verdict(Product, "test_grad_float32").result.calls["limited"] == 1


def test_a_trait_may_be_one_of_the_clauses(verdict, limit):
    limit(["matmul"], "view", "x.shape[-1] > 256")
    found = verdict(Product, "test_output_float32", "matmul:offset_ignored").result.problems
    assert ["float32[2, 5]" in each.sample for each in found] == [True]


def test_the_same_limit_fits_a_classic_test(verdict, limit, monkeypatch):
    limit(["matmul"], *WHEN)
    test = verdict(ClassicProduct, "check", "matmul:zeros")
    assert (test.status, test.result.calls) == ("skipped", {"limited": 1})
    monkeypatch.setattr(ClassicProduct, "width", 256)
    assert verdict(ClassicProduct, "check", "matmul:zeros").status == "fail"


def test_a_program_and_a_capture_give_the_same_arguments(verdict):
    class Norm(OpTest):
        kernels, dtypes = ["sum"], ["float32"]

        def api(self, x):
            return paddle.sum(paddle.nn.functional.layer_norm(x, [4], epsilon=1e-5), [0, -1])

        def samples(self, make):
            yield Sample(make(3, 4))

    call = next(source_of(Norm("test_output_float32")).plan.calls())
    built = {each.name: each.arguments for each in call.find_operations()}
    tensor = {"tensor": 0}
    for op, args in (
        ("layer_norm", [tensor, None, None, 1e-5, 1]),
        ("sum", [tensor, [0, -1], {"dtype": "undefined"}]),
    ):
        captured = Invocation(op, args, {}).operation(call.case.inputs).arguments
        # A capture has no result yet, and a program knows the values of its own inputs only.
        known = (
            {"x": replace(built[op]["x"], min=captured["x"].min, max=captured["x"].max)}
            if op == "sum"
            else {}
        )
        assert {**captured, "out": built[op]["out"]} == {**built[op], **known}
    assert built["sum"]["axis"] == [0, -1] and built["layer_norm"]["epsilon"] == 1e-5


def test_an_attribute_that_paddle_cannot_show_costs_no_test(verdict, limit):
    class Constant(OpTest):
        kernels, dtypes = ["assign_value"], ["complex64"]

        def api(self, values):
            return paddle.assign(np.array(values, "complex64"))

        def samples(self, make):
            yield Sample([1 + 2j, 3j]).only_in("static")

    limit(["*"], "x.ndim > 9")
    test = verdict(Constant, "test_output_complex64")
    assert test.status == "pass", test.message


def test_the_same_limit_fits_a_model_and_its_replay(tmp_path, limit):
    path = limit(["matmul"], *WHEN)
    script = """
        import paddle
        for width in (8, 300):
            paddle.matmul(paddle.ones([2, width]), paddle.ones([3, width]), transpose_y=True)
    """
    (tmp_path / "net.py").write_text(textwrap.dedent(script))
    done = qualify(tmp_path, "model", "net.py", "--device=sim", f"--device-file={path}")
    found = records(tmp_path / "npu-results")
    assert done.returncode == 1 and "is beyond a limit: matmul: not when transpose_y" in done.stdout
    assert found["model.calls::matmul::test_output_float32"]["calls"] == {"limited": 1, "pass": 1}


def test_a_run_stops_at_a_misspelt_parameter(tmp_path, limit):
    path = limit(["softmax"], "axes == 0")
    done = qualify(tmp_path, "run", "--device=sim", "--kernel=abs", f"--device-file={path}")
    assert done.returncode == 2 and "line 5" in done.stderr and "did you mean `axis`" in done.stderr
    assert device_file.load(path).limits[0].when.clauses == ("axes == 0",)
