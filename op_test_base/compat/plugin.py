"""The pytest plugin for classic files: their imports, unittest's order, and isolation from each other."""

from __future__ import annotations

import gc
import inspect
import itertools
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from op_test_base import compat

if TYPE_CHECKING:
    from op_test_base.compat.isolation import Isolation

_ISOLATION: pytest.StashKey[Isolation] = pytest.StashKey()


def pytest_configure(config: pytest.Config) -> None:
    compat.install()  # before anything imports Paddle
    from op_test_base.compat.isolation import Isolation

    config.stash[_ISOLATION] = Isolation()


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """Paddle's base class matches pytest's pattern for test files."""
    return collection_path.name in ("op_test.py", "eager_op_test.py") or None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    if not isinstance(collector, pytest.Module):
        return (yield)
    with collector.config.stash[_ISOLATION].importing(collector.path):
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: object) -> list[Any] | None:
    """As under unittest, a function is no test: files give their class factories names in `test_`."""
    return [] if inspect.isfunction(obj) and isinstance(collector, pytest.Module) else None


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """unittest takes a file's classes by name, and some count on the mode that the one before has left."""
    files = [list(tests) for _, tests in itertools.groupby(items, lambda item: item.path)]
    for tests in files:
        if not any(map(_is_declared, tests)):
            tests.sort(key=lambda item: item.parent.name)
    items[:] = itertools.chain.from_iterable(files)


def pytest_collection_finish() -> None:
    gc.freeze()  # else every full collection walks all of Paddle and of the suite again


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    from op_test_base.sources.classic.methods import seed_everything

    item.config.stash[_ISOLATION].enter(item.path)
    if not _is_declared(item):
        seed_everything(f"{item.path.name} {item.parent and item.parent.name} {item.name}")
    return (yield)


def pytest_sessionfinish(session: pytest.Session) -> None:
    session.config.stash[_ISOLATION].leave()


def _is_declared(item: Any) -> bool:
    return hasattr(getattr(getattr(item, "cls", None), item.name, None), "subject")
