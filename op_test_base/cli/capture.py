"""`npu-qualify capture`: write the distinct operator calls of a model to a .calls file."""

from __future__ import annotations

import argparse
import os
import re
import sys
from pathlib import Path

from op_test_base import bootstrap
from op_test_base.capture import capturing, catalogue
from op_test_base.capture.capturing import Request
from op_test_base.capture.catalogue import SUFFIX, Form
from op_test_base.cli import options
from op_test_base.core import settings
from op_test_base.core.errors import SetupError
from op_test_base.formats import captures, files
from op_test_base.formats.captures import Capture
from op_test_base.formats.model import Job
from op_test_base.model import summary
from op_test_base.report.terminal import SHOWN, say

SOURCE_HELP = "a Python script, a saved inference model, a file of paddle.api_tracer lines, or a workload"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help=f"{SOURCE_HELP}; or several {SUFFIX} files to merge")
    add("--out", type=Path, metavar=f"NAME{SUFFIX}", help="default: named after SOURCE, in this folder")
    add("--device", default="cpu", metavar="D", help="where the model runs meanwhile (default: cpu)")
    add("--with-data", action="store_true", help=f"keep the real inputs and weights, in NAME{SUFFIX}.npz")
    add_model_arguments(parser)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=options.whole(1), metavar="N", help="stop the model after so many steps")
    shape_help = "the shape of a saved model's input, where it has open dimensions"
    add("--shape", type=_shape, action="append", default=[], metavar="NAME=1,3,224,224", help=shape_help)
    parser.epilog = f"What follows -- goes to the script. Workloads: {', '.join(catalogue.workloads())}."


def job_of(source: str, args: argparse.Namespace) -> Job:
    form = catalogue.source(source).form
    if args.script_arguments and form is not Form.SCRIPT:
        raise SetupError(f"{source} is no script, so it takes no arguments after --")
    if args.shape and form is not Form.SAVED:
        raise SetupError(f"{source} is no saved model, so it takes no --shape")
    return Job(source, args.script_arguments, args.steps, dict(args.shape), os.getcwd())


def main(args: argparse.Namespace) -> int:
    jobs, out = [job_of(source, args) for source in args.sources], _destination(args)
    if len(jobs) > 1 and any(catalogue.source(job.source).form is not Form.CALLS for job in jobs):
        raise SetupError(f"only {SUFFIX} files can be merged; put a script's own arguments after --")
    spec = settings.DeviceSpec.parse(args.device)
    os.environ[settings.DEVICE] = str(spec)
    parts = [_captured(Request(job, spec.name == "cpu", args.with_data)) for job in jobs]
    capture, error = captures.merged(parts), parts[0].error
    if capture.calls:
        if kept := files.move_aside(out.parent, [out.name, captures.data_file(out).name]):
            say(f"The earlier {out.name} was moved to {kept}")
        captures.write(capture, out)
        _say_what_it_holds(capture, out)
    if error:
        stopped = f"; {out} has its calls up to there" if capture.calls else ""
        print(f"npu-qualify: {jobs[0].source} failed{stopped}: {error}", file=sys.stderr)
        return 1
    if not capture.calls:
        raise SetupError(f"{jobs[0].source} called no operator of Paddle's in this process")
    return 0


def _captured(request: Request) -> Capture:
    if catalogue.source(request.job.source).form is not Form.SCRIPT:
        return capturing.captured(request, {})
    # In this process, so that the script has its terminal and starts no later than it would by itself.
    bootstrap.load_paddle()
    from op_test_base.capture import running

    return running.record(request)


def _destination(args: argparse.Namespace) -> Path:
    out: Path = args.out or Path(Path(args.sources[0]).resolve().stem + SUFFIX)
    if out.suffix != SUFFIX:
        raise SetupError(f"the name {out} must end in {SUFFIX}, by which the other commands know a capture")
    if not args.out and any(source.endswith(SUFFIX) for source in args.sources):
        raise SetupError("name the merged file with --out")
    if not os.access(out.parent, os.W_OK) or out.is_dir():
        raise SetupError(f"cannot write {out}")
    ranks = os.environ.get("PADDLE_TRAINERS_NUM") or os.environ.get("WORLD_SIZE") or "1"
    rank = os.environ.get("PADDLE_TRAINER_ID") or os.environ.get("RANK") or "0"
    return out if ranks == "1" else out.with_suffix(f".rank{rank}{SUFFIX}")


def _say_what_it_holds(capture: Capture, out: Path) -> None:
    refused = [call for call in capture.calls if call.left_out]
    for call in refused[:SHOWN]:
        say(f"Left out: {call.op[:60]} at {call.origin.where or 'an unknown place'}: {call.left_out}")
    if len(refused) > SHOWN:
        say(f"... and {len(refused) - SHOWN} more, each with its reason in {out}")
    kernels = {kernel for kernel, _ in summary.launches(capture)}
    say(
        f"Wrote {out}: {len(capture.calls) - len(refused):,} distinct calls, "
        f"{summary.launches(capture).total():,} launches of {len(kernels)} kernels; "
        f"{sum(call.count for call in refused):,} calls left out."
    )


def _shape(text: str) -> tuple[str, list[int]]:
    if not (match := re.fullmatch(r"(.+)=\[?((?:\d{1,9}(?: *[,x] *\d{1,9})*)?)\]?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a shape, as in image=1,3,224,224")
    return match[1], list(map(int, re.findall(r"\d+", match[2])))
