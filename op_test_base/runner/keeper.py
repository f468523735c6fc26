"""Stands between the controller and one worker, and outlives whatever a kernel does to the worker.

Run as `keeper.py ARGS`, it starts `python ARGS` and passes its output on. It holds the worker's
deadline, notes how the worker ended beside its log, and kills the worker's process group
when the worker or the controller is gone. Standard library only, since it is on the way to every start.
"""

from __future__ import annotations

import contextlib
import math
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time

FOLDER = "NPU_TEST_WORKER_FOLDER"  # for the worker's logs; kept for the controller if it leaves a LOG behind
LOG = "output.log"
CLOCK = "NPU_TEST_WORKER_CLOCK"  # a pipe: each line is the seconds that the worker has from now on
DUMP_STACK = signal.SIGUSR2
ENDING = "ending"
TIMEOUT = "timeout"
GRACE_SECONDS = 2.0  # to let a runtime release its card once the controller has hung up


def watch(worker: subprocess.Popen[bytes], clock: int) -> str | None:
    """Wait for the end. Returns an exit status or TIMEOUT, or None if nobody is left to tell."""
    assert worker.stdout
    output, deadline, abandoned = worker.stdout.fileno(), math.inf, False
    poller = select.poll()
    poller.register(0, 0)  # only the hang-up: the data on standard input is the worker's
    poller.register(output, select.POLLIN)
    poller.register(clock, select.POLLIN)
    pause = 100
    while True:
        # Asked before the pipes are read, so that a dead worker's last words are passed on.
        status = worker.poll()
        ready = poller.poll(pause if status is None else 0)
        for descriptor, _ in ready:
            data = os.read(descriptor, 1 << 16) if descriptor else b""
            if not data:
                poller.unregister(descriptor)
                pause = 2
            if descriptor == 0:
                abandoned, deadline = True, time.monotonic() + GRACE_SECONDS
            elif descriptor == output:
                with contextlib.suppress(BrokenPipeError):
                    while data:
                        data = data[os.write(1, data) :]
            elif data and not abandoned:
                deadline = time.monotonic() + float(data.split()[-1])
        if status is not None and not ready:
            return None if abandoned else str(status)
        if time.monotonic() > deadline:
            if abandoned:
                return None
            worker.send_signal(DUMP_STACK)
            time.sleep(0.3)
            return TIMEOUT


def main() -> None:
    # Out of the terminal's reach: after Ctrl-C or a kill of the whole run, someone has to clean up.
    os.setsid()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = tempfile.mkdtemp(prefix="npu-qualify-")
    clock, worker_end = os.pipe()
    worker = subprocess.Popen(
        [sys.executable, *sys.argv[1:]],
        env={**os.environ, CLOCK: str(worker_end), FOLDER: folder},
        stdout=subprocess.PIPE,
        pass_fds=[worker_end],
        start_new_session=True,
    )
    os.close(worker_end)
    ending = None
    try:
        ending = watch(worker, clock)
    except KeyboardInterrupt:
        pass
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
    # Its successor needs the card, but a process stuck in a driver may never die.
    with contextlib.suppress(subprocess.TimeoutExpired):
        worker.wait(10)
    if ending is not None and os.path.exists(os.path.join(folder, LOG)):
        with open(os.path.join(folder, ENDING), "w") as note:
            note.write(ending)
    else:
        shutil.rmtree(folder, ignore_errors=True)


def tail(path: str, size: int) -> str:
    """The last whole lines of a file, or its last bytes if they are all one line."""
    with open(path, "rb") as file:
        cut = file.seek(max(0, os.path.getsize(path) - size))
        text = file.read().decode(errors="replace")
    return (text.partition("\n")[2] or text) if cut else text


def take_remains(folder: str) -> tuple[str, str, str]:
    """A dead worker's ending as `watch` gave it, its log, and its other logs. Deletes the folder."""
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    texts = {name: tail(os.path.join(folder, name), 100_000) for name in names}
    shutil.rmtree(folder, ignore_errors=True)
    return texts.pop(ENDING, ""), texts.pop(LOG, ""), "\n".join(texts.values())


if __name__ == "__main__":
    main()
