"""`npu-qualify diff`: what changed between two runs."""

from __future__ import annotations

import argparse

from op_test_base.records import results
from op_test_base.report import diff


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="the earlier results folder or file")
    parser.add_argument("new", metavar="NEW", help="the later one")


def main(args: argparse.Namespace) -> int:
    changes = diff.Diff(results.read(args.old), results.read(args.new))
    print(changes.render())
    return 1 if changes.regressed else 0
