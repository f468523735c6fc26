"""Join the derived tolerance with what the device file and the test relax."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from op_test_base import dtypes
from op_test_base.checks.tolerance import Rule, Tolerance
from op_test_base.records import device_file


class Accuracy:
    """The rules for one test, and the reasons for every way in which they were loosened."""

    def __init__(self, kernels: Sequence[str], dtype: str) -> None:
        self._dtype = dtype
        self._relaxations = device_file.current().relaxations(kernels, dtype)
        self.reasons = [str(relaxation) for relaxation in self._relaxations]

    def rule(
        self, result: np.dtype, exact: bool, tolerances: Sequence[Tolerance | None], is_gradient: bool = False
    ) -> Rule:
        if not dtypes.is_inexact(result):
            return Rule()
        rule = Rule() if exact else Rule.of(result, np.dtype(self._dtype))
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
                self.reasons.append(f"set by the test: {tolerance.reason}")
        return rule
