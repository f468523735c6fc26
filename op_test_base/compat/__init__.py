"""The names that vendors' existing test files import. Nothing is patched until `install()` is called."""

from __future__ import annotations

from op_test_base import bootstrap
from op_test_base.core import settings


def install() -> None:
    """Supply `op_test`, `tests.op_test` and their helpers; with NPU_TEST_FLUID=1, `paddle.fluid` too."""
    bootstrap.load_paddle()
    from op_test_base.backend import internals
    from op_test_base.compat import modules, places

    internals.names.require()
    modules.install()
    places.install()
    if settings.fluid():
        from op_test_base.compat import fluid

        fluid.install()
