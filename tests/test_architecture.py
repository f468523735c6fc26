"""The directions in which the package may import, and the size of its public surface."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
from runner_support import qualify

import op_test_base
from op_test_base.device import internals
from op_test_base.runner import keeper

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
PRIVATE = re.compile(r"paddle\.(base\b|pir\.core|pir_utils|autograd\.ir_backward|(\w+\.)*_[a-zA-Z])")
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


def attributes(path):
    return [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Attribute)]


def test_private_names_of_paddle_sit_in_one_module():
    """The fluid layer stands apart: its job is to hand those names out."""
    for path in (ROOT / "op_test_base").rglob("*.py"):
        if path.name != "internals.py" and "fluid" not in path.parts:
            code = [*map(ast.unparse, attributes(path)), *imports(path)]
            assert not [name for name in code if PRIVATE.match(name)], path


def test_every_private_name_in_use_is_one_that_the_doctor_looks_for():
    tables = [*internals._NEEDED.items(), *internals._WANTED.items()]
    listed = {word for entry in tables for word in re.findall(r"\w+", " ".join(entry))}
    used = {
        node.attr
        for node in attributes(Path(internals.__file__))
        if re.match("_[^_]", node.attr)
        or PRIVATE.match(ast.unparse(node))
        or ast.unparse(node.value) in ("core", "executor", "framework", "unique_name")
    }
    # One that only an executor has, and one that is used only where it exists.
    assert used - listed == {"_executor_cache", "device_empty_cache"}


@pytest.mark.parametrize(
    ("name", "status"), [("pir_utils._switch_to_pir_", 2), ("base.core.create_or_get_global_tcp_store", 0)]
)
def test_the_doctor_names_what_this_paddle_lacks(tmp_path, name, status):
    assert internals.missing() == []
    # In the worker alone, which is the process that has a folder of its own.
    site = f"import os\nif '{keeper.FOLDER}' in os.environ:\n    import paddle\n    del paddle.{name}\n"
    (tmp_path / "sitecustomize.py").write_text(site)
    done = qualify(tmp_path, "doctor", "--device=cpu", PYTHONPATH=str(tmp_path))
    assert done.returncode == status and f"paddle.{name}" in done.stdout + done.stderr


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
