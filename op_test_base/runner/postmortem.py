"""What can be learned from a dead worker: how it ended, and its last words without the noise."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass

from op_test_base.runner import keeper

_LINES = 80
# Of our own frames only those in modes/ are kept: they tell the execution mode.
_MACHINERY = r"(_pytest|pluggy|xdist|unittest|importlib|parameterized)/|op_test_base/(?!modes/)"
_NOISE = re.compile(rf'  File "(<|.*/({_MACHINERY}))|Extension modules: |-*\s*$')
# Paddle's dispatch log and printed programs, which the witness switches on while kernels run.
_DISPATCH = re.compile(
    r"I\d{4} \d\d:|\s*\((%\d+[,% \d]*)?\) = |[][{},\s]*$|IR (before|after) "
    r'|\s*backend: |"(output|attribute)":|\s+"[^"]*",?$'
)
_DISPATCHED = re.compile(r"\] (\w+) kernel: \{")
_NATIVE_FRAME = re.compile(r"^\d+ +paddle::experimental::(\w+?)_?\(", re.MULTILINE)


@dataclass
class Postmortem:
    ending: str = ""  # as the keeper noted it
    log: str = ""
    watched: str = ""  # what was written while the witness had the descriptors

    @property
    def hung(self) -> bool:
        return self.ending == keeper.TIMEOUT

    @property
    def signal(self) -> str | None:
        if not self.ending.startswith("-"):
            return None
        names = {member.value: member.name for member in signal.Signals}
        return names.get(-int(self.ending), f"signal {-int(self.ending)}")

    @property
    def how(self) -> str:
        if self.signal:
            return f"was killed by {self.signal}" + (" (out of memory?)" if self.signal == "SIGKILL" else "")
        return "hung" if self.hung else f"exited with status {self.ending}" if self.ending else "was lost"

    @property
    def operator(self) -> str | None:
        """What dygraph was running, by the native stack or the dispatch log. Static graphs do not tell."""
        dispatched = [] if "kernel_name:" in self.watched else _DISPATCHED.findall(self.watched)
        names = dispatched or _NATIVE_FRAME.findall(self.log + "\n" + self.watched)
        return names[-1] if names else None

    @property
    def output(self) -> str:
        lines = self.log.split("\n") + [
            line for line in self.watched.split("\n") if not _DISPATCH.match(line)
        ]
        return "\n".join([line[:500] for line in lines if not _NOISE.match(line)][-_LINES:])
