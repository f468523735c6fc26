"""The bodies of the test methods that a declared class is given."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

from op_test_base.backend.modes.guards import dygraph_on
from op_test_base.core import settings
from op_test_base.core.call import Call, Depth
from op_test_base.core.errors import did_you_mean
from op_test_base.core.subject import Subject
from op_test_base.engine.examiner import Examiner
from op_test_base.engine.session import Session
from op_test_base.formats.header import SUITE
from op_test_base.sampling.make import Make
from op_test_base.sources.declared import defects, same_defect
from op_test_base.sources.declared.description import (
    Check,
    Declared,
    forward_kernels,
    has_custom_operator,
    kernels_of,
)
from op_test_base.sources.declared.plan import Plan, class_seed
from op_test_base.sources.hand_written.checks import HandWritten

import paddle

__unittest = __tracebackhide__ = True


def open_session(test: Declared, subject: Subject, check: Check = Check.OUTPUT) -> Session:
    session = test._open(subject, forward_kernels(type(test), check))
    # The shipped suite names kernels that only some versions of Paddle have.
    session.require_kernels(checks_names=f"/{SUITE}/" not in f"/{defects.source_of(type(test))}")
    return session


def run_check(test: Declared, check: Check, dtype: str) -> None:
    with test._reporting():
        session = open_session(test, Subject(kernels_of(type(test), check), dtype), check)
        if test.reference is None and has_custom_operator(type(test)):
            session.refuse("a custom operator needs a `reference`, since Paddle's CPU does not have it.")
        plan = Plan(type(test), check, dtype)
        examiner = Examiner(session, runs_on_cpu(type(test)), same_defect.excuse(plan, session))
        examine(session, plan, examiner, plan.calls())
        if not test.evidence.samples:
            if listed := [entry for entry in defects.of_class(type(test)) if entry.concerns(check, dtype)]:
                test.skipTest(f"Paddle itself is wrong on every sample: {listed[0].reason}")
            hint = misspelling(type(test), "samples")
            session.refuse(f"no sample of {type(test).__name__} suits the {check} check{hint or '.'}")
        session.conclude()


def examine(session: Session, plan: Plan, examiner: Examiner, calls: Iterable[Call]) -> None:
    session.evidence.reference = plan.reference
    with dygraph_on(session.device):  # paddle.seed reaches only the current device
        paddle.seed(plan.seed)
        examiner.examine(calls)
    session.evidence.note_relaxed(plan.accuracy.reasons)


def runs_on_cpu(test_class: type[Declared]) -> bool:
    return not (test_class.passes or has_custom_operator(test_class))


def run_invalid(test: Declared, dtype: str) -> None:
    """Each invalid call must raise, and the kernel must still work afterwards."""
    with test._reporting():
        session = open_session(test, Subject(kernels_of(type(test), Check.OUTPUT), dtype))
        plan = Plan(type(test), Check.OUTPUT, dtype)
        valid = (
            call.at_depth(Depth.EACH_MODE) for call in itertools.islice(plan.calls(), len(session.tested))
        )
        Examiner(session, runs_on_cpu(type(test))).examine(itertools.chain(plan.invalid_calls(), valid))
        test.evidence.note_relaxed(plan.accuracy.reasons)
        session.conclude()


def run_hand_written(test: Declared, body: Callable[..., None], subject: Subject) -> None:
    assert subject.dtype
    if subject.large and settings.level() != "large":
        test.skipTest("runs only at the level large")
    with test._reporting():
        session = open_session(test, subject)
        engine = vars(test)["_by_hand"] = HandWritten(session)
        seed = class_seed(type(test), test._testMethodName)
        with dygraph_on(session.device), engine.running():
            paddle.seed(seed % 2**31)
            body(test, Make(subject.dtype, seed))
        session.conclude()


def run_declaration(test: Declared, mistake: str) -> None:
    with test._reporting():
        test._open(Subject()).refuse(f"{type(test).__name__} has no tests, since {mistake}")


def misspelling(test_class: type[Declared], name: str) -> str:
    """The end of a sentence, if the class has an attribute that looks like this one."""
    own = [
        key
        for base in test_class.__mro__
        if not base.__module__.startswith(("op_test_base", "unittest"))
        for key in vars(base)
    ]
    close = [key for key in own if not hasattr(Declared, key) and did_you_mean(key, [name], cutoff=0.75)]
    return f"; it has `{close[0]}`: did you mean `{name}`?" if close else ""
