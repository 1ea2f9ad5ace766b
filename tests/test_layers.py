"""Imports run one way, and importing the package loads none of it."""

import ast
import subprocess
import sys
from pathlib import Path

import pmjoint

LAYERS = [
    "errors", "arguments", "internals", "parallel", "data", "components", "description", "spec",
    "design",
    "priors", "quadrature", "curves", "kernel", "integration", "pilot", "model", "posterior",
    "prediction", "sampling", "simulation", "accuracy", "checks", "workflows",
    "datasets", "plots",
]  # fmt: skip


def test_no_module_imports_from_a_later_layer():
    root = Path(pmjoint.__file__).parent
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        own = LAYERS.index(path.relative_to(root).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("pmjoint."):
                assert LAYERS.index(node.module.split(".")[1]) <= own, (
                    f"{path} imports {node.module}"
                )


def test_names_load_on_first_use():
    code = "import sys, pmjoint; assert not {'pymc', 'numba', 'arviz'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(getattr(pmjoint, name) for name in pmjoint.__all__)
