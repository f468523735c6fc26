"""`npu-qualify diff`: what changed between two runs."""

from __future__ import annotations

import argparse
import re

from op_test_base.core.errors import SetupError
from op_test_base.formats import results, timings
from op_test_base.report import terminal
from op_test_base.report.diff import Diff
from op_test_base.tools.bench.changes import DEFAULT_SIZE, Changes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="the earlier results folder or file")
    parser.add_argument("new", metavar="NEW", help="the later one")
    add_slower(parser)


def add_slower(parser: argparse.ArgumentParser) -> None:
    meaning = "between runs of bench, the least slowing that is a regression (default: 10%%)"
    parser.add_argument("--slower", type=_share, default=DEFAULT_SIZE, metavar="SHARE", help=meaning)


def _share(text: str) -> float:
    """The sign is required, since 1.5 might mean a factor."""
    if not (match := re.fullmatch(r"\s*(\d{1,6}(?:\.\d+)?)\s*%\s*", text)) or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage above 0, such as 10%")
    return float(match[1]) / 100


def main(args: argparse.Namespace) -> int:
    changes: Changes | Diff
    if timings.is_at(args.old) != timings.is_at(args.new):
        raise SetupError(f"only one of {args.old} and {args.new} is of `bench`, so they cannot be compared")
    if timings.is_at(args.old):
        changes = Changes(timings.read(args.old), timings.read(args.new), args.slower)
    else:
        changes = Diff(results.read(args.old), results.read(args.new))
    terminal.say(changes.render())
    return 1 if changes.regressed else 0
