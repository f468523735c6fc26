"""Call an operator on tensors with wide margins, which show a stray read or write and keep it harmless."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend.errors import Caught
from op_test_base.backend.modes.guards import stride_kernels
from op_test_base.backend.tensors import to_device, to_host
from op_test_base.core.call import Case

import paddle

_FILLER = -24576.0  # every float type holds it, and no sample should
_MARGIN = 2  # on each side, in sizes of the tensor


class WithMargins:
    """Run its `case` eagerly, and then read `strays`. Its error is kept, so that memory is still checked."""

    def __init__(self, case: Case, place: Any, has_views: bool) -> None:
        self._given, self._place = case, place
        self._wide = [at for at, x in enumerate(case.inputs) if has_views and dtypes.is_inexact(x.dtype)]
        inputs = [_with_margins(x) if at in self._wide else x for at, x in enumerate(case.inputs)]
        self.case = replace(case, function=self._call, inputs=inputs, wrt=(), cotangents=())
        self.error: Exception | None = None
        self.strays: list[str] = []

    def _call(self, buffers: Sequence[Any]) -> list[Any]:
        case, tensors, results = self._given, list(buffers), []
        with stride_kernels(True):
            for at in self._wide:
                x = np.ascontiguousarray(case.inputs[at])
                strides = [stride // x.itemsize for stride in x.strides]
                tensors[at] = paddle.as_strided(buffers[at], x.shape, strides, _MARGIN * x.nbytes).detach()
        with Caught() as caught:
            results = _results(case, tensors, self._place)
        self.error = caught.error
        for at in self._wide:
            held, size = to_host(buffers[at]), case.inputs[at].size
            if (np.delete(held, np.s_[_MARGIN * size : -_MARGIN * size]) != _FILLER).any():
                self.strays.append(f"wrote outside input {case.names[at]}")
        if any((np.abs(result) == -_FILLER).any() for result in results):
            self.strays.append("read outside an input, and returned what lies there")
        return []


def _results(case: Case, tensors: list[Any], place: Any) -> list[np.ndarray]:
    """They are read at once, since a card may report an error only then."""
    for at in case.wrt:
        tensors[at].stop_gradient = False
    first = case.function(tensors)[0]
    results = [to_host(first)]
    if case.wrt:
        upstream = to_device(np.ones_like(results[0]), place)
        gradients = paddle.grad(first, [tensors[at] for at in case.wrt], upstream, allow_unused=True)
        results += [to_host(each) for each in gradients if each is not None]
    return results


def _with_margins(array: np.ndarray) -> np.ndarray:
    margin = np.full(_MARGIN * array.size, _FILLER, array.dtype)
    return np.concatenate([margin, array.ravel(), margin])
