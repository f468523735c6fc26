"""`npu-qualify run`: run tests on a device, and write the results and reports."""

from __future__ import annotations

import argparse
import contextlib
import signal
from collections.abc import Iterator

from op_test_base import report
from op_test_base.capture.catalogue import SUFFIX
from op_test_base.cli import options
from op_test_base.core.errors import SetupError
from op_test_base.core.result import WRONG
from op_test_base.formats import folder, results
from op_test_base.formats.header import Options
from op_test_base.formats.results import Run
from op_test_base.report import terminal
from op_test_base.runner import targets
from op_test_base.runner.session import Session

add_arguments = options.add_arguments


def main(args: argparse.Namespace) -> int:
    with claimed(args) as earlier:
        stored = earlier.header.options if earlier and (args.resume or args.last_failed) else None
        if stored and stored.timed:
            raise SetupError(f"the results in {args.out} are of `bench`, which checks only what it times")
        if stored and stored.search:
            raise SetupError(f"the results in {args.out} are of `search`; give the flag to that command")
        chosen = options.resolve(args, stored, earlier.header.files if earlier else {})
        require_capture_for_dtype(chosen)
        if earlier and args.last_failed:
            failed = [result.id for result in earlier.results if result.status in WRONG]
            chosen.only, chosen.shard = sorted({*failed, *earlier.unproven()}), None
            if not chosen.only:
                terminal.say(
                    f"Nothing went wrong in {args.out}, so nothing was run again. That run's verdict stands:"
                )
                report.write(earlier, args.out)
                return terminal.closing(earlier, args.out)
        with terminal.Progress() as progress:
            session = Session(chosen, args.out, earlier if args.resume else None, progress)
            with reporting(session):
                session.execute()
        assert session.run
        return terminal.closing(session.run, args.out)


def require_capture_for_dtype(chosen: Options) -> None:
    if chosen.dtype and not any(targets.file_of(path).endswith(SUFFIX) for path in chosen.paths):
        raise SetupError(f"--dtype is for {SUFFIX} files and workloads; choose among other tests with -k")


@contextlib.contextmanager
def claimed(args: argparse.Namespace) -> Iterator[Run | None]:
    """Take the results folder, and leave nothing that could pass for this run's. Gives the earlier run."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with folder.claim(args.out):
        exists = (args.out / results.FILE_NAME).exists()
        if getattr(args, "last_failed", False) or (args.resume and exists):
            folder.clear_reports(args.out)
            yield results.read(args.out)
            return
        if args.resume:
            terminal.say(f"There is no run in {args.out} to resume; starting one.")
        earlier = None
        if kept := folder.set_aside(args.out):
            terminal.say(f"Earlier results were moved to {kept}")
            with contextlib.suppress(SetupError):  # it only helps to find the files of test ids
                earlier = results.read(kept) if getattr(args, "paths", None) else None
        yield earlier


@contextlib.contextmanager
def reporting(session: Session) -> Iterator[None]:
    """However the session ends, the results so far get their reports."""
    try:
        yield
    except KeyboardInterrupt:
        if session.run is None:
            raise
    finally:
        if session.run:
            report.write(session.run, session.out)
