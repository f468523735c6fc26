"""Account for every launch of a model's run on the device: it is judged, or it is listed with the reason."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import IO

from op_test_base.backend import Device
from op_test_base.backend.trace import RunningTrace
from op_test_base.capture.position import Position
from op_test_base.core.launches import ATTRIBUTE, CUSTOM, Launch
from op_test_base.formats import schema
from op_test_base.formats.captures import ANY_DTYPE
from op_test_base.formats.model import Point, Unjudged
from op_test_base.operators import facts

OF_NO_CALL = "Paddle launched it outside any call that can be watched"
_ELSEWHERE = "it ran in another process, or in a thread of Paddle's own"


class Ledger:
    """Whoever takes launches must judge them or hand them back. Without `points`, nothing is written."""

    def __init__(
        self, device: Device, trace: RunningTrace, position: Position, points: IO[str] | None
    ) -> None:
        self._device, self._trace, self._position, self._points = device, trace, position, points
        self.has_unwatched_calls = False

    def take(self) -> list[Launch]:
        """This thread's, since the last call."""
        self.note_missing(launches := self._trace.take())
        return launches

    def skip(self) -> None:
        """The launches since then were those of a reference."""
        self._trace.skip()

    def sweep(self) -> None:
        """No call is under way, so all that has been launched is left over."""
        here, elsewhere = self.own(self.take()), self.own(self._trace.elsewhere.elements())
        self.has_unwatched_calls |= bool(here or elsewhere)
        self.list_unjudged(here, OF_NO_CALL)
        self.list_unjudged(elsewhere, _ELSEWHERE)
        self._trace.elsewhere.clear()

    def own(self, launches: Iterable[Launch]) -> list[Launch]:
        """Those in which a kernel of the plugin computes something."""
        own = self._device.own_kernels
        return [each for each in launches if own([each]) and each.kernel not in facts.WRITES_NOTHING]

    def leave_unjudged(self, launches: Iterable[Launch], reason: str) -> None:
        self.list_unjudged(self.own(launches), reason)

    def list_unjudged(self, launches: Iterable[Launch], reason: str) -> None:
        """Whichever device they ran on."""
        if counts := Counter((each.kernel, each.dtype or ANY_DTYPE) for each in launches):
            entries = [Unjudged(*key, count, reason) for key, count in counts.items()]
            self.write(Point(self._position.step, "", "", unjudged=entries))

    def note_missing(self, launches: Iterable[Launch]) -> None:
        device = self._device
        if fell_back := [
            f"{each.kernel} {each.dtype}"
            for each in launches
            if not (each.is_on(device.backend) or each.is_plumbing or each.op in (ATTRIBUTE, CUSTOM))
            and not device.has(each.kernel, each.dtype)
        ]:
            self.write(Point(self._position.step, "", "", fell_back=fell_back))

    def write(self, point: Point) -> None:
        if self._points:
            print(schema.dumps(point), file=self._points, flush=True)
