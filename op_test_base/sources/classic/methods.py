"""The check methods of a classic test. docs/migrating.md lists their keywords."""

from __future__ import annotations

import contextlib
import importlib
import random
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import current
from op_test_base.backend.tensors import to_paddle
from op_test_base.core import settings
from op_test_base.core.call import Observation
from op_test_base.core.outcome import Outcome
from op_test_base.oracle.gradient import NoGradient
from op_test_base.sources.classic.calls import GradientCheck, OperatorCheck
from op_test_base.sources.classic.description import as_array, likely_kernels, operator_of, positions
from op_test_base.sources.classic.placed import PlacedTest
from op_test_base.sources.hand_written.assertions import AssertionWatch, asserts

import paddle

__unittest = __tracebackhide__ = True

AnyCheck = TypeVar("AnyCheck", bound=OperatorCheck)
_DEFAULT_RELATIVE = 0.005
_FLOAT64_RELATIVE = 1e-7
_POSITION_OF_ATOL = 12  # in check_grad of Paddle 3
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
        "equal_nan",
        "inplace_atol",
        "numeric_place",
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


class ClassicChecks(PlacedTest):
    """Set `op_type`, `inputs`, `attrs` and `outputs` in `setUp`, and call a `check_` method in each test."""

    _classic_seed = 0
    _has_scalars = True  # files of the fluid era write the shape [1] where Paddle now has []

    def run(self, result: Any = None) -> Any:
        if not hasattr(getattr(self, self._testMethodName), "subject"):
            self._seed()
        return super().run(result)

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
        rtol: Any = 0,
        no_check_set: Any = None,
        *switches: Any,
        **ignored: Any,
    ) -> None:
        """Compare each of `self.outputs` in value, shape, dtype and LoD. The `switches` have no effect."""
        _refuse_unknown(ignored)
        if rtol is None or isinstance(
            rtol, Collection
        ):  # Paddle 2 has no rtol, and no_check_set in its place
            rtol, no_check_set = 0, rtol
        with self._checking(place, OperatorCheck) as check:
            call, unchecked = check.operator, no_check_set or ()
            wanted = [
                at
                for at, each in enumerate(call.outputs)
                if each.slot not in unchecked and each.name not in unchecked
            ]
            if not wanted:
                self.skipTest(f"self.outputs names no output of {call.op_type} that is to be checked")
            check.outputs(wanted, atol, rtol, self._has_scalars)

    def check_inplace_output_with_place(
        self, place: Any, no_check_set: Any = None, inplace_atol: float | None = None
    ) -> None:
        """The executor reuses an input's memory wherever it may, so this is the usual check."""
        self.check_output_with_place(place, inplace_atol or 1e-5, 1e-5, no_check_set)

    def calc_output(self, place: Any) -> list[np.ndarray]:
        """The outputs in the order of `self.outputs`, for the test to judge."""
        with self._checking(place, OperatorCheck) as check:
            return self._handed_over(check, _raw(check.observe()))

    def check_output_customized(
        self,
        checker: Callable[[list[np.ndarray]], object],
        custom_place: Any = None,
        *switches: Any,
        **ignored: Any,
    ) -> None:
        for place in [custom_place] if custom_place else self._get_places():
            self.check_output_with_place_customized(checker, place, **ignored)

    def check_output_with_place_customized(
        self, checker: Callable[[list[np.ndarray]], object], place: Any, *switches: Any, **ignored: Any
    ) -> None:
        """`checker` gets the outputs, shortest first, and asserts."""
        _refuse_unknown(ignored)

        def verify(seen: Observation) -> None:
            checker(sorted(_raw(seen), key=lambda array: array.shape[:1]))

        with self._checking(place, OperatorCheck) as check:
            check.observe(verify)

    def check_grad(self, *args: Any, **keywords: Any) -> None:
        if len(args) > _POSITION_OF_ATOL:
            args, keywords["atol"] = args[:_POSITION_OF_ATOL], args[_POSITION_OF_ATOL]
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
        *later: Any,
        atol: float = 1e-5,
        **ignored: Any,
    ) -> None:
        """Check the gradients of these inputs under a random upstream gradient of these outputs.

        Paddle's versions order the `later` arguments differently. Only `atol`, the one float, matters.
        """
        _refuse_unknown(ignored)
        atol = next((value for value in later if isinstance(value, float)), atol)
        with self._checking(place, GradientCheck) as check:
            call, wrt = check.operator, _prepare(check, inputs_to_check, output_names, no_grad_set)
            stated = [] if user_defined_grads is None else list(map(as_array, user_defined_grads))
            if stated:
                upstream = check.upstream(_upstream(user_defined_grad_outputs))
                if not check.against_stated(upstream, stated, max_relative_error, atol):
                    return
            if not all(dtypes.is_inexact(call.arrays[position].dtype) for position in wrt):
                self.skipTest("the gradient of an integer input can be checked only with user_defined_grads")
            is_double = all(call.arrays[position].dtype == np.float64 for position in wrt)
            if (
                is_double
                and max_relative_error == _DEFAULT_RELATIVE
                and not _has_coarse_float64(call.op_type)
            ):
                max_relative_error = _FLOAT64_RELATIVE
            try:
                check.against_the_cpu(max_relative_error, np.random.default_rng(self._classic_seed))
            except NoGradient as doubt:
                if not stated:
                    self.skipTest(str(doubt))
                check.checker.add(Outcome.of_loss(f"no random upstream gradient: {doubt}"))

    def _get_gradient(
        self,
        input_to_check: Collection[str],
        place: Any,
        output_names: str | Sequence[str],
        no_grad_set: Collection[str] | None,
        user_defined_grad_outputs: Any = None,
        *switches: Any,
        **ignored: Any,
    ) -> list[Any]:
        """The gradients of the mean of the outputs, for the test to judge."""
        with self._checking(place, GradientCheck) as check:
            _prepare(check, input_to_check, output_names, no_grad_set)
            seen = check.gradients(check.upstream(_upstream(user_defined_grad_outputs)))
            return self._handed_over(
                check, [None if array is None else to_paddle(array) for array in seen.gradients.values()]
            )

    @contextlib.contextmanager
    def _checking(self, place: Any, kind: type[AnyCheck]) -> Iterator[AnyCheck]:
        api = getattr(self, "python_api", None), getattr(self, "python_out_sig", None)
        with self._checker_on(place) as checker:
            yield kind(operator_of(self), checker, api, kind is GradientCheck)

    def _handed_over(self, check: OperatorCheck, arrays: list[Any]) -> list[Any]:
        """They count as compared once the test asserts something."""

        def count() -> None:
            check.checker.tally.result.compared += sum(array.size for array in arrays if array is not None)

        if asserts(getattr(getattr(self, self._testMethodName), "__code__", count.__code__)):
            count()
        else:
            self.addCleanup(AssertionWatch(count).stop)
        return arrays


def _prepare(
    check: GradientCheck,
    inputs: Collection[str],
    outputs: str | Sequence[str],
    without: Collection[str] | None,
) -> list[int]:
    call = check.operator
    # A set has no order of its own, and must not take one from the hash seed.
    wrt = positions(call.inputs, sorted(inputs) if isinstance(inputs, set) else inputs, "inputs")
    names = {without} if isinstance(without, str) else set(without or ())
    unasked = {tensor.name for at, tensor in enumerate(call.inputs) if tensor.name in names and at not in wrt}
    check.prepare(wrt, positions(call.outputs, outputs, "outputs"), unasked)
    return wrt


def _raw(seen: Observation) -> list[np.ndarray]:
    return [np.empty(0) if array is None else to_paddle(array) for array in seen.outputs]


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
