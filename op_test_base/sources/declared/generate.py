"""Give a declared class its test methods: a check and a dtype each, under names that never change."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from op_test_base import dtypes
from op_test_base.backend import card, internals
from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.core import settings
from op_test_base.core.errors import did_you_mean
from op_test_base.core.subject import Subject
from op_test_base.engine import endings
from op_test_base.engine.conclusion import Unproven, unseen_kernels
from op_test_base.operators import facts
from op_test_base.sampling.make import Make
from op_test_base.sources.declared import defect_tests, defects
from op_test_base.sources.declared.bad_indices import BadIndexSource
from op_test_base.sources.declared.description import (
    Check,
    Declared,
    has_real_size_samples,
    kernels_of,
    misspelling,
    subject_of,
)
from op_test_base.sources.declared.drawing import declared_source
from op_test_base.sources.declared.plan import class_seed
from op_test_base.sources.declared.source import InvalidSource
from op_test_base.sources.hand_written.checks import HandWritten
from op_test_base.sources.source import generated_test, source_test

import paddle

__unittest = __tracebackhide__ = True

_DECLARATION = "test_declaration"
_MODES = ("dygraph", "static", "dynamic", "legacy")


@dataclass(frozen=True)
class _Written:
    body: Callable[..., None]
    subject: Subject
    dtypes: Sequence[Any]


def device_test(
    kernels: Sequence[str],
    dtypes: Sequence[Any] = ("float32",),
    *,
    large: bool = False,
    seconds: float | None = None,
    quick: bool = True,
    cards: int | None = 1,
    callbacks: Sequence[str] = (),
    needs: Sequence[str] = (),
) -> Callable[[Callable[..., None]], Any]:
    """Make `def test_x(self, make)` a test of these kernels, one for each dtype: `test_x_float32`.

    It is unsupported if the device lacks one of them, and cannot pass unless each is seen to run there,
    inside `self.on_device()` or `self.observe()`. Without `quick`, the level of that name leaves it out.
    A test of the runtime names its `callbacks`, and under `needs` the kernels that it only uses.
    With more `cards` than one, or None for all, it runs when no other test does.
    """
    dtypes = dtypes if quick or settings.level() != "quick" else ()
    subject = Subject(_names(kernels), None, large, seconds, _names(callbacks), _names(needs), cards=cards)
    return lambda body: _Written(body, subject, dtypes)


def _names(given: Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def add_tests(test_class: type[Declared]) -> None:
    for base in test_class.__mro__[1:]:
        if _DECLARATION in vars(base):  # it has a subclass, so it holds the samples of a family
            delattr(base, _DECLARATION)
    members = {name: value for base in reversed(test_class.__mro__) for name, value in vars(base).items()}
    for name, member in members.items():
        if hasattr(member, "body") and hasattr(member, "arguments"):
            setattr(test_class, name, None)  # its parent's dtypes and kernels need not be this class's
    for name, written in members.items():
        if isinstance(written, _Written):
            for dtype in _spelled_out(written.dtypes, written.subject.kernels):
                subject = replace(written.subject, dtype=dtype, ranks=getattr(test_class, "ranks", 0))
                _add(
                    test_class,
                    f"{name}_{dtype}",
                    generated_test(subject, _run_hand_written, written.body, subject),
                )
    if test_class.api is not None and test_class.kernels:
        _add_declared(test_class)
    elif not any(name.startswith("test") and member for name, member in members.items()) and (
        mistake := _mistake_in(test_class)
    ):
        _add(test_class, _DECLARATION, generated_test(Subject(_names(test_class.kernels)), _refuse, mistake))


def _mistake_in(test_class: type[Declared]) -> str:
    """Why a class that was meant to have tests has none."""
    absent = [name for name in ("api", "kernels") if not getattr(test_class, name)]
    is_complete = test_class.samples is not Declared.samples and test_class.__name__.startswith("Test")
    for name in absent:
        hint = misspelling(test_class, name)
        if (hint and (len(absent) == 1 or is_complete)) or (is_complete and len(absent) == 1):
            return f"it sets no `{name}`{hint or '.'}"
    return ""


def _add_declared(test_class: type[Declared]) -> None:
    test_class.kernels, test_class.passes = _names(test_class.kernels), _names(test_class.passes)
    for mode in set(test_class.modes).difference(_MODES):
        raise TypeError(f"{test_class.__name__}: {mode!r} is not a mode{did_you_mean(mode, _MODES)}")
    checked, is_quick = _dtypes_by_check(test_class), settings.level() == "quick"
    has_space = test_class.random_sample is not None or has_real_size_samples(test_class)
    covered: set[tuple[str, ...]] = set()
    for check, names in checked.items():
        kernels = kernels_of(test_class, check)
        for dtype in () if is_quick and kernels in covered else names:
            method = source_test(Subject(kernels, dtype, has_space=has_space), declared_source, check, dtype)
            _add(test_class, f"test_{check}_{dtype}", method)
        covered.add(kernels)
    if is_quick:
        return  # the tests below reach no further kernel
    for name, samples, source in (
        ("test_invalid", test_class.invalid_samples, InvalidSource),
        ("test_bad_indices", test_class.bad_index_samples, BadIndexSource),
    ):
        if samples is not None:
            dtype = "float32" if "float32" in checked[Check.OUTPUT] else checked[Check.OUTPUT][0]
            _add(test_class, name, source_test(subject_of(test_class, Check.OUTPUT, dtype), source, dtype))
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
        if pairs and not defect.stays:
            name = "test_paddle_defect_" + re.sub(r"\W", "_", defect.name)
            _add(test_class, name, generated_test(Subject(kernels), defect_tests.run_defect, defect, pairs))


def _dtypes_by_check(test_class: type[Declared]) -> dict[Check, Sequence[str]]:
    first, second = kernels_of(test_class, Check.GRAD), kernels_of(test_class, Check.SECOND_GRAD)
    follows_device = not test_class.dtypes or ... in test_class.dtypes
    forward = _spelled_out(test_class.dtypes or [...], kernels_of(test_class, Check.OUTPUT))
    if unknown := {*forward, *(test_class.grad_dtypes or ())}.difference(dtypes.ALL):
        raise TypeError(f"{test_class.__name__}: {sorted(unknown)} are not among the dtypes {dtypes.ALL}")
    backward = test_class.grad_dtypes
    if backward is None:
        usual = _registered_dtypes(first or second) if follows_device else dtypes.FLOATS + dtypes.COMPLEX
        backward = [dtype for dtype in forward if dtype in usual]
    twice = _registered_dtypes(second) if follows_device and second != first else ("float32", "float64")
    checked = {
        Check.OUTPUT: forward,
        Check.IN_PLACE: forward if test_class.inplace_api is not None else (),
        Check.GRAD: backward,
        Check.SECOND_GRAD: [dtype for dtype in backward if dtype in twice],
    }
    left_out = test_class.except_dtypes
    return {
        check: [name for name in names if name not in (*left_out.get("all", ()), *left_out.get(check, ()))]
        for check, names in checked.items()
        if kernels_of(test_class, check)
    }


def _spelled_out(names: Sequence[Any], kernels: Sequence[str]) -> list[str]:
    """`...` among the names stands for the registered dtypes."""
    parts = [_registered_dtypes(kernels) if name is ... else [name] for name in names]
    return list(dict.fromkeys(name for part in parts for name in part))


def _registered_dtypes(kernels: Sequence[str]) -> list[str]:
    """What the CPU or a plugin has, and the half types, which plugins add."""
    found = {
        dtype
        for kernel in kernels
        for backend, layout, dtype in internals.registry.registered_kernels().get(kernel, ())
        if backend not in ("ONEDNN", "CUSTOM") and (layout != "STRIDED" or kernel == facts.MAKES_VIEWS)
    } or {"float32"}
    return [
        dtype for dtype in dtypes.ALL if dtype in found or (dtype in dtypes.HALVES and "float32" in found)
    ]


def _add(test_class: type, name: str, method: Callable[[Any], None]) -> None:
    if vars(test_class).get(name) is None:  # else the class spells this test out itself
        method.__name__, method.__qualname__ = name, f"{test_class.__qualname__}.{name}"
        setattr(test_class, name, method)


def _run_hand_written(test: Declared, body: Callable[..., None], subject: Subject) -> None:
    assert subject.dtype
    if subject.large and settings.level() != "large":
        test.skipTest("runs only at the level large")
    with test._reporting():
        checker, seed = test._checker(subject), class_seed(type(test), test._testMethodName)
        checker.require_kernels(checks_names=not defects.is_shipped(type(test)))
        card.take_further(subject.cards, test._watchdog)
        checks = vars(test)["_hand_written"] = HandWritten(checker)
        with dygraph_on(checker.context.device), checks.running():
            paddle.seed(seed % 2**31)
            body(test, Make(subject.dtype, seed))
        checker.conclude(Unproven.FAILS, unseen_kernels(checker.tally))


def _refuse(test: Declared, mistake: str) -> None:
    with test._reporting():
        checker = test._checker(Subject())
        checker.add(
            endings.faulty_test(checker.context, f"{type(test).__name__} has no tests, since {mistake}")
        )
