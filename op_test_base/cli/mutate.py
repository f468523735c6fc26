"""`npu-qualify mutate`: plant faults in the simulated NPU, one at a time, and count those the tests catch."""

from __future__ import annotations

import argparse
import json
import os
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from op_test_base import bootstrap
from op_test_base.cli import options
from op_test_base.core import settings
from op_test_base.core.errors import SetupError, did_you_mean
from op_test_base.formats.files import move_aside, replacing
from op_test_base.report import coverage
from op_test_base.runner import pool, targets
from op_test_base.sim import control, faults
from op_test_base.sim import settings as sim_settings
from op_test_base.tools.mutate import mutants
from op_test_base.tools.mutate.campaign import Campaign
from op_test_base.tools.mutate.mutants import Exclusion, LeftOut, Mutant
from op_test_base.tools.mutate.score import Score

_UNREACHABLE = LeftOut(Exclusion.NOT_SIMULATED, "no call reaches a working kernel; `coverage` says why")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="test files or folders (default: the shipped suite)")
    add("--kernel", action="append", default=[], metavar="NAME", help="only this kernel; may be repeated")
    add(
        "--fault",
        action="append",
        default=[],
        help="only this fault, fault:trigger, row or line of the report; may be repeated",
    )
    add("--sample", type=options.whole(1), metavar="N", help="only N mutants, drawn at random")
    add(
        "--conditions",
        type=int,
        choices=(2, 3),
        help="plant only faults on so many random conditions: --sample of them, or one for each kernel",
    )
    add("--seed", type=int, default=0, help="decides the sample, and which faults take turns (default: 0)")
    add("-n", dest="workers", type=options.whole(1), help="processes (default: one for each core)")
    add("--timeout", type=options.seconds, default=300.0, metavar="S", help="for a test without a fault")
    add("--keep-base-class", action="store_true", help="let `import op_test` find the files' own, not ours")
    add("--out", type=Path, metavar="JSON", help="write every mutant's verdict to this file")


def main(args: argparse.Namespace) -> int:
    """0 if every mutant was caught, 1 if any was missed."""
    if args.conditions and args.fault:
        raise SetupError("--conditions draws its own faults, and takes no --fault")
    for fault in args.fault:
        if not _is_group(fault) and fault not in faults.FAULTS:
            faults.spell_out_fault(fault)
    if args.out and (args.out.is_dir() or not os.access(args.out.parent, os.W_OK)):
        raise SetupError(f"cannot write the file {args.out}")
    files = targets.find(args.paths)
    if not files:
        raise SetupError(f"no test*.py file in {', '.join(args.paths)}")
    kernel_list = os.environ.get(sim_settings.KERNELS)
    command = ["env", f"{sim_settings.KERNELS}={kernel_list}"] if kernel_list else []
    variables, offered = _load_device(args)
    with pool.started(
        variables, args.workers or len(os.sched_getaffinity(0)), timeout=args.timeout
    ) as workers:
        campaign = Campaign(workers, files)
        tested = campaign.survey()
        # The shipped suite answers for every kernel of the device; other files for those that they test.
        names = args.kernel or [name for name in offered if not args.paths or name in tested]
        if args.conditions:
            chosen, left_out = _on_conditions(campaign, list(dict.fromkeys(names)), args)
        else:
            chosen, left_out = _choose([offered[name] for name in dict.fromkeys(names)], args)
        if not chosen:
            raise SetupError(_why_nothing(left_out, campaign))
        campaign.mutate(chosen)

    command += ["npu-qualify", "mutate", *args.paths, *["--keep-base-class"] * args.keep_base_class]
    score = Score(chosen, left_out, campaign, command)
    if args.out:
        if kept := move_aside(args.out.parent, [args.out.name]):
            print(f"The earlier {args.out.name} was moved to {kept}")
        with replacing(args.out) as file:
            file.write(json.dumps(score.to_dict(), indent=1) + "\n")
    print(*score.lines(), sep="\n")
    return 1 if score.missed() else 0


def _load_device(args: argparse.Namespace) -> tuple[dict[str, str], dict[str, control.Kernel]]:
    """The variables of the workers, and the kernels that the simulator offers."""
    if os.environ.get(sim_settings.FAULT):
        raise SetupError(f"mutate plants the faults itself: unset {sim_settings.FAULT}")
    # A fatal fault is tried in a fork, which a pool of threads does not survive.
    chosen = {settings.DEVICE: "sim", **dict.fromkeys(pool.THREAD_VARIABLES, "1")}
    variables = pool.worker_variables(**chosen, **{settings.KEEP_BASE_CLASS: "1" * args.keep_base_class})
    os.environ.setdefault("GLOG_minloglevel", "1")
    bootstrap.load_paddle()
    offered = control.kernels()
    if unknown := [name for name in args.kernel if name not in offered]:
        raise SetupError(
            f"the simulated NPU has no kernel {', '.join(unknown)}{did_you_mean(unknown[0], offered)}"
        )
    return variables, offered


def _choose(kernels: Sequence[control.Kernel], args: argparse.Namespace) -> tuple[list[Mutant], list[Mutant]]:
    """The mutants to run, and those that are left out."""
    found: dict[str, Mutant] = {}
    for kernel in kernels:
        own = list(mutants.of_kernel(kernel, args.seed))
        own += [mutant for mutant in mutants.of_the_field() if mutant.kernel == kernel.name]
        for fault in args.fault:
            named = [mutant for mutant in own if fault in (mutant.row, mutant.fault, mutant.group)]
            # One that this seed does not give the kernel can still be asked for in full.
            if not named and not _is_group(fault):
                named = [mutants.by_name(kernel, fault)]
            found.update({str(mutant): mutant for mutant in named})
        if not args.fault:
            found.update({str(mutant): mutant for mutant in own})
    unreachable = {} if args.paths else coverage.untested(targets.suite_folder())
    for name, mutant in found.items():
        if not mutant.left_out and {mutant.kernel, f"{mutant.kernel}:{mutant.trigger}"} & unreachable.keys():
            found[name] = replace(mutant, left_out=_UNREACHABLE)
    chosen = [mutant for mutant in found.values() if not mutant.left_out]
    if args.sample and args.sample < len(chosen):
        drawn = set(random.Random(args.seed).sample(chosen, args.sample))
        chosen = [mutant for mutant in chosen if mutant in drawn]
    return chosen, [mutant for mutant in found.values() if mutant.left_out]


def _on_conditions(
    campaign: Campaign, names: list[str], args: argparse.Namespace
) -> tuple[list[Mutant], list[Mutant]]:
    total = args.sample or len(names)
    # Some kernels will allow no such fault, so a few more are surveyed than are needed.
    names = random.Random(args.seed).sample(names, min(len(names), total + total // 8 + 1))
    calls = campaign.accepted_calls(names, args.seed)
    found = list(dict.fromkeys(mutants.on_conditions(calls, args.conditions, total, args.seed)))
    return [each for each in found if not each.left_out], [each for each in found if each.left_out]


def _is_group(fault: str) -> bool:
    return fault in (*faults.ROWS, mutants.FIELD) or fault.endswith(" only")


def _why_nothing(left_out: Sequence[Mutant], campaign: Campaign) -> str:
    if left_out and left_out[0].left_out:
        return f"no such mutant can be planted: {left_out[0].left_out.reason}"
    broken = [f"; {file}: {reason}" for file, reason in campaign.broken.items()]
    return "no passing test runs a kernel of the simulated NPU" + "".join(broken)
