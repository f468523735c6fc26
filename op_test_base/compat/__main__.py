"""python -m op_test_base.compat [--fluid] (FILE.py | unittest | pytest) [ARGUMENTS]"""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from pathlib import Path

from op_test_base import compat
from op_test_base.core import settings
from op_test_base.core.errors import SetupError


def main() -> None:
    parser = argparse.ArgumentParser("python -m op_test_base.compat", description="Run classic test files.")
    parser.add_argument("--fluid", action="store_true", help="also supply paddle.fluid and NPUPlace")
    parser.add_argument("program", help="a test file, unittest or pytest")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to it")
    options = parser.parse_args()
    is_runner = options.program in ("unittest", "pytest")
    if not is_runner and not Path(options.program).is_file():
        parser.error(f"{options.program} is not a file, unittest or pytest")
    if options.fluid:
        os.environ[settings.FLUID] = "1"
    try:
        compat.install()
    except SetupError as error:
        parser.exit(2, f"{error}\n")
    plugin = ["-p", "op_test_base.compat.plugin"] if options.program == "pytest" else []
    sys.argv = [options.program, *plugin, *options.arguments]
    if is_runner:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(options.program).resolve().parent))
        runpy.run_path(options.program, run_name="__main__")


if __name__ == "__main__":
    main()
