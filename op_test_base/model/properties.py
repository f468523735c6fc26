"""Operators that have no reference, and what must hold of their results all the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import signatures
from op_test_base.capture.invocation import Invocation
from op_test_base.core.outcome import Outcome
from op_test_base.core.vocabulary import Kind
from op_test_base.engine import outcomes
from op_test_base.model.random_draws import Unjudgeable
from op_test_base.oracle.accuracy import Accuracy
from op_test_base.oracle.compare import Expected
from op_test_base.oracle.judge import Failure, compare

Arrays = Sequence[Any]


def kept(before: Arrays, after: Arrays) -> Outcome:
    """The tensors were only moved. Raises Failure."""
    errors = [
        compare(Expected(old.shape, old.dtype, dtypes.widen(old)), new, f"input {at}, once it was moved,")
        for at, (old, new) in enumerate(zip(before, after))
    ]
    return outcomes.passed(sum(each.size for each in before), errors)


def _joined(invocation: Invocation, inputs: Arrays, outputs: Arrays) -> Outcome:
    """Of `coalesce_tensor`."""
    if not signatures.named(invocation.op, invocation.args, invocation.kwargs).get("copy_data"):
        raise Unjudgeable("its result has no defined values")
    return kept(inputs, outputs)


def _factors(_: Invocation, inputs: Arrays, outputs: Arrays) -> Outcome:
    """Of `qr`. Raises Failure."""
    x, q, r = (None if each is None else dtypes.widen(each) for each in (inputs[0], *outputs))
    assert x is not None
    if r is None or np.tril(r, -1).any():
        raise Failure(Kind.INVALID, "is not a valid result: R is not upper triangular", True)
    if q is None or not q.size:
        pairs = {"R'R": (_gram(x), _gram(r))}
    else:
        pairs = {"QR": (x, q @ r), "Q'Q": (np.broadcast_to(np.eye(q.shape[-1]), _gram(q).shape), _gram(q))}
    dtype = inputs[0].dtype
    rule = Accuracy(["qr"], dtype.name).rule(dtype)
    rule = rule.loosened(
        rule.allowed * np.sqrt(max(x.shape[-2:]))
    )  # each element has been through so many reflections
    errors = [
        compare(Expected(right.shape, dtype, right, rule), dtypes.narrow(got, dtype), name, is_forward=True)
        for name, (right, got) in pairs.items()
    ]
    return outcomes.passed(r.size, errors)


def _gram(matrix: np.ndarray) -> np.ndarray:
    return matrix.conj().swapaxes(-1, -2) @ matrix


OF_OUTPUTS: dict[str, Callable[[Invocation, Arrays, Arrays], Outcome]] = {
    "coalesce_tensor": _joined,
    "qr": _factors,
}
