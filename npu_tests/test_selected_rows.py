"""Kernels on SelectedRows, the sparse gradients of embeddings.

test_optimizer_kernels.py has the optimizers.
"""

import numpy as np
import scipy.special
import scipy.stats

from npu_tests.families import update_rules
from npu_tests.families.kinds import INDEX_TYPES
from npu_tests.families.legacy import dtype_code
from npu_tests.families.scope import InScope, Operator, Rows, operator_test, selected_rows
from op_test_base import OpTest, Sample, distributions
from op_test_base.dtypes import finfo, widen

import paddle
from paddle import _C_ops

SHAPES = ((5, 17), (5, 17), (5, 257), (16, 16))
HEIGHT = 23
# What lookup_table_grad still asks for, of the attributes for parameter servers.
UNUSED = {
    **dict.fromkeys(["is_distributed", "remote_prefetch", "is_test", "grad_inplace"], False),
    **dict.fromkeys(["entry_config", "entry", "table_class"], ""),
    **dict.fromkeys(["table_names", "epmap"], [""]),
    "height_sections": np.array([0]),
    "trainer_id": 0,
}


def some_rows(count):
    """Out of order, and with one twice."""
    return [*range(count + 2, 3, -1), count + 2]


class OnRows(OpTest):
    """A subclass gives `operator`, of SelectedRows, and `function`, of their values.

    The rows are a result too.
    """

    modes = ["dygraph"]
    variants = ({},)
    merges = False  # adds up repeated rows, and returns them in order
    lowest = None

    def api(self, x, **attributes):
        result = self.operator(selected_rows(x, some_rows(x.shape[0]), x.shape[0] + HEIGHT), **attributes)
        found = result.get_selected_rows()
        return paddle.base.core.eager.Tensor(found.get_tensor(), x.place), np.array(
            [*found.rows(), found.height()]
        )

    def reference(self, x, **attributes):
        rows, height = some_rows(len(x)), len(x) + HEIGHT
        if self.merges:
            x, rows = Rows(x, rows, height).dense()[np.unique(rows)], np.unique(rows)
        return self.function(x, **attributes), np.array([*rows, height])

    def samples(self, make):
        for attributes in self.variants:
            yield self.sample(make, SHAPES[0], **attributes)
        for shape in SHAPES[2:]:
            yield self.sample(make, shape, **self.variants[0])
        if make.is_float:
            sample = self.sample(make, (3, 2), **self.variants[0])
            sample.args[0][0, 0] = np.nan
            yield sample.named("nan")

    def sample(self, make, shape, **attributes):
        return Sample(make(*shape, low=self.lowest), **attributes)

    def real_size_samples(self, make):
        for shape in make.lengths("rows=3 columns"):
            yield self.sample(make, shape, **self.variants[0])


class TestScaleRows(OnRows):
    kernels = ["scale_sr"]
    variants = [{"scale": 3, "bias": 2, "after": True}, {"scale": 2, "bias": 1, "after": False}]

    def operator(self, x, scale, bias, after):
        return _C_ops.scale(x, float(scale), float(bias), after)

    def function(self, x, scale, bias, after):
        return scale * x + bias if after else scale * (x + bias)


class TestSqrtRows(OnRows):
    kernels, operator, function, lowest = ["sqrt_sr"], _C_ops.sqrt, np.sqrt, 0.125


class TestSquareRows(OnRows):
    kernels, operator, function = ["square_sr"], _C_ops.square, np.square


class TestShareRows(OnRows):
    kernels, function, exact = ["share_data_sr"], staticmethod(np.copy), True

    def operator(self, x):
        return _C_ops.share_data(x)


class TestMultiplyRows(OnRows):
    """By a tensor of one element."""

    kernels = ["multiply_sr"]

    def operator(self, x, y):
        return _C_ops.multiply(x, y)

    def function(self, x, y):
        return x * y

    def sample(self, make, shape):
        return Sample(make(*shape), y=make(1, avoid=[0]) if make.dtype != "bool" else make.array([1]))


class TestMergeRows(OnRows):
    kernels, merges = ["merge_selected_rows"], True
    operator, function = _C_ops.merge_selected_rows, staticmethod(np.copy)


class TestAddRows(OnRows):
    kernels, merges = ["add_n_sr"], True

    def operator(self, x):
        return _C_ops.add_n([x, x, x])

    def function(self, x):
        return 3 * x


class TestClipRowsByNorm(OnRows):
    kernels, merges = ["clip_by_norm_sr"], True
    variants = [{"bound": 1.5}, {"bound": 64.0}]

    def operator(self, x, bound):
        return _C_ops.clip_by_norm(x, bound)

    def function(self, x, bound):
        return x * bound / np.maximum(np.linalg.norm(x.ravel()), bound)


