"""What tests of a plugin's runtime share. Copies and collectives are callbacks, not kernels."""

import contextlib
import functools
import re
import unittest

import numpy as np

from op_test_base import device_test
from op_test_base.records.errors import Unsupported

__unittest = __tracebackhide__ = True

_NO_CALLBACK = re.compile(r"\(Unimplemented\).*?(\w+) is not implemented on")


def runtime_test(*dtypes):
    """Operands come from the device's `add`: the runtime has to wait for a kernel on a working card."""
    return device_test(["add"], dtypes or ["float32"])


def computed(test, array):
    """The array, as the result of a kernel that may still be running."""
    x, zeros = test.tensor(array), test.tensor(np.zeros_like(array))
    # A wrong `add` must not look like a wrong callback. Reading a result waits for it, so make another.
    test.assert_close(x + zeros, array, "x + 0", exact=True)
    return x + zeros


@contextlib.contextmanager
def callback(test, name):
    """Run a block on the device, with an exact `assert_close`. Whatever goes wrong is blamed on `name`."""
    try:
        with test.on_device():
            yield functools.partial(test.assert_close, blamed=[name], exact=True)
    except (AssertionError, unittest.SkipTest):
        raise
    except Exception as error:
        if missing := _NO_CALLBACK.search(str(error)):
            test.evidence.blamed = [name]
            raise Unsupported(f"the plugin's runtime has no {missing[1]}") from None
        problem = f"raised {type(error).__name__}: {str(error).strip()[-1500:]}"
        test._ledger.fail(problem, "dygraph", test._testMethodName, [name])
