"""Write a reproducer for the first call of each shipped class, and run it. Prints those that do not pass."""

import contextlib
import importlib
import io
import pkgutil

import npu_tests
from op_test_base import OpTest
from op_test_base.core.variant import Variant
from op_test_base.sources.source import source_of
from op_test_base.tools.repro.script import script

import paddle


def classes():
    for module in pkgutil.iter_modules(npu_tests.__path__, "npu_tests."):
        for value in vars(importlib.import_module(module.name)).values():
            is_test = isinstance(value, type) and issubclass(value, OpTest)
            if is_test and value.__module__ == module.name and value.api and value.kernels:
                yield value


def recipes(owner):
    for check in ("test_output", "test_grad"):
        names = [name for name in dir(owner) if name.rpartition("_")[0] == check and getattr(owner, name)]
        for name in sorted(names, key=lambda name: not name.endswith("float32"))[:1]:
            with contextlib.suppress(StopIteration):  # it has no call at this level
                if recipe := source_of(owner(name)).recipe(0):
                    yield recipe


passed = 0
for owner in classes():
    for recipe in recipes(owner):
        try:
            text = script(
                recipe, recipe.call, "", Variant(recipe.call.modes[passed % len(recipe.call.modes)]), None
            )
            with contextlib.redirect_stdout(io.StringIO()):
                exec(text, {})
            passed += 1
        except (Exception, SystemExit) as error:
            print(f"{owner.__name__}: {error!r}")
            paddle.disable_static()
print(passed)