class TestDgcClipRowsByNorm(TestClipRowsByNorm):
    kernels = ["dgc_clip_by_norm_sr"]

    def operator(self, x, bound):
        return _C_ops.dgc_clip_by_norm(x, paddle.full([1], 3, x.dtype), bound, 2.0)


class TestIsNanOfRows(OnRows):
    kernels, operator, function = ["isnan_sr"], _C_ops.isnan, np.isnan


class TestIsFiniteOfRows(OnRows):
    kernels, operator, function = ["isfinite_sr"], _C_ops.isfinite, np.isfinite


def drawn(make, draw=None):
    for shape in (*SHAPES, *make.lengths("; rows=3..3 columns")):
        yield Rows((draw or make)(*shape), some_rows(shape[0]), HEIGHT)


def uniformly(shape, low, high, dtype):
    def verify(values):
        assert (values.shape, values.dtype.name) == (tuple(shape), dtype), (
            f"has {values.dtype}{list(values.shape)}"
        )
        law = scipy.stats.uniform(low, high - low)
        distributions.assert_distributed(
            values, law.cdf, law.ppf, 3 * float(finfo(values.dtype).eps) * max(-low, high)
        )

    return verify


class TestRowsInPrograms(InScope):
    """Only a legacy program reaches these."""

    @operator_test("assign_sr")
    def test_assign(self, make):
        for x in (*drawn(make), Rows(make.extremes(2, 11), [1, 0], 2)):
            yield Operator("assign", {"X": x}, {"Out": x})

    @operator_test("get_tensor_from_selected_rows")
    def test_values(self, make):
        for x in (*drawn(make), Rows(make.extremes(2, 11), [1, 0], 2)):
            yield Operator("get_tensor_from_selected_rows", {"X": x}, {"Out": x.values})

    @operator_test("multiply_raw_sr")
    def test_multiply(self, make):
        for x in drawn(make):
            y = make(1, avoid=[0]) if make.dtype != "bool" else make.array([1])
            yield Operator(
                "elementwise_mul",
                {"X": x, "Y": y},
                {"Out": Rows(widen(x.values) * widen(y), x.rows, HEIGHT)},
                axis=0,
            )

    def classified(self, make, op_type, function):
        for x in drawn(make, lambda *shape: make.rng.choice(make.extremes(), shape)):
            yield Operator(op_type, {"X": x}, {"Out": Rows(function(x.values), None, HEIGHT)}).into(x)

    @operator_test("isnan_sr", INDEX_TYPES)  # TestIsNanOfRows has the floats
    def test_isnan(self, make):
        return self.classified(make, "isnan_v2", np.isnan)

    @operator_test("isinf_sr")
    def test_isinf(self, make):
        return self.classified(make, "isinf_v2", np.isinf)

    @operator_test("full_sr")
    def test_full(self, make):
        for shape, value in zip(SHAPES, (1.0, 3.0, 0.0, 1.0)):
            out = Rows(np.full(shape, value, make.dtype), None, HEIGHT)
            yield Operator(
                "fill_constant",
                {},
                {"Out": out},
                shape=list(shape),
                value=value,
                dtype=dtype_code(make.dtype),
            )

    def uniform(self, make, op_type, inputs, **attributes):
        for shape, low, high in (([5, 4099], -1.5, 3.0), ([5, 17], 8.0, 8.5)):
            out = Rows(uniformly(shape, low, high, make.dtype), None, HEIGHT)
            yield Operator(
                op_type,
                inputs,
                {"Out": out},
                shape=shape,
                min=low,
                max=high,
                dtype=dtype_code(make.dtype),
                **attributes,
            ).into(Rows(make(*shape), range(5), 5))

    @operator_test("uniform_sr")
    def test_uniform(self, make):
        return self.uniform(make, "uniform_random", {})

    @operator_test("uniform_raw_sr")
    def test_uniform_raw(self, make):
        """A diagonal selects this kernel. Its one element lies within the range, like any draw."""
        for operator in self.uniform(make, "uniform_random", {}, diag_num=1):
            operator.attributes["diag_val"] = operator.attributes["min"] + 0.25
            yield operator

    @operator_test("uniform_random_batch_size_like_sr")
    def test_uniform_like_a_batch(self, make):
        return self.uniform(make, "uniform_random_batch_size_like", {"Input": Rows(make(5, 1), range(5), 5)})

    @operator_test("sgd_sparse_param_sparse_grad")
    def test_sgd(self, make):
        for grad in drawn(make):
            param, rate = (
                Rows(make(HEIGHT, *grad.values.shape[1:]), range(HEIGHT), HEIGHT),
                make.array([0.375]),
            )
            after = Rows(param.dense() - 0.375 * grad.dense(), param.rows, HEIGHT)
            yield Operator("sgd", {"Param": param, "Grad": grad, "LearningRate": rate}, {"ParamOut": after})

    @operator_test("ftrl_sr")
    def test_ftrl(self, make):
        """Rows without a gradient stay as they are."""
        for grad in drawn(make):
            before = make(3, HEIGHT, grad.values.shape[1], low=0.25)
            after = update_rules.ftrl(
                widen(before[0]), grad.dense(), 0.5, *widen(before[1:]), 0.375, 0.25, -0.5
            )
            after = np.where(np.isin(range(HEIGHT), grad.rows)[:, None], after, widen(before))
            inputs = dict(zip(["Param", "SquaredAccumulator", "LinearAccumulator"], before))
            outputs = dict(zip(["ParamOut", "SquaredAccumOut", "LinearAccumOut"], after))
            yield Operator(
                "ftrl", inputs | {"Grad": grad, "LearningRate": make.array([0.5])}, outputs, l1=0.375, l2=0.25
            )


