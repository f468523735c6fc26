"""A fork server: it imports Paddle once, and opens no device, so each of its children starts in an instant.

A child loads the plugin for itself, as a new process would. Children ask the same server for their own.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any, NoReturn

from op_test_base.core.errors import SetupError
from op_test_base.supervisor import child
from op_test_base.supervisor.process import Death, Process

START_SECONDS = 600.0  # a runtime may take longer to start than a short --timeout allows a test
# `-c` would put the working folder first on the path, where a file of the user's could hide a module.
_PROGRAM = (
    "import sys; sys.path[0] = sys.argv.pop(); from op_test_base import bootstrap; bootstrap.serve_forks()"
)

_shared: list[Server] = []


class Server:
    """The server ends, and ends its children, when this object is closed or its process dies."""

    def __init__(self, requests: socket.socket, program: subprocess.Popen[bytes] | None = None) -> None:
        self._requests, self._program = requests, program
        self._lock = threading.Lock()
        self._complaint = ""

    @classmethod
    def start(cls, variables: Mapping[str, str]) -> Server:
        """Paddle reads its flags as it is imported, so those in `variables` hold for every child."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            program = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), str(ours.fileno()), sys.path[0]],
                env={**os.environ, **variables},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno(), ours.fileno()],
                start_new_session=True,  # out of the terminal's reach: after Ctrl-C, someone has to clean up
            )
        return cls(ours, program)

    def launch(self, entry: str, variables: Mapping[str, str] | None = None) -> Process:
        """Run `module:function`, given its end of the channel, in this process's environment and folder."""
        (ours, theirs), (control, their_control) = multiprocessing.Pipe(), multiprocessing.Pipe()
        try:
            with theirs, their_control:
                control.send((entry, {**os.environ, **(variables or {})}, os.getcwd()))
                socket.send_fds(self._requests, [b"."], [theirs.fileno(), their_control.fileno()])
            self._await_start()
            pid, folder = control.recv()
        except (EOFError, OSError):
            self._await_start()
            raise SetupError("the process that starts the workers has ended") from None

        def reap(seconds: float) -> int | None:
            if not control.poll(seconds):
                raise TimeoutError
            try:
                return control.recv()
            except (EOFError, OSError):
                return None

        return Process(pid, ours, folder, reap)

    def close(self) -> None:
        if self._program and self._program.stdin:
            self._program.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._program.wait(2)
            self._program.kill()  # if it is still importing, and so has no children
        self._requests.close()

    def _await_start(self) -> None:
        """The server closes its output once it is ready, with a last NUL."""
        with self._lock:
            if self._program and self._program.stdout and not self._program.stdout.closed:
                with self._program.stdout as output:
                    text = output.read().decode(errors="replace")
                if not text.endswith("\0"):
                    self._complaint = (
                        f"the import of Paddle {Death(self._program.wait()).how}:\n{text[-4000:].strip()}"
                    )
        if self._complaint:
            raise SetupError(f"a worker could not start: {self._complaint}")


def shared() -> Server:
    """The server that started this process, or else one that it starts now."""
    if not _shared:
        _shared.append(Server.start({}))
        atexit.register(_shared[0].close)
    return _shared[0]


def serve(open_devices: Callable[[], None], own_variables: Mapping[str, str]) -> NoReturn:
    """The server's own program. `own_variables` are those that Paddle has set for itself."""
    requests, client_end = (socket.socket(fileno=int(number)) for number in sys.argv[1:])
    for end in (requests, client_end):
        end.set_inheritable(False)
    os.write(1, b"\0")
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    woken, wake = os.pipe()
    signal.signal(signal.SIGCHLD, lambda *_: os.write(wake, b"."))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    root = tempfile.mkdtemp(prefix="npu-qualify-")
    children: dict[int, Connection] = {}

    def become_child(channel: Connection, request: tuple[str, dict[str, str], str], folder: str) -> NoReturn:
        entry, variables, working_folder = request
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        requests.close()
        for held in children.values():
            held.close()
        _shared[:] = [Server(client_end)]
        os.environ.clear()
        os.environ.update({**own_variables, **variables})

        def main(channel: Connection) -> None:
            os.chdir(working_folder)
            open_devices()
            child.die_at_once()
            resolve_name(entry)(channel)

        child.run(main, channel, folder)

    try:
        while True:
            # A control line has nothing more to say, so it is readable only once its owner has gone.
            watched: list[Any] = [0, woken, requests, *children.values()]
            readable = select.select(watched, [], [])[0]
            if 0 in readable:
                break
            if woken in readable:
                os.read(woken, 1 << 10)
            for pid, control in list(children.items()):
                if control in readable:
                    _kill(pid)
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    with contextlib.suppress(OSError), children.pop(pid):
                        control.send(os.waitstatus_to_exitcode(ended[1]))
            if requests in readable:
                ends: list[Connection] = [Connection(end) for end in socket.recv_fds(requests, 1, 2)[1]]
                channel, control = ends
                with contextlib.suppress(EOFError, OSError), channel:
                    request, folder = control.recv(), tempfile.mkdtemp(dir=root)
                    if not (pid := os.fork()):
                        control.close()
                        become_child(channel, request, folder)
                    children[pid] = control
                    control.send((pid, folder))
    finally:
        for pid in children:
            _kill(pid)
        shutil.rmtree(root, ignore_errors=True)
        os._exit(0)


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
