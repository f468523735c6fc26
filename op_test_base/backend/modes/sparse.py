"""Operators on sparse tensors, in such a way that the dispatch trace can name their kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from op_test_base.backend import internals, trace
from op_test_base.core.launches import SPARSE_NOTE

import paddle


@dataclass(frozen=True)
class sparse_op:
    """An `api` for dygraph: `sparse_op("cast")` runs `cast_coo` or `cast_csr`, as its operands decide.

    Paddle logs the operator, the device and the dtype of its choice. This adds the operands' format.
    """

    name: str

    @property
    def __name__(self) -> str:
        return f"sparse_{self.name}"

    def __call__(self, *args: Any) -> Any:
        is_csr = any(isinstance(each, paddle.Tensor) and each.is_sparse_csr() for each in args)
        trace.note(SPARSE_NOTE + ("csr" if is_csr else "coo"))
        return getattr(internals.registry.operator_table(), self.__name__)(*args)
