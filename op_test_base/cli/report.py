"""`npu-qualify report`: make one run's reports again, or join several runs into one."""

from __future__ import annotations

import argparse
from pathlib import Path

from op_test_base import report
from op_test_base.records import results
from op_test_base.report import terminal
from op_test_base.report.diff import Diff
from op_test_base.runner import folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="results folders or files")
    where = f"where to write (default: DIR itself if there is one, else {folder.DEFAULT})"
    parser.add_argument("--out", type=Path, metavar="DIR", help=where)
    parser.add_argument("--against", type=Path, metavar="OLD", help="add what changed since these results")


def main(args: argparse.Namespace) -> int:
    runs = [results.read(place) for place in args.folders]
    old = results.read(args.against) if args.against else None
    first = args.folders[0]
    source = first / results.FILE_NAME if first.is_dir() else first
    run = runs[0] if len(runs) == 1 else results.merge(runs)
    run.header.missing_shards = run.header.absent_shards
    out = args.out or (source.parent if len(runs) == 1 else Path(folder.DEFAULT))
    with folder.claim(out):
        if len(runs) > 1 or (out / results.FILE_NAME).resolve() != source.resolve():
            if kept := folder.set_aside(out):
                terminal.say(f"Earlier results were moved to {kept}")
            folder.save(out, run)
        changes = Diff(old, run) if old else None
        report.write(run, out, changes=changes)
    if changes:
        terminal.say(changes.render())
    return terminal.closing(run, out)
