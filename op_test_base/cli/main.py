"""The command `npu-qualify`. A subcommand's code is imported only when it is called, to start quickly."""

from __future__ import annotations

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from op_test_base.core.errors import SetupError
from op_test_base.formats.text import visible

# name: the module with `add_arguments(parser)` and `main(args)`, and a line of help
COMMANDS = {
    "run": ("run", "run tests on a device and write the results and reports"),
    "search": ("search", "draw random calls for a given time, and report each fault that they show"),
    "model": ("model", "run a model on a device: what is missing, what is wrong, and where"),
    "capture": ("capture", "write the distinct operator calls of a model to a .calls file"),
    "bench": ("bench", "time the kernels, and list those to tune first"),
    "doctor": ("doctor", "show Paddle, the plugins, cards and kernels that are found"),
    "coverage": ("coverage", "list the device's kernels and dtypes that have no test"),
    "new": ("new", "write a starting test file for a kernel or a custom operator"),
    "report": ("report", "make the reports again, or merge the results of shards"),
    "diff": ("diff", "show what changed between two runs"),
    "repro": ("repro", "write a small script that shows a failing test's fault"),
    "mutate": ("mutate", "plant faults in the simulated NPU and count how many the tests catch"),
    "known-failures": ("known_failures", "add a run's failures to a known-failures file"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    listing = "\n".join(f"  {name:16}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="npu-qualify",
        usage="npu-qualify COMMAND [--help] ...",
        description=f"Prove that a PaddlePaddle device plugin computes correctly.\n\ncommands:\n{listing}",
        epilog="exit status: 0 passed; 1 something went wrong or nothing passed; 2 wrong call or environment",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    parser.add_argument("command", nargs="?", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    arguments = sys.argv[1:] if arguments is None else arguments
    first = parser.parse_args(arguments[:1])
    if first.version:
        from importlib.metadata import version

        print("npu-qualify", version("npu-qualify"))
        return 0
    if not first.command:
        parser.print_help(sys.stderr)
        return 2
    module, summary = COMMANDS[first.command]
    try:
        command = importlib.import_module(f"op_test_base.cli.{module}")
        parser = argparse.ArgumentParser(
            f"npu-qualify {first.command}", description=summary, allow_abbrev=False
        )
        command.add_arguments(parser)
        return command.main(_parse(parser, list(arguments[1:]), first.command))
    except BrokenPipeError:  # as under `| head`
        return 1
    except (SetupError, OSError) as error:
        print(f"npu-qualify: error: {visible(str(error), lines=True)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("npu-qualify: interrupted", file=sys.stderr)
        return 1


def _parse(parser: argparse.ArgumentParser, arguments: list[str], command: str) -> argparse.Namespace:
    """What follows `--` is for the user's own script."""
    cut = arguments.index("--") if "--" in arguments and command in ("capture", "model") else len(arguments)
    try:
        return parser.parse_intermixed_args(
            arguments[:cut], argparse.Namespace(script_arguments=arguments[cut + 1 :])
        )
    except SystemExit as refusal:
        if refusal.code and command in ("run", "search", "model", "bench", "report"):
            _withdraw_reports(arguments[:cut], command)
        raise


def _withdraw_reports(arguments: list[str], command: str) -> None:
    """A command that could not start leaves no older report in its place."""
    from op_test_base.formats import folder

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(
        "--out", type=Path, nargs="?", default=None if command == "report" else folder.DEFAULT
    )
    out = parser.parse_known_args(arguments)[0].out
    if out and (kept := folder.withdraw_reports(out)):
        print(f"Earlier reports were moved to {kept}", file=sys.stderr)
