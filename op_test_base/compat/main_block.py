"""Vendors run each file as a script, so its tests count on the settings in its block for `__main__`."""

from __future__ import annotations

import ast
import contextlib
from pathlib import Path

import paddle

_SETTINGS = ("enable_static", "disable_static", "set_device", "set_default_dtype", "set_flags", "seed")


def apply_settings(path: Path) -> None:
    """Those that come before `unittest.main()`, with constants for arguments. Nothing else is run."""
    source = path.read_bytes() if path.suffix == ".py" else b""
    for block in ast.parse(source).body if b"__main__" in source else ():
        if isinstance(block, ast.If) and ast.unparse(block.test) == "__name__ == '__main__'":
            for statement in block.body:
                if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
                    owner, _, name = ast.unparse(call.func).rpartition(".")
                    if name == "main":
                        return
                    if owner in ("paddle", "paddle.device") and name in _SETTINGS and not call.keywords:
                        with contextlib.suppress(ValueError):  # no constant, or a setting of another build
                            getattr(paddle, name)(*map(ast.literal_eval, call.args))
