"""The expressions of `-k`, as pytest has them: words, `and`, `or`, `not` and brackets."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable

from op_test_base.core.errors import SetupError

_TOKEN = re.compile(r"[()]|[^\s()]+")
_MOST_TOKENS = 1000


def matcher(expression: str) -> Callable[[Iterable[str]], bool]:
    """Says whether a test with these names is wanted. A word matches any name that contains it."""
    tokens = _TOKEN.findall(expression)
    if not tokens:
        return lambda names: True
    source = " ".join(
        token if token in ("and", "or", "not", "(", ")") else f"[{token.lower()!r}]" for token in tokens
    )
    try:
        tree = ast.parse(source, mode="eval").body if len(tokens) <= _MOST_TOKENS else None
        _holds(tree, [])
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise SetupError(
            f"-k {expression[:200]!r} is not an expression of words, and, or, not and brackets"
        ) from None
    return lambda names: _holds(tree, [name.lower() for name in names])


def _holds(node: ast.expr | None, names: list[str]) -> bool:
    match node:
        case ast.BoolOp(op=operator, values=parts):
            return (all if isinstance(operator, ast.And) else any)([_holds(part, names) for part in parts])
        case ast.UnaryOp(operand=operand):
            return not _holds(operand, names)
        case ast.List(elts=[ast.Constant(value=str(word))]):
            return any(word in name for name in names)
    raise ValueError(node)
