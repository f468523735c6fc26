"""In a worker: calls that Paddle accepts, found by changing a test's examples blindly.

No choice of the test's space is consulted, so these calls can show what the space lacks.
"""

from __future__ import annotations

import contextlib
import copy
import gc
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from random import Random
from typing import Any

import numpy as np

from op_test_base import dtypes
from op_test_base.backend import current
from op_test_base.backend.errors import Caught
from op_test_base.core.call import Call, Depth
from op_test_base.core.sample import Sample
from op_test_base.core.vocabulary import Status
from op_test_base.engine.context import Context
from op_test_base.engine.judging import judge_call
from op_test_base.formats import schema
from op_test_base.runner.collector import Task
from op_test_base.sampling.classes import log_uniform
from op_test_base.sim import control
from op_test_base.sources.declared.description import function_of
from op_test_base.sources.declared.source import DeclaredSource
from op_test_base.sources.source import source_of
from op_test_base.supervisor import child
from op_test_base.supervisor.process import Died, Process
from op_test_base.tools.mutate.orders import Survey, Terms

_LONGEST, _MOST_ELEMENTS = 4096, 1 << 18
_SEEDS, _FORKS, _SECONDS = 12, 4, 5.0
_ATTEMPTS = 4  # for each call that is wanted


def run(task: Task) -> str:
    """A blind change may crash a kernel of Paddle's, so they are tried in forks."""
    survey, found = schema.loads(Survey, task.argument), list[Terms]()
    source = source_of(task.case())
    child.allow(None)
    for fork in range(_FORKS if isinstance(source, DeclaredSource) else 0):

        def send(channel: Connection, seed: str = f"{survey.seed} {fork}") -> None:
            gc.disable()  # an earlier test's executor would wait for its threads as it is freed
            assert isinstance(source, DeclaredSource)
            calls = accepted(source, survey.kernel, Random(seed), _ATTEMPTS * survey.count)
            for _, terms in itertools.islice(calls, survey.count - len(found)):
                channel.send(terms)
            channel.send(None)

        with contextlib.suppress(Died), contextlib.closing(Process.fork(send)) as process:
            while (terms := process.receive(_SECONDS)) is not None:
                found.append(terms)
            break
    return schema.dumps(found)


def accepted(
    source: DeclaredSource, kernel: str, rng: Random, attempts: int, is_kept: Callable[[Terms], bool] = bool
) -> Iterator[tuple[Call, Terms]]:
    """Each with the arguments that the kernel got. Those that are kept are changed further."""
    context = Context(current(), source.subject, runs_on_cpu=False)
    with source.environment():
        own = (call.sample for call in source.plan.usual_calls() if call.sample and call.elements)
        samples = [each for each in itertools.islice(own, _SEEDS) if not (each.keeps_layout or each.is_once)]
        plain = [each for each in samples if not each.label] or samples
        kept: list[Sample] = []
        for number in range(attempts if plain else 0):
            with (
                Caught(),
                np.errstate(all="ignore"),
            ):  # most changes make no sense to the reference, or to Paddle
                sample = rng.choice(kept if kept and rng.random() < 0.85 else plain)
                for _ in range(rng.choice([1, 1, 2])):
                    sample = _changed(sample, function_of(source.plan.test, "api"), rng)
                sample.is_real_size = True
                builder = source.plan.builder(sample, f"blind {number}", Depth.ONE_MODE)
                call = next(builder.of(source.plan.check)) if builder else None
                if call is None or call.elements > 4 * _MOST_ELEMENTS or "nonfinite" in call.traits:
                    continue
                with control.arguments(kernel) as launches:
                    outcome = judge_call(call, context)
                if outcome.status is Status.PASS and outcome.compared and launches:
                    kept += [sample] * is_kept(launches[0])
                    yield call, launches[0]


def _changed(sample: Sample, api: Any, rng: Random) -> Sample:
    change = rng.choice([_resized] * 5 + [_with_another_argument] * 3 + [_of_another_rank, _rescaled])
    return change(copy.copy(sample), api, rng)


def _arrays(sample: Sample) -> list[np.ndarray]:
    return [array for _, _, array in sample.arrays()]


