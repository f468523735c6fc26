"""`npu-qualify known-failures`: add a run's failures to a known-failures file."""

from __future__ import annotations

import argparse
from pathlib import Path

from op_test_base.formats import known, results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a results folder or file")
    parser.add_argument("file", type=Path, metavar="FILE", help="created if need be; its lines are kept")
    parser.add_argument("--norun", action="store_true", help="mark crashes and hangs not to be run")


def main(args: argparse.Namespace) -> int:
    added = known.extend(args.file, results.read(args.folder).results, args.norun)
    print(f"{added} added to {args.file}" + ("; now give each its real reason" if added else ""))
    return 0
