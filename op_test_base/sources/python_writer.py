"""Python source for the functions and values of a test, without the module that they come from."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import keyword
import sys
import types
from collections.abc import Collection, Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from op_test_base.backend.modes.sparse import sparse_op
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

    def __init__(self, taken: Collection[str] = ()) -> None:
        self._taken = taken  # the names that the script defines for itself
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
        if isinstance(value, types.SimpleNamespace) or _is_record(value):
            self._imports["import types"] = None
            return f"types.SimpleNamespace({self.arguments(**vars(value))})"
        if value is resolve_name("paddle.base.core:VarDesc.VarType"):  # Paddle renames it as it changes mode
            return f"{self._member('paddle.base.core', 'VarDesc')}.VarType"
        if value is sparse_op:  # a script has no trace to keep
            self._imports["import paddle"] = None
            return "(lambda name: getattr(paddle._C_ops, 'sparse_' + name))"
        if isinstance(value, sparse_op):
            return self._member("paddle._C_ops", value.__name__)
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
        self._unhook_classes(node, captured, getattr(value, "__self__", None))
        for item in ast.walk(node):
            if isinstance(item, ast.Name) and item.id in captured:
                item.id = self._free(item.id)
        for name, captive in sorted(captured.items()):
            self._define(self._free(name), captive)
        # Defaults were computed where the function was defined.
        node.args.defaults = [
            ast.parse(self.expression(item), mode="eval").body for item in function.__defaults__ or ()
        ]
        if isinstance(node, ast.Lambda):
            name = f"({ast.unparse(node)})"
        else:
            name = node.name = self._free(node.name)
            self._definitions.append(ast.unparse(node))
        if not inspect.ismethod(value):
            return name
        wrapped = [each.__code__ for each in captured.values() if inspect.isfunction(each)]
        sharing_self = [_definition_of(code) for code in wrapped if code.co_varnames[:1] == ("self",)]
        return self._bound(name, [node, *sharing_self], value.__self__)

    def _free(self, name: str) -> str:
        return f"{name}_of_test" if name in self._taken else name

    def _unhook_classes(self, node: ast.AST, captured: dict[str, Any], instance: Any) -> None:
        """A script has none of the test's classes, so each attribute that is read of one stands alone."""
        owners: dict[str, tuple[str, Any]] = {"type(self)": (type(instance).__name__, type(instance))}
        if defining := captured.pop("__class__", None):
            owners["super()"] = f"parent_of_{defining.__name__}", super(defining, instance)
        for name, captive in list(captured.items()):
            if inspect.isclass(captive) and captive.__module__.partition(".")[0] not in _AVAILABLE:
                owners[name] = name, captive
        for item in ast.walk(node):
            if isinstance(item, ast.Attribute) and (found := owners.get(ast.unparse(item.value))):
                item.value = ast.Name(f"{found[0]}_{item.attr}")
                captured[item.value.id] = types.SimpleNamespace(**{item.attr: getattr(found[1], item.attr)})
        for name in set(owners) - {item.id for item in ast.walk(node) if isinstance(item, ast.Name)}:
            captured.pop(name, None)

    def _bound(self, function: str, nodes: list[Any], owner: Any) -> str:
        used = {
            item.attr: None
            for node in nodes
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
            # `paddle._C_ops` calls itself by the name of another module.
            path = next((key for key in _NAMESPACES if sys.modules.get(key) is value), value.__name__)
            self._imports[f"import {path}" + f" as {name}" * (name != path)] = None


def _is_record(value: Any) -> bool:
    """An object that only holds values."""
    if callable(value) or inspect.ismodule(value) or not hasattr(value, "__dict__"):
        return False
    return all(name.startswith("__") for name in dir(type(value)))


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
