"""Give a declared class its test methods: a check and a dtype each, under names that never change."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from parameterized import param, parameterized

from op_test_base import dtypes
from op_test_base.declared import bodies as generated
from op_test_base.declared import defects
from op_test_base.declared.plan import kernels_of
from op_test_base.device import internals
from op_test_base.records import settings
from op_test_base.records.evidence import Subject

if TYPE_CHECKING:
    from op_test_base.op_test import OpTest


@dataclass(frozen=True)
class _HandWritten:
    body: Callable[..., None]
    subject: Subject
    dtypes: Sequence[str]


def device_test(
    kernels: Sequence[str],
    dtypes: Sequence[str] = ("float32",),
    *,
    large: bool = False,
    seconds: float | None = None,
    quick: bool = True,
) -> Callable[[Callable[..., None]], Any]:
    """Make `def test_x(self, make)` a test of these kernels, one for each dtype: `test_x_float32`.

    It is unsupported if the device lacks one of them, and cannot pass unless each is seen to run there,
    inside `self.on_device()` or `self.observe()`. Without `quick`, the level of that name leaves it out.
    """
    dtypes = dtypes if quick or settings.level() != "quick" else ()
    return lambda body: _HandWritten(body, Subject(tuple(kernels), None, large, seconds), dtypes)


def add_tests(test_class: type[OpTest]) -> None:
    inherited = [
        name for name in dir(test_class) if getattr(getattr(test_class, name), "is_generated", False)
    ]
    for name in inherited:
        setattr(test_class, name, None)  # its parent's dtypes and kernels need not be this class's
    for name in dir(test_class):
        written = getattr(test_class, name)
        if isinstance(written, _HandWritten):
            for dtype in written.dtypes:
                subject = Subject(
                    written.subject.kernels, dtype, written.subject.large, written.subject.seconds
                )
                _add(
                    test_class, f"{name}_{dtype}", subject, generated.run_hand_written, written.body, subject
                )
    if test_class.api is not None and test_class.kernels:
        _add_declared(test_class)


def _add_declared(test_class: type[OpTest]) -> None:
    checked, is_quick = _dtypes_by_check(test_class), settings.level() == "quick"
    covered: set[tuple[str, ...]] = set()
    for check, names in checked.items():
        kernels = kernels_of(test_class, check)
        for dtype in () if is_quick and kernels in covered else names:
            _add(
                test_class,
                f"test_{check}_{dtype}",
                Subject(kernels, dtype),
                generated.run_check,
                check,
                dtype,
            )
        covered.add(kernels)
    if is_quick:
        return  # the tests below reach no further kernel
    if test_class.invalid_samples is not None:
        dtype = "float32" if "float32" in checked["output"] else checked["output"][0]
        _add(
            test_class,
            "test_invalid",
            Subject(kernels_of(test_class, "output"), dtype),
            generated.run_invalid,
            dtype,
        )
    for defect in defects.of_class(test_class):
        pairs = [
            (check, dtype)
            for check, names in checked.items()
            for dtype in names
            if defect.concerns(check, dtype)
        ]
        kernels = tuple(
            dict.fromkeys(kernel for check, _ in pairs for kernel in kernels_of(test_class, check))
        )
        if pairs:
            name = "test_paddle_defect_" + re.sub(r"\W", "_", defect.name)
            _add(test_class, name, Subject(kernels), generated.run_defect, defect, pairs)


def _dtypes_by_check(test_class: type[OpTest]) -> dict[str, Sequence[str]]:
    forward = test_class.dtypes or _registered_dtypes(kernels_of(test_class, "output"))
    if unknown := {*forward, *(test_class.grad_dtypes or ())}.difference(dtypes.ALL):
        raise TypeError(f"{test_class.__name__}: {sorted(unknown)} are not among the dtypes {dtypes.ALL}")
    backward = test_class.grad_dtypes
    if backward is None:
        backward = [dtype for dtype in forward if dtype in dtypes.FLOATS + dtypes.COMPLEX]
    checked = {
        "output": forward,
        "inplace": forward if test_class.inplace_api is not None else (),
        "grad": backward,
        "second_grad": [dtype for dtype in backward if dtype in ("float32", "float64")],
    }
    return {check: names for check, names in checked.items() if kernels_of(test_class, check)}


def _registered_dtypes(kernels: Sequence[str]) -> list[str]:
    """What the CPU or a plugin has, and the half types, which plugins add."""
    found = {
        dtype
        for kernel in kernels
        for backend, layout, dtype in internals.registered_kernels().get(kernel, ())
        if backend not in ("ONEDNN", "CUSTOM") and layout != "STRIDED"
    } or {"float32"}
    return [
        dtype for dtype in dtypes.ALL if dtype in found or (dtype in dtypes.HALVES and "float32" in found)
    ]


def _add(test_class: type, name: str, subject: Subject, body: Callable[..., None], *args: Any) -> None:
    if vars(test_class).get(name) is not None:
        return  # the class spells this test out itself
    method = parameterized.param_as_standalone_func(param(*args), body, name)
    method.__doc__, method.subject, method.is_generated = None, subject, True
    method.__dict__.pop("__wrapped__", None)  # pytest would take the body's parameters for fixtures
    setattr(test_class, name, method)
