"""`npu-qualify report`: make one run's reports again, or join several runs into one."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from op_test_base import report
from op_test_base.cli.diff import add_slower
from op_test_base.core.errors import SetupError
from op_test_base.formats import folder, results, timings
from op_test_base.report import terminal
from op_test_base.report.diff import Diff
from op_test_base.tools.bench import reports
from op_test_base.tools.bench.changes import Changes
from op_test_base.tools.bench.summary import Summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="results folders or files")
    where = f"where to write (default: DIR itself if there is one, else {folder.DEFAULT})"
    parser.add_argument("--out", type=Path, metavar="DIR", help=where)
    parser.add_argument("--against", type=Path, metavar="OLD", help="add what changed since these results")
    add_slower(parser)


def main(args: argparse.Namespace) -> int:
    first = args.folders[0]
    source = first / results.FILE_NAME if first.is_dir() else first
    out = args.out or (source.parent if len(args.folders) == 1 else Path(folder.DEFAULT))
    try:
        return _report(args, source, out)
    except SetupError:
        if (args.out or len(args.folders) > 1) and (kept := folder.withdraw_reports(out)):
            terminal.say(f"Earlier reports were moved to {kept}")
        raise


def _report(args: argparse.Namespace, source: Path, out: Path) -> int:
    runs = [results.read(place) for place in args.folders]
    run = runs[0] if len(runs) == 1 else results.merge(runs)
    run.header.missing_shards = run.header.absent_shards
    bench = _joined_timings(args.folders, run) if run.header.options.timed else None
    old = results.read(args.against) if args.against and not bench else None
    slowing = Changes(timings.read(args.against), bench, args.slower) if args.against and bench else None
    with folder.claim(out):
        if len(runs) > 1 or (out / results.FILE_NAME).resolve() != source.resolve():
            if kept := folder.set_aside(out):
                terminal.say(f"Earlier results were moved to {kept}")
            folder.save(out, run)
            if bench:
                timings.save(out, bench)
        if bench:
            summary = Summary(bench, run, slowing)
            reports.write(summary, out)
            if slowing:
                terminal.say(slowing.render())
            return reports.closing(summary, out)
        changes = Diff(old, run) if old else None
        report.write(run, out, changes=changes)
    if changes:
        terminal.say(changes.render())
    return terminal.closing(run, out)


def _joined_timings(places: list[Path], run: results.Run) -> timings.Bench:
    parts = [timings.read(place if place.is_dir() else place.parent) for place in places]
    measured = {kind: rate for part in parts for kind, rate in part.header.measured.items()}
    header = replace(parts[0].header, run=run.header, measured=measured)
    return timings.Bench(header, list({each.key: each for part in parts for each in part.timings}.values()))
