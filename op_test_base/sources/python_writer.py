"""Python source for the functions and values of a test, without the module that they come from."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import keyword
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from op_test_base.core.errors import SetupError
from op_test_base.core.spelling import Code

import paddle

_NAMESPACES = (
    "paddle",
    "paddle.nn.functional",
    "paddle.linalg",
    "paddle.Tensor",
    "paddle._C_ops",
    "operator",
)
_AVAILABLE = {"paddle", "numpy", *sys.stdlib_module_names}


class PythonWriter:
    """Collects the imports and definitions that the expressions asked for depend on."""

    def __init__(self) -> None:
        self._imports: dict[str, None] = {}
        self._definitions: list[str] = []
        self._defined: set[str] = set()

    def text(self) -> str:
        return "\n".join(self._imports) + "\n\n\n" + "\n\n\n".join(self._definitions)

    def arguments(self, /, *args: Any, **kwargs: Any) -> str:
        named = (
            f"{key}={self.expression(value)}"
            if key.isidentifier() and not keyword.iskeyword(key)
            else f"**{{{key!r}: {self.expression(value)}}}"
            for key, value in kwargs.items()
        )
        return ", ".join([*map(self.expression, args), *named])

    def expression(self, value: Any) -> str:
        if isinstance(value, Code):
            return value
        if isinstance(value, (np.ndarray, np.generic)):
            return f"np.array({self.expression(value.tolist())}, {value.dtype.name!r})[()]"
        if isinstance(value, float) and not np.isfinite(value):
            return f"float('{value}')"
        if value is None or isinstance(value, (int, float, complex, str, slice, range, types.EllipsisType)):
            return repr(value)
        if isinstance(value, (list, tuple)):
            items = self.arguments(*value)
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            return f"dict({self.expression(list(value.items()))})"
        if isinstance(value, np.dtype):
            self._imports.update(
                {"import ml_dtypes  # it gives NumPy bfloat16": None} if value.kind == "V" else {}
            )
            return f"np.dtype({value.name!r})"
        if isinstance(value, paddle.dtype):
            return str(value)
        if isinstance(value, types.SimpleNamespace):
            self._imports["import types"] = None
            return f"types.SimpleNamespace({self.arguments(**vars(value))})"
        if value is resolve_name("paddle.base.core:VarDesc.VarType"):  # Paddle renames it as it changes mode
            return f"{self._member('paddle.base.core', 'VarDesc')}.VarType"
        if isinstance(value, functools.partial):
            self._imports["import functools"] = None
            return f"functools.partial({self.arguments(value.func, *value.args, **value.keywords)})"
        return self._public_name(value) or self._function(value)

    def _public_name(self, value: Any) -> str | None:
        name = getattr(value, "__name__", "")
        for namespace in (*_NAMESPACES, getattr(value, "__module__", None) or ""):
            if namespace.partition(".")[0] in _AVAILABLE:
                with contextlib.suppress(ImportError, AttributeError):
                    members = vars(sys.modules.get(namespace) or resolve_name(namespace))
                    for key in (name, *members):
                        if members.get(key, members) is value:
                            return self._member(namespace, key)
        return None

    def _member(self, namespace: str, name: str) -> str:
        if namespace in _NAMESPACES[:-1]:
            self._imports["import paddle"] = None
            return f"{namespace}.{name}"
        self._imports[f"from {namespace} import {name}"] = None
        return name

    def _function(self, value: Any) -> str:
        function = getattr(value, "__func__", value)
        if not inspect.isfunction(function):
            raise SetupError(f"{value!r} cannot be written into a script")
        node = _definition_of(function.__code__)
        names = {item.id for item in ast.walk(node) if isinstance(item, ast.Name)}
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = []
        captured = {
            name: function.__globals__[name]
            for name in names & _global_names(function.__code__) & set(function.__globals__)
        }
        captured |= inspect.getclosurevars(function).nonlocals
        if owner := captured.pop("__class__", None):  # it calls super()
            for item in ast.walk(node):
                if isinstance(item, ast.Attribute) and ast.unparse(item.value) == "super()":
                    inherited = {item.attr: getattr(super(owner, value.__self__), item.attr)}
                    item.value = ast.Name(f"parent_of_{owner.__name__}_{item.attr}")
                    captured[item.value.id] = types.SimpleNamespace(**inherited)
        for name, captive in sorted(captured.items()):
            self._define(name, captive)
        # Defaults were computed where the function was defined.
        node.args.defaults = [
            ast.parse(self.expression(item), mode="eval").body for item in function.__defaults__ or ()
        ]
        if isinstance(node, ast.Lambda):
            name = f"({ast.unparse(node)})"
        else:
            name = node.name
            self._definitions.append(ast.unparse(node))
        return self._bound(name, node, value.__self__) if inspect.ismethod(value) else name

    def _bound(self, function: str, node: ast.AST, owner: Any) -> str:
        used = {
            item.attr: None
            for item in ast.walk(node)
            if isinstance(item, ast.Attribute)
            and isinstance(item.value, ast.Name)
            and item.value.id == "self"
        }
        self._imports |= {"import functools": None, "import types": None}
        attributes = self.arguments(**{name: getattr(owner, name) for name in used})
        return f"functools.partial({function}, types.SimpleNamespace({attributes}))"

    def _define(self, name: str, value: Any) -> None:
        if name in self._defined:
            return
        self._defined.add(name)
        if not inspect.ismodule(value):
            expression = self.expression(value)
            if expression != name:
                self._definitions.append(f"{name} = {expression}")
        elif value.__name__.partition(".")[0] not in _AVAILABLE:
            raise SetupError(f"the call needs the module {value.__name__}, which a reproducer may not import")
        else:
            self._imports[f"import {value.__name__}" + f" as {name}" * (name != value.__name__)] = None


def _definition_of(code: types.CodeType) -> ast.FunctionDef | ast.Lambda:
    """`inspect.getsource` gives whole lines, and a table row may hold several lambdas."""
    tree = ast.parse(Path(code.co_filename).read_bytes())
    found: list[ast.FunctionDef | ast.Lambda] = [
        node
        for node in ast.walk(tree)
        if isinstance(node, (ast.FunctionDef, ast.Lambda))
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]
    return max(found, key=lambda node: len(set(_words(node)) & set(code.co_names)))


def _words(node: ast.AST) -> Iterator[str]:
    return (getattr(item, "id", None) or getattr(item, "attr", "") for item in ast.walk(node))


def _global_names(code: types.CodeType) -> set[str]:
    inner = (_global_names(constant) for constant in code.co_consts if inspect.iscode(constant))
    return set(code.co_names).union(*inner)
