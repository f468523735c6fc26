"""The attributes with which a class declares an operator. docs/writing-tests.md describes each."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from op_test_base.backend import current
from op_test_base.core.errors import did_you_mean
from op_test_base.core.sample import Argument, Sample, Tolerance
from op_test_base.core.subject import Subject
from op_test_base.core.vocabulary import Word
from op_test_base.dtypes import ALL
from op_test_base.sampling import stretch
from op_test_base.sampling.make import Make
from op_test_base.sources.device_test_case import DeviceTestCase

_SECOND_ORDER = ("_double_grad", "_grad_grad")


class Check(Word):
    OUTPUT = "output"
    IN_PLACE = "inplace"
    GRAD = "grad"
    SECOND_GRAD = "second_grad"

    @property
    def is_gradient(self) -> bool:
        return self in (Check.GRAD, Check.SECOND_GRAD)


class Declared(DeviceTestCase):
    api: ClassVar[Any] = None
    kernels: ClassVar[Sequence[str]] = ()
    reference: ClassVar[Any] = None  # (*args, **kwargs) -> arrays, from float64 inputs
    dtypes: ClassVar[Sequence[Any]] = ()  # names; `...` stands for the registered ones
    grad_dtypes: ClassVar[Sequence[str] | None] = None
    except_dtypes: ClassVar[Mapping[str, Sequence[str]]] = {}  # by check, or under "all"
    modes: ClassVar[Sequence[str]] = ("dygraph", "static", "dynamic")
    second_order: ClassVar[bool] = False
    exact: ClassVar[bool] = False
    tolerance: ClassVar[Tolerance | None] = None
    inplace_api: ClassVar[Any] = None
    updates: ClassVar[Sequence[Argument]] = ()
    differentiable: ClassVar[Sequence[Argument] | None] = None
    differentiable_outputs: ClassVar[Sequence[int] | None] = None
    reference_grad: ClassVar[Any] = None  # (upstream, *args, **kwargs) -> a gradient for each array
    verify: ClassVar[Any] = None  # (self, outputs, *args, **kwargs); asserts
    random_sample: ClassVar[Any] = None  # (self, make) -> Sample; with named choices, the argument space
    invalid_samples: ClassVar[Any] = None  # (self, make) -> Samples
    bad_index_samples: ClassVar[Any] = None  # (self, make) -> Samples with an index out of range
    shares_operands: ClassVar[bool] = False  # also call it with one tensor as two operands
    axes: ClassVar[str] = ""  # of the arrays of a sample, such as "mk kn"
    passes: ClassVar[Sequence[str]] = ()  # they must rewrite `api` so that `kernels` run
    weights: ClassVar[Sequence[Argument]] = ()

    def samples(self, make: Make) -> Iterable[Sample]:
        return ()

    def real_size_samples(self, make: Make) -> Iterable[Sample]:
        if self.axes and make.named is None:
            make.named = list(self.samples(make))
        return stretch.of_samples(make, make.named or (), self.axes)

    def stretched(self, make: Make, sample: Sample, axes: str) -> Iterable[Sample]:
        """The sample with each of its axes long in turn."""
        return stretch.of_samples(make, [sample], axes)


def function_of(test: Declared, name: str) -> Any:
    """A class attribute that may be a plain function (`api = paddle.abs`) or a method."""
    function = next(vars(owner)[name] for owner in (test, *type(test).__mro__) if name in vars(owner))
    is_method = inspect.isfunction(function) and function.__code__.co_varnames[:1] == ("self",)
    return getattr(test, name) if is_method or isinstance(function, staticmethod) else function


def kernels_of(test_class: type[Declared], check: Check) -> tuple[str, ...]:
    """The declared kernels that a kind of check puts under test."""
    declared = tuple(test_class.kernels)
    second = tuple(kernel for kernel in declared if kernel.endswith(_SECOND_ORDER))
    first = tuple(kernel for kernel in declared if kernel.endswith("_grad") and kernel not in second)
    forward = tuple(kernel for kernel in declared if kernel not in first + second)
    if not forward:  # a gradient kernel that `api` calls directly
        forward, first, second = declared, (), ()
    if test_class.second_order and not second:  # Paddle composes it of first-order kernels
        second = first
    return {Check.GRAD: first, Check.SECOND_GRAD: second}.get(check, forward)


def tested_dtypes(test_class: type[Declared], check: Check) -> list[str]:
    return [name for name in ALL if getattr(test_class, f"test_{check}_{name}", None)]


def has_real_size_samples(test_class: type[Declared]) -> bool:
    return bool(test_class.axes) or test_class.real_size_samples is not Declared.real_size_samples


def subject_of(test_class: type[Declared], check: Check, dtype: str) -> Subject:
    return Subject(kernels_of(test_class, check), dtype, forward=forward_kernels(test_class, check))


def misspelling(test_class: type[Declared], name: str) -> str:
    """The end of a sentence, if the class has an attribute that looks like this one."""
    own = [
        key
        for base in test_class.__mro__
        if not base.__module__.startswith(("op_test_base", "unittest"))
        for key in vars(base)
    ]
    close = [key for key in own if not hasattr(Declared, key) and did_you_mean(key, [name], cutoff=0.75)]
    return f"; it has `{close[0]}`: did you mean `{name}`?" if close else ""


def has_custom_operator(test_class: type[Declared]) -> bool:
    """Paddle's CPU cannot run one, and if it could, it would be no second opinion."""
    return not test_class.passes and any(map(current().is_custom, test_class.kernels))


def forward_kernels(test_class: type[Declared], check: Check) -> tuple[str, ...]:
    """Those that a check runs on the way to the ones under test."""
    return kernels_of(test_class, Check.OUTPUT) if check.is_gradient else ()
