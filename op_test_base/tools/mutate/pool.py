"""A forked process for each test file. If one dies, its successor goes on from the journal."""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

from tqdm import tqdm

from op_test_base.runner.targets import Target
from op_test_base.supervisor.process import Died, Process, ready
from op_test_base.tools.mutate.file_run import FileRun
from op_test_base.tools.mutate.journal import Baseline, Journal


class Pool:
    def __init__(self, journal: Journal, workers: int, timeout: float) -> None:
        self._journal, self._workers, self._timeout = journal, workers, timeout

    def run(
        self, files: Sequence[Target], work: Callable[[FileRun], None], title: str, mutants: int = 0
    ) -> None:
        waiting = deque(files)
        running: dict[Process, Target] = {}
        tqdm.monitor_interval = 0  # no thread in a process that forks
        progress = tqdm(desc=title, total=mutants or len(files), leave=False, disable=None)
        try:
            while waiting or running:
                while waiting and len(running) < self._workers:
                    file = waiting.popleft()
                    running[Process.fork(functools.partial(self._work, file, work))] = file
                ready(list(running), 0.5)
                for process in list(running):
                    try:
                        if not process.poll():
                            continue
                        process.close()
                    except Died:
                        self._journal.read()
                        if self._account_for_death(running[process].name):
                            waiting.appendleft(running[process])
                    del running[process]
                self._journal.read()
                done = len(self._journal.caught) if mutants else len(files) - len(waiting) - len(running)
                progress.update(done - progress.n)
        finally:
            progress.close()
            for process in running:
                process.close()

    def _work(self, file: Target, work: Callable[[FileRun], None], channel: Connection) -> None:
        try:
            work(FileRun(file, self._journal, self._timeout))
        except BaseException as error:
            if not self._journal.step.get(file.name, ("", ""))[0]:
                self._journal.write("broken", file.name, reason=f"{type(error).__name__}: {error}")
            sys.exit(1)
        channel.send(True)

    def _account_for_death(self, file: str) -> bool:
        """Put the death down to the step that was under way. False if the file cannot go on."""
        test, mutant = self._journal.step.get(file, ("", ""))
        if mutant:
            self._journal.write("caught", file, test=test, mutant=mutant)
        elif test:
            self._journal.write_baseline(file, test, Baseline(passed=False))
        elif file not in self._journal.broken:
            self._journal.write("broken", file, reason="the process died")
        return bool(test)
