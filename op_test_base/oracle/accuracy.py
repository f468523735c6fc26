"""Join the derived tolerance with what the device file and the test relax."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from op_test_base import dtypes
from op_test_base.core.sample import Tolerance
from op_test_base.formats import device_file
from op_test_base.oracle.tolerance import Rule


class Accuracy:
    """The rules for one test, and the reasons for every way in which they were loosened."""

    def __init__(self, kernels: Sequence[str], dtype: str) -> None:
        self._dtype = dtype
        self._relaxations = device_file.current().relaxations(kernels, dtype)
        self.reasons = [str(relaxation) for relaxation in self._relaxations]

    def rule(
        self,
        result: np.dtype,
        exact: bool = False,
        tolerances: Sequence[Tolerance | None] = (),
        is_gradient: bool = False,
        eps: float = 0.0,
    ) -> Rule:
        """`eps` is the reference's own precision, where that is less than float64's."""
        if not dtypes.is_inexact(result):
            return Rule()
        rule = strict = Rule() if exact else Rule.of(result, np.dtype(self._dtype)).with_eps(eps)
        for relaxation in self._relaxations:
            if relaxation.mantissa_bits is not None and not exact:
                rule = rule.with_eps(2.0**-relaxation.mantissa_bits)
            if relaxation.flush_denormals:
                rule = replace(rule, smallest=float(dtypes.finfo(result).tiny)).loosened(1)
            if not exact:
                rule = rule.loosened(relaxation.units)
        for tolerance in tolerances:
            if tolerance and not exact and tolerance.applies(self._dtype, is_gradient):
                rule = rule.loosened(tolerance.units, tolerance.floor)
                reason = f"set by the test: {tolerance.reason}"
                self.reasons += [reason] * (reason not in self.reasons)
        if rule is strict:
            return rule
        # That denormals become zero is the very thing that a device file may state.
        strict = replace(strict, smallest=rule.smallest).loosened(min(rule.allowed, 1))
        return rule if rule == strict else replace(rule, strict=strict)
