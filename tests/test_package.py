import ast
import subprocess
import sys
from pathlib import Path

import jaxsvd

PACKAGE = Path(jaxsvd.__file__).parent
LAYERS = [
    "_base",
    "_operators",
    "_solvers",
    "_decompose",
    "_estimate",
    "_stats",
    "_align",
    "_structure",
    "_stored",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way_through_the_layers():
    for depth, layer in enumerate(LAYERS):
        allowed = tuple(f"jaxsvd.{lower}." for lower in LAYERS[: depth + 1])
        for path in (PACKAGE / layer).glob("*.py"):
            for name in imports(path):
                assert not name.startswith("jaxsvd") or f"{name}.".startswith(allowed), (path, name)


def test_only_the_lowest_layers_know_jax_sparse_and_nothing_uses_private_jax():
    for path in PACKAGE.rglob("*.py"):
        banned = ("jax._src",)
        if path.parent.name not in ("_base", "_operators"):
            banned += ("jax.experimental.sparse",)
        assert not [name for name in imports(path) if name.startswith(banned)], path


def test_loops_and_branches_are_those_of_control():
    raw = {f"lax.{f}" for f in ("scan", "fori_loop", "while_loop", "cond", "custom_linear_solve")}
    for path in set(PACKAGE.glob("*/*.py")) - {PACKAGE / "_base" / "control.py"}:
        nodes = ast.walk(ast.parse(path.read_text()))
        assert not raw & {ast.unparse(x) for x in nodes if isinstance(x, ast.Attribute)}, path


def test_no_module_imports_an_underscore_name_of_another():
    for path in PACKAGE.glob("*/*.py"):
        assert not [name for name in imports(path) if name.rpartition(".")[2][0] == "_"], path


def test_only_operators_know_their_classes_and_layouts():
    for layer in LAYERS[LAYERS.index("_decompose") : LAYERS.index("_stored")]:
        for path in (PACKAGE / layer).glob("*.py"):
            names = [name for name in imports(path) if name.startswith("jaxsvd._operators.")]
            assert not [name for name in names if "._operators.sparse" in name], path
            classes = {name.rpartition(".")[2] for name in names} - {"Operator"}
            for node in ast.walk(ast.parse(path.read_text())):
                assert getattr(node, "attr", None) != "layouts", path
                if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
                    assert not classes & set(ast.unparse(node.args[1]).split(" | ")), path


def test_experiments_use_only_public_names():
    for path in (Path(__file__).parents[1] / "experiments").rglob("*.py"):
        assert not [name for name in imports(path) if name.startswith("jaxsvd._")], path


def test_import_changes_no_setting_and_starts_no_backend():
    code = (
        "import jax; before = dict(jax.config.values); import jaxsvd;"
        "assert before.items() <= jax.config.values.items();"
        # This raises once a backend exists, as jax.distributed.initialize would.
        "jax.config.update('jax_num_cpu_devices', 2)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent).returncode == 0
