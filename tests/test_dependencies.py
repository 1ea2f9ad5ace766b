"""Every package that is imported is declared, and those whose internals are used are bounded."""

import ast
import json
import re
import sys
import tomllib
from importlib.metadata import packages_distributions, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
OWN = {"pmjoint", "tests", "validation", "benchmarks"}
INTERNALS = ["arviz-stats", "formulaic", "llvmlite", "numba", "nutpie", "pymc", "pytensor"]


def declared(extras):
    texts = [text for extra in extras for text in PROJECT["optional-dependencies"][extra]]
    found = {}
    for requirement in map(Requirement, PROJECT["dependencies"] + texts):
        found[canonicalize_name(requirement.name)] = requirement
        if requirement.name == PROJECT["name"]:
            found |= declared(requirement.extras)
    return found


def code_in(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    if path.suffix == ".ipynb":
        return ["".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "code"]
    return [text]


def imported(code):
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, level=0):
                yield module
            case ast.Call(func=function, args=[ast.Constant(value=str(module)), *_]):
                if ast.unparse(function).endswith(("importorskip", "import_module", "find_spec")):
                    yield module


@pytest.mark.parametrize(
    ("folder", "extras"),
    [
        ("pmjoint", ["jax"]),
        ("examples", []),
        ("validation", []),
        ("benchmarks", ["benchmarks"]),
        ("tests", ["test"]),
        ("docs", ["docs", "dask"]),
    ],
)
def test_every_import_is_declared(folder, extras):
    paths = [p for kind in ("py", "pyi", "md", "ipynb") for p in (ROOT / folder).rglob(f"*.{kind}")]
    assert paths
    allowed, providers, undeclared = set(declared(extras)), packages_distributions(), {}
    for path in paths:
        modules = {name.partition(".")[0] for code in code_in(path) for name in imported(code)}
        for module in modules - OWN - sys.stdlib_module_names:
            if allowed.isdisjoint(map(canonicalize_name, providers.get(module, [module]))):
                undeclared[module] = str(path)
    assert not undeclared


@pytest.mark.parametrize("name", INTERNALS)
def test_a_package_whose_internals_are_used_is_bounded_above(name):
    bounds = declared([])[name].specifier
    assert "<" in {bound.operator for bound in bounds}
    assert version(name) in bounds