def _like(array: np.ndarray, shape: list[int], rng: Random) -> np.ndarray:
    if np.prod(shape) > _MOST_ELEMENTS:
        raise ValueError("too large")
    if list(array.shape) == shape:
        return array
    random, wide = np.random.default_rng(rng.getrandbits(32)), dtypes.widen(array)
    if array.dtype.kind in "iub" or wide.min() == wide.max():
        return np.asarray(random.choice(array.ravel(), shape))
    return dtypes.narrow(random.uniform(wide.real.min(), wide.real.max(), shape), array.dtype)


def _map_numbers(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map_numbers(item, change) for item in value)
    return change(value) if isinstance(value, (int, float)) else value


def _resized(sample: Sample, api: Any, rng: Random) -> Sample:
    """Axes of one length often have to agree, and so may a number that equals it."""
    arrays = _arrays(sample)
    lengths = [length for array in arrays for length in array.shape]
    if not lengths:
        return _with_another_argument(sample, api, rng)
    old, share = rng.choice(lengths), rng.choice([1, 1, 1, 0.5])
    new = rng.choice([log_uniform(1, _LONGEST, rng), log_uniform(1, 64, rng), rng.choice(lengths)])
    shapes = [
        [new if length == old and rng.random() < share else length for length in array.shape]
        for array in arrays
    ]
    sample = sample.with_arrays([_like(array, shape, rng) for array, shape in zip(arrays, shapes)])
    if old > 1 and rng.random() < 0.5:
        sample.args = _map_numbers(
            sample.args, lambda number: new if type(number) is int and number == old else number
        )
    return sample


def _of_another_rank(sample: Sample, api: Any, rng: Random) -> Sample:
    arrays = _arrays(sample)
    rank = rng.choice([array.ndim for array in arrays])
    axis, added = rng.choice([0, 0, rng.randint(0, rank)]), rng.choice([[], [rng.randint(1, 4)]])
    shapes = [
        [*each.shape[:axis], *added, *each.shape[axis + (not added) :]]
        if each.ndim == rank
        else list(each.shape)
        for each in arrays
    ]
    return sample.with_arrays([_like(array, shape, rng) for array, shape in zip(arrays, shapes)])


def _rescaled(sample: Sample, api: Any, rng: Random) -> Sample:
    arrays = _arrays(sample)
    at = rng.choice([at for at, array in enumerate(arrays) if dtypes.is_inexact(array.dtype)])
    wide = dtypes.widen(arrays[at])
    changed = wide * 2 ** rng.uniform(-8, 8) if rng.random() < 0.7 else wide + rng.uniform(-4, 4)
    arrays[at] = dtypes.narrow(changed, arrays[at].dtype)
    return sample.with_arrays(arrays)


def _with_another_argument(sample: Sample, api: Any, rng: Random) -> Sample:
    """Also one that the sample leaves at its default. Words come from the function's documentation."""
    args, kwargs = list(sample.args), dict(sample.kwargs)
    with contextlib.suppress(ValueError, TypeError):  # a function of C++ has no signature
        for each in list(inspect.signature(api).parameters.values())[len(args) :]:
            if isinstance(each.default, (int, float, str)) and rng.random() < 0.3:
                kwargs.setdefault(each.name, each.default)
    places = [(args, at) for at in range(len(args))] + [(kwargs, name) for name in kwargs]
    holder: Any
    holder, key = rng.choice([(each, at) for each, at in places if each[at] is not None])  # type: ignore[call-overload, index]
    if isinstance(holder[key], str):
        holder[key] = rng.choice(re.findall(r"""['"`](\w+)['"`]""", api.__doc__ or "") or [holder[key]])
    elif isinstance(holder[key], np.ndarray):
        holder[key] = None
    elif isinstance(holder[key], list) and holder[key] and rng.random() < 0.3:
        holder[key] = rng.choice([holder[key][:-1], [*holder[key], copy.copy(holder[key][-1])]])
    else:
        is_list = isinstance(holder[key], (list, tuple))
        holder[key] = _map_numbers(
            holder[key], lambda each: each if is_list and rng.random() < 0.5 else _another(each, rng)
        )
    sample.args, sample.kwargs = tuple(args), kwargs
    return sample


def _another(number: float, rng: Random) -> float:
    if isinstance(number, bool):
        return not number
    if isinstance(number, int):
        return rng.choice([rng.randint(-4, 8), number + rng.choice([-1, 1]), log_uniform(1, 256, rng)])
    return float(np.float32(rng.choice([number * 2 ** rng.uniform(-2, 2), rng.uniform(-2, 2)])))
