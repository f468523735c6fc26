"""The directions in which the package may import, and the size of its public surface."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from runner_support import qualify

import op_test_base
from op_test_base.backend import internals

PACKAGE = Path(op_test_base.__file__).parent
ROOT = PACKAGE.parent
# Lowest first. A part imports only itself and the rows before its own.
LAYERS = [
    ["dtypes", "operators"],
    ["core"],
    ["formats"],
    ["supervisor", "sim", "report", "oracle", "sampling"],
    ["explain"],
    ["bootstrap", "backend"],
    ["probes"],
    ["engine"],
    ["capture"],
    ["sources"],
    ["op_test"],
    ["ranks", "compat", "model"],
    ["runner"],
    ["tools"],
    ["cli"],
]
RANK = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}
PRIVATE = re.compile(r"paddle\.(base\b|pir\.core|pir_utils|autograd\.ir_backward|(\w+\.)*_[a-zA-Z])")
WITHOUT_PADDLE = ("core", "operators", "formats", "oracle", "sampling", "explain", "report", "supervisor")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path.name != "__main__.py"
}


def imports(path):
    """Dotted names, inside functions too, leaving out what is imported only for type checking."""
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


def modules_imported(path):
    names = {name if name in MODULES else name.rpartition(".")[0] for name in imports(path)}
    return names & set(MODULES) - {"op_test_base"}


def part_of(module):
    return module.split(".")[1]


def test_every_part_has_a_place():
    assert {part_of(module) for module in MODULES if "." in module} <= set(RANK)


def test_imports_point_one_way():
    upwards = [
        (module, other)
        for module, path in MODULES.items()
        for other in modules_imported(path)
        if part_of(other) != part_of(module) and RANK[part_of(other)] >= RANK[part_of(module)]
    ]
    # It is what has to come first, so it brings in the trace as soon as Paddle is there.
    assert upwards == [("op_test_base.bootstrap", "op_test_base.backend.trace")]


def test_there_is_no_circle_even_inside_a_folder():
    graphlib.TopologicalSorter({name: modules_imported(path) for name, path in MODULES.items()}).prepare()


def test_data_and_reports_need_no_paddle():
    names = [name for name in MODULES if "." in name and part_of(name) in WITHOUT_PADDLE]
    program = f"import sys, {', '.join(names)}; assert 'paddle' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_engine_knows_no_kernel_by_name():
    def words(path):
        constants = (
            node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Constant)
        )
        return {node.value for node in constants if isinstance(node.value, str)}

    kernels = set(internals.registry.registered_kernels()) - {"fc"}  # also two of NumPy's kinds of dtype
    found = {
        path.name: words(path) & kernels
        for part in ("engine", "oracle")
        for path in (PACKAGE / part).glob("*.py")
    }
    assert {name: named for name, named in found.items() if named} == {}
    assert words(PACKAGE / "operators" / "facts.py") & kernels


def test_the_shipped_suite_imports_only_public_names():
    public = {f"op_test_base.{name}" for name in op_test_base.__all__}
    internal = {
        (path.name, name)
        for path in (ROOT / "npu_tests").rglob("*.py")
        for name in imports(path)
        if name.startswith("op_test_base.") and ".".join(name.split(".")[:2]) not in public
    }
    assert internal == set()


def attributes(path):
    return [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Attribute)]


def test_private_names_of_paddle_sit_in_one_package():
    """The fluid layer stands apart: its job is to hand those names out."""
    for path in (ROOT / "op_test_base").rglob("*.py"):
        if not {"internals", "fluid"} & set(path.parts):
            code = [*map(ast.unparse, attributes(path)), *imports(path)]
            assert not [name for name in code if PRIVATE.match(name)], path


def test_every_private_name_in_use_is_one_that_the_doctor_looks_for():
    tables = [*internals.names._NEEDED.items(), *internals.names._WANTED.items()]
    listed = {word for entry in tables for word in re.findall(r"\w+", " ".join(entry))}
    used = {
        node.attr
        for path in Path(internals.__file__).parent.glob("*.py")
        for node in attributes(path)
        if re.match("_[^_]", node.attr)
        or PRIVATE.match(ast.unparse(node))
        or ast.unparse(node.value) in ("core", "executor", "framework", "unique_name")
    }
    # Those that only an instance has, and one that is used only where it exists.
    of_a_loaded_layer = {
        "_parameters",
        "_buffers",
        "_is_test",
        "_persistable_var_name_dict",
        "_suffix_varname_dict",
    }
    of_others = {"_executor_cache", "_program", "_var_name"}
    assert used - listed == {*of_a_loaded_layer, *of_others, "device_empty_cache"}


@pytest.mark.parametrize(
    ("name", "status"), [("pir_utils._switch_to_pir_", 2), ("base.core.create_or_get_global_tcp_store", 0)]
)
def test_the_doctor_names_what_this_paddle_lacks(tmp_path, name, status):
    assert internals.names.missing() == []
    # Once a worker has been forked with Paddle in it.
    remove = f"'paddle' in sys.modules and exec('import paddle; del paddle.{name}')"
    site = f"import os, sys\nos.register_at_fork(after_in_child=lambda: {remove})\n"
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
