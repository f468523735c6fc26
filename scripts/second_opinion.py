"""Judge PyTorch's CPU kernels, which share no code with Paddle's, on the shipped suite's samples.

    pip install -e '.[second-opinion]' && python scripts/second_opinion.py [CLASS...]

A disagreement is either a tolerance that is too tight or a weakness of PyTorch's. The second kind is listed
in second_opinion.toml with its cause. The exit status is 1 if any other is found.
"""

from __future__ import annotations

import importlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import tomli
import torch
import torch.nn.functional as F

from op_test_base import bootstrap

DTYPES = ("float32", "float16", "bfloat16")


class Inexpressible(Exception):
    """PyTorch has no kernel for these arguments."""


def matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> Any:
    return (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y)


def convolution(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(x: Any, weight: Any, padding: Any = 0, **attributes: Any) -> Any:
        is_uneven = isinstance(padding, str) or np.size(padding) > x.ndim - 2
        if is_uneven or attributes.pop("data_format", "NC")[1] != "C" or "output_size" in attributes:
            raise Inexpressible
        return function(x, weight, padding=padding, **attributes)

    return call


def reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(x: Any, axis: Any = None, keepdim: bool = False, **attributes: Any) -> Any:
        if "dtype" in attributes:
            attributes["dtype"] = getattr(torch, attributes["dtype"])
        axes = np.ravel(axis).tolist() if axis is not None and np.size(axis) else list(range(x.ndim))
        return function(x, axes, keepdim=keepdim, **attributes)

    return call


def scan(x: Any, axis: int, exclusive: bool = False, reverse: bool = False) -> Any:
    if exclusive or reverse:
        raise Inexpressible
    return x.cumsum(axis)


def layer_norm(x: Any, shape: Any, weight: Any = None, bias: Any = None, epsilon: float = 1e-5) -> Any:
    weight, bias = (None if each is None else each.reshape(shape) for each in (weight, bias))
    return F.layer_norm(x, shape, weight, bias, epsilon)


def group_norm(x: Any, groups: int, epsilon: float, data_format: str, **parameters: Any) -> Any:
    if data_format[1] != "C":
        raise Inexpressible
    return F.group_norm(x, groups, eps=epsilon, **parameters)


def batch_norm(x: Any, *state: Any, training: bool, epsilon: float = 1e-5, **attributes: Any) -> Any:
    """PyTorch's running variance is unbiased, so only the result is judged."""
    if attributes.get("data_format", "NC")[1] != "C" or "use_global_stats" in attributes:
        raise Inexpressible
    return F.batch_norm(x, *(each.clone() for each in state), training=training, eps=epsilon)


def cross_entropy(x: Any, label: Any, axis: int = -1, soft: bool = False, **attributes: Any) -> Any:
    if not attributes.pop("use_softmax", True):
        raise Inexpressible
    target = label.movedim(axis, 1) if soft else label.squeeze(axis).long()
    return F.cross_entropy(x.movedim(axis, 1), target, reduction="none", **attributes).unsqueeze(axis)


def nll_loss(
    x: Any, label: Any, weight: Any = None, ignore_index: int = -100, reduction: str = "mean"
) -> Any:
    return F.nll_loss(x, label, weight, ignore_index=ignore_index, reduction=reduction)


def binary_cross_entropy(x: Any, label: Any) -> Any:
    if label.isnan().any():
        raise Inexpressible
    return F.binary_cross_entropy(x, label, reduction="none")


def logistic_loss(x: Any, label: Any, *others: Any, **attributes: Any) -> Any:
    if others or attributes:
        raise Inexpressible
    return F.binary_cross_entropy_with_logits(x, label, reduction="none")


# By file and class of the suite: the same operator, with the arguments of the class's `api`.
OPERATORS: dict[str, dict[str, Callable[..., Any]]] = {
    "linalg": {"Matmul": matmul, "Bmm": torch.bmm},
    "conv": {
        "Conv2d": convolution(F.conv2d),
        "Conv3d": convolution(F.conv3d),
        "DepthwiseConv2d": convolution(F.conv2d),
        "Conv2dTranspose": convolution(F.conv_transpose2d),
    },
    "softmax": {
        "Softmax": lambda x, axis=-1: x.softmax(axis),
        "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    },
    "normalisation": {
        "LayerNorm": layer_norm,
        "GroupNorm": group_norm,
        "BatchNormTraining": batch_norm,
        "BatchNormGlobalStatistics": batch_norm,
    },
    "fused": {"RmsNorm": lambda x, weight, epsilon: F.rms_norm(x, weight.shape, weight, epsilon)},
    "reduction": {
        "Sum": reduction(torch.sum),
        "Mean": reduction(torch.mean),
        "Amax": reduction(torch.amax),
        "Logsumexp": reduction(torch.logsumexp),
        "Var": reduction(torch.var),
    },
    "cumulative": {"Cumsum": scan},
    "class_loss": {"CrossEntropyWithSoftmax": cross_entropy, "NllLoss": nll_loss},
    "loss": {
        "BceLoss": binary_cross_entropy,
        "SigmoidCrossEntropy": logistic_loss,
    },
    "activation": {
        "Relu": F.relu,
        "LeakyRelu": F.leaky_relu,
        "Elu": F.elu,
        "Sigmoid": torch.sigmoid,
        "Tanh": torch.tanh,
        "Silu": F.silu,
        "Mish": F.mish,
        "HardSwish": F.hardswish,
        "Softplus": F.softplus,
        "LogSigmoid": F.logsigmoid,
        "Gelu": lambda x, approximate=False: F.gelu(x, approximate="tanh" if approximate else "none"),
    },
    "unary": {"Sin": torch.sin, "Cos": torch.cos, "Tan": torch.tan, "Exp": torch.exp, "Log": torch.log},
}


def to_torch(array: np.ndarray) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array.copy())


def to_numpy(tensor: Any) -> np.ndarray:
    tensor = tensor.detach()
    return tensor.float().numpy().astype("bfloat16") if tensor.dtype is torch.bfloat16 else tensor.numpy()


def judged(call: Any, function: Callable[..., Any]) -> Iterator[tuple[Any, np.ndarray]]:
    """What is expected of the first result, or of each gradient, with what PyTorch gives."""
    case = call.case
    inputs = [to_torch(array).requires_grad_(at in case.wrt) for at, array in enumerate(case.inputs)]
    result = call.sample.call(function, inputs)
    if not case.wrt:
        yield call.outputs[0], to_numpy(result)
        return
    gradients = torch.autograd.grad(result, [inputs[at] for at in case.wrt], to_torch(case.cotangents[0]))
    yield from ((call.gradients[at], to_numpy(found)) for at, found in zip(case.wrt, gradients))


def main(wanted: list[str]) -> int:
    bootstrap.load_paddle()
    from op_test_base.core.call import Form
    from op_test_base.oracle.compare import Difference
    from op_test_base.sources.declared.description import Check
    from op_test_base.sources.declared.plan import Plan

    known = tomli.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    counts: Counter[str] = Counter()
    tests = [
        (getattr(importlib.import_module(f"npu_tests.test_{file}"), f"Test{name}"), function, check, dtype)
        for file, functions in OPERATORS.items()
        for name, function in functions.items()
        if not wanted or f"Test{name}" in wanted
        for check in (Check.OUTPUT, Check.GRAD)
        for dtype in DTYPES
    ]
    for test_class, function, check, dtype in tests:
        for call in Plan(test_class, check, dtype).calls():
            if call.form not in (Form.PLAIN, Form.EXTREME_UPSTREAM):
                continue
            try:
                for expected, got in judged(call, function):
                    expected.judge(got)
                counts["agree"] += 1
            except Inexpressible:
                counts["cannot be put to PyTorch"] += 1
            except Difference as difference:
                where = f"{test_class.__name__} {check} {dtype} {call.description}"
                causes = [
                    name
                    for name, entry in known.items()
                    if any(fnmatchcase(where, glob) for glob in entry["calls"])
                ]
                counts[f"differ, as {causes[0]} explains" if causes else "differ, unexplained"] += 1
                if not causes:
                    print(where, difference, flush=True)
    print(*(f"{count:6} calls {verdict}" for verdict, count in sorted(counts.items())), sep="\n")
    return 1 if counts["differ, unexplained"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
