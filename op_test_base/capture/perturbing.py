"""Run the first step of a model on the CPU as a right device might: with every result rounded otherwise."""

from __future__ import annotations

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import cpu, signatures
from op_test_base.backend.tensors import overwrite, to_host
from op_test_base.capture.invocation import dtype_name
from op_test_base.capture.watcher import ModelCall, Watcher
from op_test_base.operators import facts
from op_test_base.oracle.accuracy import Accuracy


class Perturber(Watcher):
    """Each element moves, up or down by chance, by half of what one call is allowed."""

    def __init__(self, seed: int) -> None:
        super().__init__(cpu(), most_steps=1, is_outlined=True)
        self._rng = np.random.default_rng(seed)

    def forward(self, made: ModelCall) -> None:
        self.run(made, is_traced=False)
        if not made.tensors or (stem := signatures.stem(made.invocation.op)) in facts.NO_ARITHMETIC:
            return
        given = (
            set()
            if signatures.is_in_place(made.invocation.op)
            else {each.data_ptr() for each in made.tensors}
        )
        for output in made.outputs:
            if output is None or output.data_ptr() in given or dtype_name(output.dtype) not in dtypes.FLOATS:
                continue
            values = dtypes.widen(array := to_host(output))
            if (values != np.round(values)).any():  # whole numbers are masks, counts and indices
                rule = Accuracy([stem], array.dtype.name).rule(array.dtype)
                signs = self._rng.integers(0, 2, array.shape, np.int8) - 0.5
                overwrite(output, dtypes.narrow(values * (1 + signs * rule.allowed * rule.eps), array.dtype))
