"""Everything that depends on Paddle's private names. `names.missing()` tells which a build lacks."""

from op_test_base.backend.internals import (
    amp,
    autograd,
    files,
    legacy,
    names,
    native,
    programs,
    registry,
    runtime,
    state,
    tensors,
)

__all__ = [
    "amp",
    "autograd",
    "files",
    "legacy",
    "names",
    "native",
    "programs",
    "registry",
    "runtime",
    "state",
    "tensors",
]
