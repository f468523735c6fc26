"""The operators that a capture may name, and their parameters as Paddle's headers declare them."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from op_test_base.backend import internals
from op_test_base.operators import facts

import paddle

# The methods of a tensor that launch kernels without going through an operator's function.
METHODS = {
    "Tensor.clone": "assign",
    "Tensor.contiguous": "contiguous",
    "Tensor.__getitem__": "slice",
    "Tensor.__setitem__": "set_value",
    **{
        f"Tensor.__{side}{method}__": kernel
        for method, kernel in {
            "add": "add",
            "sub": "subtract",
            "mul": "multiply",
            "div": "divide",
            "truediv": "divide",
            "floordiv": "floor_divide",
            "mod": "remainder",
            "pow": "pow",
            "matmul": "matmul",
        }.items()
        for side in ("", "r")
    },
    "Tensor.__lt__": "less_than",
    "Tensor.__le__": "less_equal",
    "Tensor.__gt__": "greater_than",
    "Tensor.__ge__": "greater_equal",
    "Tensor.__eq__": "equal",
    "Tensor.__ne__": "not_equal",
}
SETITEM, CONTIGUOUS = "Tensor.__setitem__", "Tensor.contiguous"
_RATES = ("p", "dropout", "dropout_prob", "dropout_rate", "upper")
_ATTRIBUTE_TYPE = re.compile(r"IntArray|Scalar|^(const std::vector<)?(int|float|bool|double)")
_ATTRIBUTE_NAME = re.compile(
    r"(\w+_)?(shape|size|sizes|offsets?|repeats|num|lod|seqlens\w*)(_tensor)?|start|stop|end|step|number|scale_tensor"
)


def stem(op: str) -> str:
    """The likely name of its kernel."""
    return METHODS.get(op) or op.rstrip("_")


def refusal(op: str) -> str | None:
    """Why a call of it is not replayed, if it is not."""
    if op not in METHODS and op not in internals.registry.operator_names():
        return f"it is no operator of Paddle {paddle.__version__}"
    return next((reason for reason, names in facts.NOT_REPLAYED.items() if stem(op) in names), None)


def function(op: str) -> Callable[..., Any]:
    if reason := refusal(op):
        raise ValueError(f"{op} cannot be replayed: {reason}")
    if op in METHODS:
        return lambda tensor, *args: getattr(tensor, op.removeprefix("Tensor."))(*args)
    return getattr(internals.registry.operator_table(), op)


def parameters(op: str) -> dict[str, str]:
    """The C++ type of each parameter by its name, in order, as far as Paddle's headers say."""
    return _parameters(op) or _parameters(op.rstrip("_")) or _parameters(f"{op}_")


@cache
def defaults(op: str) -> dict[str, Any]:
    """Those that are plain values. An optional tensor is None."""
    found: dict[str, Any] = {name: None for name, kind in parameters(op).items() if "optional" in kind}
    for name, text in re.findall(r'(\w+) = (\{[^}]*\}|"[^"]*"|[^,]+)', _declarations().get(op, "")):
        with contextlib.suppress(ValueError):
            found[name] = json.loads(re.sub(r"(?<=\d)\.?f$", "", text).replace("{", "[").replace("}", "]"))
    return found


def named(op: str, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(parameters(op), args)), **kwargs}


@cache
def attribute_positions(op: str) -> frozenset[int | str]:
    """The arguments in which a tensor stands for a shape or an attribute: only its own values are valid."""
    return frozenset(
        key
        for position, (name, kind) in enumerate(parameters(op).items())
        if _ATTRIBUTE_TYPE.search(kind) or _ATTRIBUTE_NAME.fullmatch(name)
        for key in (position, name)
    )


@cache
def data_positions(op: str) -> frozenset[int | str]:
    """The arguments in which a list of numbers is the model's data, as a tensor is."""
    if op in ("Tensor.__getitem__", SETITEM):
        return frozenset({1, 2})
    names = list(parameters(op))
    return frozenset({names.index("values"), "values"} if "values" in names else ())


def is_random(op: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if (always := _randomness(op)) is not None:
        return always
    given = named(op, args, kwargs)
    if given.get("num_layers") == 1:  # dropout comes only between layers
        return False
    return not given.get("is_test") and any(given.get(name) not in (None, 0) for name in _RATES)


def is_in_place(op: str) -> bool:
    return op == SETITEM or (op.endswith("_") and op not in METHODS)


def without_chance(op: str, args: list[Any]) -> list[Any] | None:
    """The arguments with a rate of dropout of 0, if the operator has one."""
    names = list(parameters(op))
    changed = [0.0 if name in _RATES else value for name, value in zip(names, args)] + args[len(names) :]
    return None if is_random(op, changed, {}) else changed


def is_update(op: str) -> bool:
    """An optimizer's step, or a part of loss scaling."""
    return "learning_rate" in parameters(op) or stem(op) in facts.LOSS_SCALING


@cache
def takes_no_list(node: str) -> bool:
    """Whether that is known of the operator behind a backward node, such as `Conv2dGradNode`."""
    name = re.sub("(Double|Triple)$", "", node.partition("GradNode")[0]).lower()
    ops = [op for op in _declarations() if op.replace("_", "") == name]
    return bool(ops) and not any("vector<Tensor>" in kind for op in ops for kind in _parameters(op).values())


@cache
def _randomness(op: str) -> bool | None:
    """None where it depends on the call."""
    if stem(op) in facts.RANDOM:
        return True
    return None if "is_test" in parameters(op) and set(_RATES) & set(parameters(op)) else False


@cache
def _parameters(op: str) -> dict[str, str]:
    found = {}
    for parameter in re.sub(r"\{[^}]*\}|\"[^\"]*\"", "", _declarations().get(op, "")).split(", "):
        if "predefined_out" in parameter or "std::tuple" in parameter:
            break
        kind, _, name = parameter.partition(" =")[0].rpartition(" ")
        found[name] = kind
    found.pop("", None)
    return found


@cache
def _declarations() -> dict[str, str]:
    folder = Path(paddle.__file__).parent / "include/paddle/phi/api/include"
    text = "".join(path.read_text("utf-8") for name in ("api.h", "fused_api.h") for path in folder.glob(name))
    return dict(re.findall(r"^PADDLE_API [^(]* (\w+)\((.*)\);$", text, re.MULTILINE))
