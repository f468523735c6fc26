"""What the calls of a test ask of the card beyond their kernels: dtypes, and a compilation for each shape."""

from __future__ import annotations

from op_test_base.core import settings
from op_test_base.core.call import Call
from op_test_base.core.spelling import dtype_name
from op_test_base.engine.context import Context
from op_test_base.operators import facts

# Masks, indices and statistics have these on every card, though no kernel may be registered for them.
_OF_ANY_CARD = ("bool", "int32", "int64", "float32")


class Needs:
    """For the calls of one test, in their order."""

    def __init__(self, context: Context) -> None:
        self._device, self._most_shapes = context.device, settings.most_shapes()
        self._converts = any(kernel in facts.CONVERTS_DTYPE for kernel in context.subject.kernels)
        self._granted: set[str] | None = None
        self._shapes: set[object] = set()

    def lacking_dtypes(self, call: Call) -> list[str]:
        """Whoever registers a kernel offers the dtypes of its first call, such as a mask in uint8."""
        tensors = (*call.case.inputs, *filter(None, call.outputs))
        used = {dtype_name(each.dtype) for each in tensors}  # type: ignore[attr-defined]
        if self._granted is None:
            self._granted = self._device.dtypes.union(() if self._converts else (*_OF_ANY_CARD, *used))
        # What a model needs is never left out, and a custom operator is in no registry.
        return sorted(used - self._granted) if not call.origin and self._device.dtypes else []

    def takes_shapes(self, call: Call) -> bool:
        """Past the vendor's bound, only shapes that the test has had already."""
        if not self._most_shapes or call.origin:
            return True
        if len(self._shapes) < self._most_shapes:
            self._shapes.add(call.shapes)
        return call.shapes in self._shapes
