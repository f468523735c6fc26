"""The check methods of a classic test. docs/migrating.md lists their keywords."""

from __future__ import annotations

import contextlib
import importlib
import random
import unittest
import zlib
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.checks.gradient import NoGradient
from op_test_base.classic.call import Call, as_array, likely_kernels, positions
from op_test_base.classic.examiner import CallExaminer
from op_test_base.classic.expected import Outputs
from op_test_base.classic.gradients import GradientCheck
from op_test_base.classic.program import FIXED, Backward
from op_test_base.device import CPUPlace, cpu, current
from op_test_base.device.tensors import to_paddle
from op_test_base.engine.trial import Trial
from op_test_base.records import settings
from op_test_base.records.evidence import Evidence

import paddle

__unittest = __tracebackhide__ = True

_DEFAULT_RELATIVE = 0.005
_FLOAT64_RELATIVE = 1e-7
# They choose among checks of Paddle's compiler and CPU back ends, which say nothing about a plugin.
_IGNORED_KEYWORDS = frozenset(
    {
        "check_auto_parallel",
        "check_cinn",
        "check_dygraph",
        "check_eager",
        "check_new_ir",
        "check_pir",
        "check_pir_onednn",
        "check_prim",
        "check_prim_pir",
        "check_symbol_infer",
        "inplace_atol",
        "only_check_prim",
    }
)


def seed_everything(name: str) -> int:
    """Seed the global generators from a test's name, so that order and workers change nothing."""
    seed = zlib.crc32(f"{settings.seed()} {name}".encode())
    np.random.seed(seed)
    random.seed(seed)
    paddle.seed(seed)
    return seed


