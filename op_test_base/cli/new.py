"""`npu-qualify new`: write a starting test file for a kernel or a custom operator."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from op_test_base import bootstrap
from op_test_base.cli.options import DEVICE_HELP
from op_test_base.core import settings
from op_test_base.core.errors import SetupError
from op_test_base.formats import files
from op_test_base.report.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="KERNEL", help="a kernel or custom operator of the device")
    parser.add_argument("--device", metavar="D", help=DEVICE_HELP)
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: test_KERNEL.py")


def main(args: argparse.Namespace) -> int:
    os.environ.update({settings.DEVICE: args.device} if args.device else {})
    os.environ.setdefault("GLOG_minloglevel", "1")
    bootstrap.load_paddle()
    from op_test_base.tools.starter import starting_file

    name, text = starting_file(args.kernel)
    out = args.out or Path(f"test_{name}.py")
    if os.path.lexists(out):
        raise SetupError(f"{out} exists; name another file with --out")
    with files.replacing(out) as file:
        file.write(text)
    say(f"Wrote {out}. Fit its samples to the operator, then: npu-qualify run {out}")
    return 0