class TestEmbeddingsAndRows(InScope):
    """The table may be SelectedRows, and so may its gradient.

    The older operator's ids end in an axis of length 1.
    """

    def lookups(self, make, op_type, sparse_table):
        for count, width in ((9, 17), (35, 33), (16, 16), *make.lengths("; count width")):
            height = 7 + count // 64
            ids, table = make.indices(height, count, *[1] * (op_type == "lookup_table")), make(height, width)
            yield (
                ids,
                table,
                {"Ids": ids, "W": Rows(table[::-1], range(height)[::-1], height) if sparse_table else table},
            )

    def forward(self, make, op_type):
        for ids, table, inputs in self.lookups(make, op_type, sparse_table=True):
            yield Operator(op_type, inputs, {"Out": table[ids.ravel()]})

    def backward(self, make, op_type, sparse_table, sparse_gradient):
        for ids, table, inputs in self.lookups(make, op_type, sparse_table):
            gradient = Rows(make(len(ids), table.shape[1]), ids.ravel().tolist(), len(table))
            outputs = {"W@GRAD": gradient if sparse_gradient else gradient.dense()}
            attributes = {"is_sparse": sparse_gradient, "padding_idx": np.int64(-1), **UNUSED}
            yield Operator(f"{op_type}_grad", inputs | {"Out@GRAD": gradient.values}, outputs, **attributes)

    @operator_test("sparse_weight_embedding")
    def test_sparse_table(self, make):
        return self.forward(make, "lookup_table_v2")

    @operator_test("embedding_sparse_grad")
    def test_sparse_gradient(self, make):
        return self.backward(make, "lookup_table_v2", False, True)

    @operator_test("sparse_weight_embedding_grad")
    def test_gradient_of_a_sparse_table(self, make):
        return self.backward(make, "lookup_table_v2", True, False)

    @operator_test("sparse_weight_embedding_sparse_grad")
    def test_sparse_gradient_of_a_sparse_table(self, make):
        return self.backward(make, "lookup_table_v2", True, True)

    @operator_test("lookup_table_sr")
    def test_legacy_sparse_table(self, make):
        return self.forward(make, "lookup_table")

    @operator_test("lookup_table_sparse_grad")
    def test_legacy_sparse_gradient(self, make):
        return self.backward(make, "lookup_table", False, True)

    @operator_test("hsigmoid_loss_grad_sr")
    def test_sparse_gradient_of_hsigmoid(self, make):
        """Each row has a path of two nodes and a bit for each.

        The forward pass kept the softplus of their scores.
        """
        for count, width in ((5, 7), (35, 33), (16, 16), *make.lengths("; count=5..5 width")):
            x, weight, upstream, kept = (
                make(count, width),
                make(9, width),
                make(count, 1),
                make(count, 2, low=0.25),
            )
            paths, bits = 2 * np.argsort(make.rng.random((count, 4)))[:, :2], make.indices(2, count, 2)
            slopes = np.zeros((count, 9))
            np.put_along_axis(slopes, paths, widen(upstream) * (-np.expm1(-widen(kept)) - bits), 1)
            inputs = {
                "X": x,
                "W": weight,
                "Label": paths[:, :1],
                "PathTable": paths,
                "PathCode": bits,
                "PreOut": kept,
                "Out@GRAD": upstream,
            }
            rows = np.unique(paths)
            outputs = {"X@GRAD": slopes @ widen(weight), "W@GRAD": Rows((slopes.T @ widen(x))[rows], rows, 9)}
            yield Operator("hierarchical_sigmoid_grad", inputs, outputs, num_classes=10, is_sparse=True)