class ClassicChecks(unittest.TestCase):
    """Set `op_type`, `inputs`, `attrs` and `outputs` in `setUp`, and call a `check_` method in each test."""

    _rerun_command: Callable[[], str]
    _classic_seed = 0
    _has_scalars = True  # files of the fluid era write the shape [1] where Paddle now has []
    _kernels_are_guessed = False

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence()

    def _callSetUp(self) -> None:
        is_classic = not hasattr(getattr(self, self._testMethodName), "subject")
        if is_classic:
            self._seed()
        super()._callSetUp()  # type: ignore[misc]
        if is_classic and not self.evidence.kernels:
            # If the process dies, this is all that the report knows of the test's kernels.
            self.evidence.kernels, self._kernels_are_guessed = list(self._likely_kernels()), True

    def _seed(self) -> None:
        module = type(self).__module__.rpartition(".")[2]
        self._classic_seed = seed_everything(f"{module}.{type(self).__name__}.{self._testMethodName}")

    def _likely_kernels(self) -> tuple[str, ...]:
        op_type = getattr(self, "op_type", None)
        return likely_kernels(op_type, "grad" in self._testMethodName) if isinstance(op_type, str) else ()

    @classmethod
    def _probe_classic(cls, method_name: str) -> tuple[str, ...]:
        test = cls(method_name)
        test._seed()
        test.setUp()
        try:
            return test._likely_kernels()
        finally:
            test.tearDown()
            test.doCleanups()

    def _get_places(self) -> list[Any]:
        return [current().place]

    def check_output(self, atol: float = 1e-5, rtol: float = 1e-5, *args: Any, **keywords: Any) -> None:
        for place in self._get_places():
            self.check_output_with_place(place, atol, rtol, *args, **keywords)

    def check_output_with_place(
        self,
        place: Any,
        atol: float = 0,
        rtol: float = 0,
        no_check_set: Collection[str] | None = None,
        equal_nan: bool = False,
        check_dygraph: bool = True,
        **ignored: Any,
    ) -> None:
        """Compare each of `self.outputs` in value, shape, dtype and LoD."""
        _refuse_unknown(ignored)
        examiner = self._examiner(place)
        call, unchecked = examiner.call, no_check_set or ()
        wanted = [
            position
            for position, tensor in enumerate(call.outputs)
            if tensor.slot not in unchecked and tensor.name not in unchecked
        ]
        if not wanted:
            self.skipTest(f"self.outputs names no output of {call.op_type} that is to be checked")
        results = examiner.run_program(wanted)
        outputs = Outputs(call, examiner.device, atol, rtol, self._has_scalars)
        expected = [outputs.expected(at) if at in wanted else None for at in range(len(call.outputs))]
        self._through_python_api(examiner, examiner.judge(results, expected))
        examiner.ledger.note_relaxed(outputs.relaxed)

    def calc_output(self, place: Any) -> list[np.ndarray]:
        """The outputs in the order of `self.outputs`, for the test to judge."""
        return self._raw_outputs(self._examiner(place))

    def check_output_customized(
        self, checker: Callable[[list[np.ndarray]], object], custom_place: Any = None, **ignored: Any
    ) -> None:
        for place in [custom_place] if custom_place else self._get_places():
            self.check_output_with_place_customized(checker, place, **ignored)

    def check_output_with_place_customized(
        self, checker: Callable[[list[np.ndarray]], object], place: Any, **ignored: Any
    ) -> None:
        """`checker` gets the outputs, shortest first, and asserts."""
        _refuse_unknown(ignored)
        examiner = self._examiner(place)
        outputs = sorted(self._raw_outputs(examiner), key=lambda array: array.shape[:1])
        try:
            checker(outputs)
        except AssertionError as error:
            examiner.ledger.fail(f"is not a valid result: {str(error).strip()}", FIXED, str(examiner.call))

    def check_grad(self, *args: Any, **keywords: Any) -> None:
        for place in self._get_places():
            self.check_grad_with_place(place, *args, **keywords)

    def check_grad_with_place(
        self,
        place: Any,
        inputs_to_check: Collection[str],
        output_names: str | Sequence[str],
        no_grad_set: Collection[str] | None = None,
        numeric_grad_delta: float | None = None,
        in_place: bool = False,
        max_relative_error: float = _DEFAULT_RELATIVE,
        user_defined_grads: Sequence[Any] | None = None,
        user_defined_grad_outputs: Any = None,
        check_dygraph: bool = True,
        *,
        numeric_place: Any = None,
        atol: float = 1e-5,
        **ignored: Any,
    ) -> None:
        """Check the gradients of these inputs under a random upstream gradient of these outputs."""
        _refuse_unknown(ignored)
        examiner = self._examiner(place)
        call = examiner.call
        check, wrt = _gradient_check(examiner, inputs_to_check, output_names, no_grad_set)
        has_stated = user_defined_grads is not None and len(user_defined_grads) > 0
        if user_defined_grads is not None and has_stated:
            backward = check.from_upstream(_upstream(user_defined_grad_outputs))
            stated = list(map(as_array, user_defined_grads))
            trial, is_confirmed = check.against_stated(backward, stated, max_relative_error, atol)
            if not is_confirmed:
                return self._through_python_api(examiner, trial, backward)
        if not all(dtypes.is_inexact(call.arrays[position].dtype) for position in wrt):
            self.skipTest("the gradient of an integer input can be checked only with user_defined_grads")
        is_double = all(call.arrays[position].dtype == np.float64 for position in wrt)
        if is_double and max_relative_error == _DEFAULT_RELATIVE and not _has_coarse_float64(call.op_type):
            max_relative_error = _FLOAT64_RELATIVE
        try:
            trial, backward = check.by_two_links(
                max_relative_error, np.random.default_rng(self._classic_seed)
            )
        except NoGradient as doubt:
            if not has_stated:
                self.skipTest(str(doubt))
            examiner.ledger.note_relaxed([f"no random upstream gradient: {doubt}"])
        self._through_python_api(examiner, trial, backward)

    def _get_gradient(
        self,
        input_to_check: Collection[str],
        place: Any,
        output_names: str | Sequence[str],
        no_grad_set: Collection[str] | None,
        user_defined_grad_outputs: Any = None,
        **ignored: Any,
    ) -> list[Any]:
        """The gradients of the mean of the outputs, for the test to judge."""
        check, _ = _gradient_check(self._examiner(place), input_to_check, output_names, no_grad_set)
        seen = check.observe(check.from_upstream(_upstream(user_defined_grad_outputs)), False)[FIXED]
        return [None if array is None else to_paddle(array) for array in seen.gradients.values()]

    def _examiner(self, place: Any) -> CallExaminer:
        """Any place but the CPU's means the chosen device, on the card that this process was given."""
        device, evidence = current(), self.evidence
        if self._kernels_are_guessed:
            evidence.kernels, self._kernels_are_guessed = [], False
        if isinstance(place, CPUPlace) and not device.is_cpu:
            self.addCleanup(self._require_device_check)
            device, evidence = cpu(), Evidence()
        return CallExaminer(Call.of(self), device, evidence, self._rerun_command())

    def _require_device_check(self) -> None:
        if not self.evidence.samples:
            self.skipTest(f"it checks only CPUPlace, which says nothing about {current().name}")

    @staticmethod
    def _raw_outputs(examiner: CallExaminer) -> list[np.ndarray]:
        seen = examiner.run_program(range(len(examiner.call.outputs)), with_free=False)[FIXED]
        return [np.empty(0) if array is None else to_paddle(array) for array in seen.outputs]

    def _through_python_api(
        self, examiner: CallExaminer, trial: Trial, backward: Backward | None = None
    ) -> None:
        api = getattr(self, "python_api", None)
        if callable(api) and not any(tensor.lod for tensor in examiner.call.inputs):
            examiner.judge_python_api(trial, api, getattr(self, "python_out_sig", None), backward)


def _gradient_check(
    examiner: CallExaminer,
    inputs: Collection[str],
    outputs: str | Sequence[str],
    without: Collection[str] | None,
) -> tuple[GradientCheck, list[int]]:
    call = examiner.call
    # A set has no order of its own, and must not take one from the hash seed.
    wrt = positions(call.inputs, sorted(inputs) if isinstance(inputs, set) else inputs, "inputs")
    names = {without} if isinstance(without, str) else set(without or ())
    unasked = {tensor.name for at, tensor in enumerate(call.inputs) if tensor.name in names and at not in wrt}
    return GradientCheck(examiner, wrt, positions(call.outputs, outputs, "outputs"), unasked), wrt


def _upstream(given: Any) -> list[np.ndarray] | None:
    return None if given is None else list(map(as_array, given if isinstance(given, list) else [given]))


def _refuse_unknown(keywords: Collection[str]) -> None:
    if unknown := sorted(set(keywords) - _IGNORED_KEYWORDS):
        raise TypeError(f"a check got the unknown keyword {unknown[0]!r}")


def _has_coarse_float64(op_type: str) -> bool:
    """Whether the suite's white list, if it has one, excuses this operator's float64 gradient."""
    for package in ("white_list", "tests.white_list"):
        with contextlib.suppress(ImportError, AttributeError):
            lists = importlib.import_module(f"{package}.op_threshold_white_list")
            if op_type in lists.NEED_FIX_FP64_CHECK_GRAD_THRESHOLD_OP_LIST:
                return True
    return False
