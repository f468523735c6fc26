"""The directions in which the package may import, and the size of its public surface."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import op_test_base
from op_test_base.device import internals

ROOT = Path(op_test_base.__file__).parents[1]
# Lowest first. A part may import its own layer and those before it.
LAYERS = [
    ["errors", "settings", "evidence", "device_file", "results", "dtypes", "case", "packages"],
    ["device"],
    ["modes"],
    ["checks"],
    ["sample", "make", "trial", "ledger", "examine"],
    ["defects", "accuracy", "declared", "differentiated", "plan", "generated", "generate", "classic"],
    ["op_test"],
    ["ranks", "compat", "repro"],
]
RANK = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}


def sources(part):
    path = ROOT / "op_test_base" / part
    return list(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]


def imports(path):
    """Dotted names, leaving out what is imported only for type checking."""
    tree = ast.parse(path.read_text("utf-8"))
    tree.body = [
        node
        for node in tree.body
        if not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test))
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def parts_imported(path):
    names = {name.split(".")[1] for name in imports(path) if name.startswith("op_test_base.")}
    return names - set(op_test_base.__all__)


def test_every_part_has_a_place():
    found = {
        path.stem
        for path in (ROOT / "op_test_base").iterdir()
        if path.stem[0] != "_" and path.name != "py.typed"
    }
    assert found == {*RANK, "runner", "report", "sim"}


@pytest.mark.parametrize("part", RANK)
def test_the_engine_imports_only_downwards(part):
    for path in sources(part):
        if path.name != "__main__.py":  # an entry point of a child process is part of the command line
            assert {name for name in parts_imported(path) if RANK.get(name, 99) > RANK[part]} == set(), path


@pytest.mark.parametrize("part", ["report", "sim"])
def test_reports_and_the_simulator_stand_apart_from_the_engine(part):
    for path in sources(part):
        assert parts_imported(path) <= {part, *LAYERS[0]}, path


def test_private_names_of_paddle_sit_in_one_module():
    private = re.compile(
        r"paddle\.(base\b|_[a-zA-Z]|pir_utils|autograd\.ir_backward)|\blibpaddle\.[A-Za-z_]\w*\("
    )
    for path in (ROOT / "op_test_base").rglob("*.py"):
        if path.name != "internals.py" and "compat" not in path.parts:
            code = [
                ast.unparse(node)
                for node in ast.walk(ast.parse(path.read_text("utf-8")))
                if isinstance(node, ast.Attribute)
            ]
            assert not [name for name in [*code, *imports(path)] if private.match(name)], path


def test_a_missing_private_name_is_reported(monkeypatch):
    assert internals.missing() == []
    monkeypatch.delattr("paddle.pir_utils.OldIrGuard")
    assert internals.missing() == ["paddle.pir_utils.OldIrGuard"]


def test_every_public_name_is_in_the_manual():
    manual = "\n".join(path.read_text("utf-8") for path in (ROOT / "docs").glob("*.md"))
    assert [name for name in op_test_base.__all__ if not re.search(rf"\b{name}\b", manual)] == []


def test_importing_the_base_class_patches_nothing():
    program = (
        "import sys; from op_test_base import OpTest; import paddle; "
        "assert not hasattr(paddle, 'NPUPlace'); "
        "assert not {'paddle.fluid', 'op_test', 'tests'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0
