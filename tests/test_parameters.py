"""Every parameter of an operator varies in the shipped suite, or `constant_parameters.toml` says why not."""

import importlib
import itertools
import pkgutil
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import tomli

import npu_tests
from op_test_base import OpTest, Sample
from op_test_base.backend import signatures
from op_test_base.backend.operations import operations_of
from op_test_base.operators import facts
from op_test_base.sampling.make import Make
from op_test_base.sources.declared import description
from op_test_base.sources.declared.calls import case_of
from op_test_base.sources.declared.description import Check, function_of
from op_test_base.sources.declared.drawn import DrawnSamples

import paddle

REASONS = tomli.loads((Path(npu_tests.__file__).parent / "constant_parameters.toml").read_text("utf-8"))


def shipped_classes():
    for found in pkgutil.iter_modules(npu_tests.__path__, "npu_tests."):
        for value in vars(importlib.import_module(found.name)).values():
            if isinstance(value, type) and issubclass(value, OpTest) and value.__module__ == found.name:
                yield value


def samples_of(test_class):
    """In its main dtype and in a half type, which may bring master weights."""
    check = next(each for each in Check if description.tested_dtypes(test_class, each))
    names = description.tested_dtypes(test_class, check)
    main = DrawnSamples(test_class(), check, names[0]).main_dtype
    for dtype in dict.fromkeys([main, names[0], names[-1]]):
        drawn = DrawnSamples(test_class(), check, dtype)
        own = [drawn.typical()] if drawn.declared else []
        named = test_class().samples(Make(dtype, 0))
        yield from itertools.chain(own, named if dtype == main else itertools.islice(named, 1))
        if drawn.declared and dtype == main:
            yield from drawn.variations()


def constant_parameters(classes):
    """Those that have one value, and the optional inputs that are always given or never."""
    seen = defaultdict(lambda: defaultdict(set))
    for test_class in classes:
        programs = set(test_class.modes) - {"dygraph"}
        if (
            test_class.api is None
            or not programs
            or not any(description.tested_dtypes(test_class, each) for each in Check)
        ):
            continue
        own, api = set(map(facts.operator_of, test_class.kernels)), function_of(test_class(), "api")
        for sample in samples_of(test_class):
            if set(sample.modes or programs) & programs:
                for operation in operations_of(case_of(sample, api), programs == {"legacy"}):
                    for name, kind in (
                        signatures.parameters(operation.name).items() if operation.name in own else ()
                    ):
                        if name in operation.arguments:
                            value = operation.arguments[name]
                            seen[operation.name][name].add(
                                value is None if "optional" in kind else repr(value)
                            )
    return [
        (operator, name) for operator, names in sorted(seen.items()) for name in names if len(names[name]) < 2
    ]


@pytest.fixture(scope="module")
def constant():
    return constant_parameters(shipped_classes())


def entries():
    return [word for entry in REASONS["constant"] for word in entry["parameters"].split()]


def test_a_parameter_that_never_varies_has_a_reason(constant):
    names = [f"{operator}.{name}" for operator, name in constant]
    assert [name for name in names if not any(fnmatchcase(name, word) for word in entries())] == []


def test_no_reason_is_stale_or_empty(constant):
    names = [f"{operator}.{name}" for operator, name in constant]
    assert [word for word in entries() if not any(fnmatchcase(name, word) for name in names)] == []
    assert all(len(entry["reason"]) > 20 for entry in REASONS["constant"])


def test_a_space_that_forgets_a_parameter_is_found():
    class Forgetful(OpTest):
        api, kernels, dtypes = paddle.argsort, ["argsort"], ["float32"]

        def random_sample(self, make):
            shape, axis = make.dims_and_axis()
            return Sample(make(*shape), axis, descending=make.flag("descending"))

    assert constant_parameters([Forgetful]) == [("argsort", "stable")]
