"""Imports point one way, the extras are optional, and the reference is current."""

import ast
import graphlib
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import fisherjax as fj

ROOT = Path(__file__).parents[1]


def imports():
    """For each module, those of the package that it imports anywhere."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "fisherjax").rglob("*.py")
    }

    def targets(path):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    yield name if name in paths else node.module

    return {name: set(targets(path)) & set(paths) for name, path in paths.items()}


def test_imports_point_down_the_list_in_the_manual():
    table = (ROOT / "docs" / "architecture.md").read_text("utf-8").partition("\n## ")[0]
    rows = re.findall(r"(?m)^\| (`.*?) \|", table)
    depths = {
        "fisherjax." + name.strip("/").replace("/", "."): i
        for i, row in enumerate(rows)
        for name in re.findall(r"`([\w/]+)", row)
    }

    def depth(module):
        return next(i for name, i in depths.items() if f"{module}.".startswith(f"{name}."))

    for module, targets in imports().items():
        for target in targets if module != "fisherjax" else ():
            assert depth(module) <= depth(target), (module, target)


def test_no_folder_is_crowded_and_no_class_name_has_two_meanings():
    paths = [path for path in (ROOT / "fisherjax").rglob("*.py") if path.stem != "__init__"]
    assert max(Counter(path.parent for path in paths).values()) <= 15
    source = "".join(path.read_text("utf-8") for path in paths)
    names = Counter(re.findall(r"(?m)^class (\w+)", source))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_modules_import_each_other():
    graph = imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 100


@pytest.mark.thorough
def test_an_import_loads_no_extra_and_a_missing_one_is_named():
    script = """
import sys, jax
before = set(sys.modules)
import fisherjax as fj
print(sorted({"matplotlib", "optax", "pandas", "scipy", "tqdm"} & (set(sys.modules) - before)))
sys.modules.update(matplotlib=None, pandas=None)
for feature in lambda: fj.plot, fj.Fisher([[1.0]], ["a"]).to_pandas:
    try:
        feature()
    except ImportError as error:
        print(error)
"""
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    loaded, plot, pandas = found.stdout.splitlines()
    assert loaded == "[]"
    assert 'pip install ".[plot]"' in plot and 'pip install ".[pandas]"' in pandas


def test_the_manual_lists_every_public_name():
    page = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["page"]()
    assert page == (ROOT / "docs" / "api.md").read_text("utf-8"), "Run python docs/make_api.py"
    errors = (ROOT / "docs" / "errors.md").read_text("utf-8")
    for name in fj.__all__:
        assert f"# fj.{name}\n" in page or f"`{name}`" in errors, name
