"""What the controller of `bench` and its workers tell each other."""

from __future__ import annotations

from dataclasses import dataclass

from op_test_base.formats.timings import Timing

CHECK = "op_test_base.tools.bench.measure:check"
TIME_ROUND = "op_test_base.tools.bench.measure:time_round"
EMPTY_LAUNCH = "op_test_base.tools.bench.baseline:empty_launch"
BEST_RATE = "op_test_base.tools.bench.baseline:best_rate"
BACKWARD = "backward"
# Kernels that have next to nothing to do on one element. Even a young plugin has one of them.
CHEAP_KERNELS = ("add", "multiply", "scale", "relu")


@dataclass
class Checked:
    timing: Timing
    position: int  # among the test's calls
    batch: int = 0  # calls that are launched between two waits
    makes_views: bool = False


@dataclass(frozen=True)
class Reading:
    """Seconds for one call."""

    total: float
    waited: float  # the part of it for which the device was still at work after the last launch
    stalled: float = 0.0  # the share of it for which another process may have had the host's processor
    host: float = 0.0  # of a fixed piece of work on the host, done just before and after
