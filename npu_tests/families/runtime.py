"""What tests of a plugin's runtime share. Copies and collectives are callbacks, not kernels."""

import contextlib
import functools

import numpy as np

from op_test_base import device_test

__unittest = __tracebackhide__ = True


def runtime_test(callbacks, *dtypes, **options):
    """Operands come from the device's `add`: the runtime has to wait for a kernel on a working card."""
    return device_test([], dtypes or ["float32"], callbacks=callbacks.split(), needs=["add"], **options)


def computed(test, array):
    """The array, as the result of a kernel that may still be running."""
    x, zeros = test.tensor(array), test.tensor(np.zeros_like(array))
    # A wrong `add` must not look like a wrong callback. Reading a result waits for it, so make another.
    with test.on_device():
        test.assert_close(x + zeros, array, "x + 0", exact=True, blamed=["add"])
        return x + zeros


@contextlib.contextmanager
def callbacks(test):
    """Run a block on the device, with an exact `assert_close`. The test's callbacks answer for all of it."""
    names = getattr(test, test._testMethodName).subject.callbacks
    with test.on_device(blamed=names):
        yield functools.partial(test.assert_close, blamed=names, exact=True)
