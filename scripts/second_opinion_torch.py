"""Run the samples that second_opinion.py has written, on any device, with only PyTorch and NumPy.

python second_opinion_torch.py samples.zip results.zip --device cuda
"""

from __future__ import annotations

import argparse
import io
import json
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

INDEX = "index.json"  # of an archive; each other member is an array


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


def cross_entropy(
    x: Any, label: Any, axis: int = -1, soft: bool = False, use_softmax: bool = True, ignore_index: int = -100
) -> Any:
    if not use_softmax:
        raise Inexpressible
    rows, target = (each.movedim(axis, -1).unsqueeze(0).flatten(0, -2) for each in (x, label))
    target, ignored = (target, -100) if soft else (target[:, 0].long(), ignore_index)
    loss = F.cross_entropy(rows, target, reduction="none", ignore_index=ignored)
    return loss.reshape(*x.movedim(axis, -1).shape[:-1], 1).movedim(-1, axis)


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
        "Mish": lambda x, threshold=None: F.mish(x),
        "HardSwish": F.hardswish,
        "Softplus": F.softplus,
        "LogSigmoid": F.logsigmoid,
        "Gelu": lambda x, approximate=False: F.gelu(x, approximate="tanh" if approximate else "none"),
    },
    "unary": {"Sin": torch.sin, "Cos": torch.cos, "Tan": torch.tan, "Exp": torch.exp, "Log": torch.log},
}


def store(archive: zipfile.ZipFile, array: np.ndarray, dtype: str) -> dict[str, str]:
    """Gives its entry for the index. NumPy has no bfloat16, so that travels as its bits."""
    name, content = f"{len(archive.filelist)}.npy", io.BytesIO()
    np.save(content, array.view(np.int16) if dtype == "bfloat16" else array, allow_pickle=False)
    archive.writestr(name, content.getvalue())
    return {"array": name, "dtype": dtype}


def load(archive: zipfile.ZipFile, entry: dict[str, str]) -> np.ndarray:
    return np.load(io.BytesIO(archive.read(entry["array"])), allow_pickle=False)


def index_of(archive: zipfile.ZipFile, key: str) -> dict[str, Any]:
    index = json.loads(archive.read(INDEX)) if INDEX in archive.namelist() else {}
    if key not in index:
        raise ValueError(f"{archive.filename} holds no {key}")
    return index


def filled(value: Any, inputs: Sequence[Any]) -> Any:
    """An argument, with a tensor for each {"input": position}."""
    if isinstance(value, list):
        return [filled(item, inputs) for item in value]
    return inputs[value["input"]] if isinstance(value, dict) else value


def evaluate(sample: dict[str, Any], tensor: Callable[[dict[str, str]], Any]) -> Sequence[Any]:
    """The first result, or each gradient."""
    wrt = sample["wrt"]
    inputs = [tensor(entry).requires_grad_(at in wrt) for at, entry in enumerate(sample["inputs"])]
    keywords = {key: filled(value, inputs) for key, value in sample["kwargs"].items()}
    result = OPERATORS[sample["file"]][sample["name"]](*filled(sample["args"], inputs), **keywords)
    return (
        torch.autograd.grad(result, [inputs[at] for at in wrt], tensor(sample["upstream"]))
        if wrt
        else [result]
    )


def available(name: str) -> Any:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"PyTorch cannot use the device {name}: {error}") from None


def run(samples_file: Path, results_file: Path, device_name: str) -> None:
    device = available(device_name)
    # By default a GPU cuts float32 factors short, and adds partial products in half precision.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    with zipfile.ZipFile(samples_file) as samples:
        index, results = index_of(samples, "samples"), []

        def tensor(entry: dict[str, str]) -> Any:
            return torch.from_numpy(load(samples, entry)).view(getattr(torch, entry["dtype"])).to(device)

        with zipfile.ZipFile(results_file, "x") as archive:

            def stored(found: Any) -> dict[str, str]:
                dtype, found = str(found.dtype).removeprefix("torch."), found.detach().cpu()
                return store(
                    archive, (found.view(torch.int16) if dtype == "bfloat16" else found).numpy(), dtype
                )

            for sample in index["samples"]:
                result: dict[str, Any] = {"digest": sample["digest"]}
                try:
                    result["tensors"] = list(map(stored, evaluate(sample, tensor)))
                except Inexpressible:
                    result["inexpressible"] = True
                except (RuntimeError, TypeError, ValueError, IndexError) as error:
                    result["error"] = str(error).partition("\n")[0]
                results.append(result)
            name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
            about = {"selection": index["selection"], "device": f"PyTorch {torch.__version__} on {name}"}
            archive.writestr(INDEX, json.dumps({**about, "results": results}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("samples", type=Path)
    parser.add_argument("results", type=Path, help="a new file")
    parser.add_argument("--device", default="cpu", help="as PyTorch names it, such as cuda:0")
    given = parser.parse_args()
    try:
        run(given.samples, given.results, given.device)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
