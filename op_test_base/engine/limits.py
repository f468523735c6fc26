"""Which limit of the device file holds for a call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache

from op_test_base.backend import internals, signatures
from op_test_base.core.condition import Condition, Use
from op_test_base.core.errors import SetupError, did_you_mean
from op_test_base.core.operation import RESULT, UPSTREAM, Operation
from op_test_base.formats import device_file
from op_test_base.formats.device_file import Limit
from op_test_base.formats.globs import GlobIndex
from op_test_base.operators import facts


def limit_on(
    traits: Collection[str],
    kernels: Sequence[str],
    dtype: str | None,
    helpers: Callable[[], Sequence[str]] = tuple,
    operations: Callable[[], Sequence[Operation]] = tuple,
) -> Limit | None:
    """`helpers` finds the other kernels that the call would launch. It and `operations` are dear."""
    limits = [limit for limit in device_file.current().limits if limit.fits_traits(traits)]
    of_traits, helpers, operations = (
        [each for each in limits if not each.when.uses],
        cache(helpers),
        cache(operations),
    )

    def fits(limit: Limit, operation: Operation) -> bool:
        own = [kernel for kernel in kernels if facts.operator_of(kernel) == operation.name]
        return limit.covers([operation.name, *own], dtype) and limit.when.fits_arguments(operation.arguments)

    of_arguments = [each for each in limits if each.when.uses and (not each.dtypes or dtype in each.dtypes)]
    return (
        next((limit for limit in of_traits if limit.covers(kernels, dtype)), None)
        or next((limit for limit in of_arguments if any(fits(limit, each) for each in operations())), None)
        or next((limit for limit in of_traits if limit.covers(helpers(), dtype)), None)
    )


def check_conditions() -> None:
    """A condition on a parameter that none of its kernels has would hold for nothing, in silence."""
    stated = device_file.current()
    for limit in (limit for limit in stated.limits if limit.when.uses):
        operators = _operators(limit.kernels)
        for clause, line in zip(limit.when.clauses, limit.lines):
            for name, use in Condition((clause,)).uses:
                if mistake := _mistake(name, use, operators, ", ".join(limit.kernels)):
                    raise SetupError(f"{stated.path}, line {line}: {clause!r}: {mistake}")


@cache
def _operators(patterns: tuple[str, ...]) -> dict[str, dict[str, str]]:
    """The parameters of each operator that has a kernel of such a name."""
    index = GlobIndex(patterns)
    names = map(facts.operator_of, filter(index.matching, internals.registry.kernel_names()))
    return {name: _with_result(signatures.parameters(name)) for name in sorted(names)}


def _with_result(parameters: dict[str, str]) -> dict[str, str]:
    return (
        parameters | {name: "Tensor" for name in (RESULT, UPSTREAM) if name not in parameters}
        if parameters
        else {}
    )


def _mistake(name: str, use: Use, operators: dict[str, dict[str, str]], who: str) -> str | None:
    known = list(dict.fromkeys(each for parameters in operators.values() for each in parameters))
    if not known:
        hint = did_you_mean(who, internals.registry.kernel_names()) if not operators else "; use traits"
        return f"Paddle declares no parameters for {who}{hint}"
    if name not in known:
        listing = f"; it has {', '.join(known)}" if len(operators) == 1 else ""
        quotes = ", and a string needs quotes" if use is Use.VALUE else ""
        return f"{who} has no parameter `{name}`{did_you_mean(name, known) or listing + quotes}"
    kinds = {_kind(parameters[name]) for parameters in operators.values() if name in parameters}
    if use is Use.PRESENCE or any(use in _USES[kind][0] for kind in kinds):
        return None
    return f"`{name}` is {_USES[min(kinds)][1].format(name)}"


def _kind(declared: str) -> tuple[bool, bool]:
    """Whether a parameter of this C++ type holds tensors, and whether it is a list."""
    return "Tensor" in declared, "vector" in declared or "IntArray" in declared


_USES = {
    (False, False): ((Use.VALUE,), "a single value; compare it as it is"),
    (False, True): ((Use.VALUE, Use.LIST), "a list; write {0}[0] or len({0})"),
    (True, False): (
        (Use.TENSOR,),
        "a tensor; write {0}.ndim, {0}.size, {0}.dtype, {0}.shape[0] or {0} != none",
    ),
    (True, True): ((Use.LIST, Use.LIST_OF_TENSORS), "a list of tensors; write len({0}) or {0}[0].ndim"),
}
