"""The public names are exactly those in the manual, and imports point one way."""

import ast
import graphlib
import importlib
import re

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize("package", ["jax_opt", "torch_bridge"])
def test_the_reference_lists_every_public_name(package):
    module = pytest.importorskip(package, exc_type=ModuleNotFoundError)
    listed = re.findall(
        rf"^\| `{package}\.(\w+)", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE
    )
    assert sorted(set(listed) - {"flax"}) == sorted(
        module.__all__
    )  # which `import *` must not need
    losses = importlib.import_module(f"{package}.losses")
    assert all(
        f"`{name}(" in (ROOT / "docs" / "precision.md").read_text() for name in losses.__all__
    )


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("kernels_pallas", "jax_opt|torch_bridge|optax|torch"),
        ("jax_opt", "torch_bridge|torch"),
        ("tests/reference", "jax_opt|torch_bridge|kernels_pallas|jax|torch"),
    ],
)
def test_imports_point_one_way(folder, forbidden):
    for path in (ROOT / folder).rglob("*.py"):
        assert not re.findall(
            rf"^\s*(?:import|from) (?:{forbidden})\b", path.read_text(), re.MULTILINE
        ), path


def imports():
    """Each of the packages' modules, and those of them that it imports, at any depth of code."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for package in ("kernels_pallas", "jax_opt", "torch_bridge")
        for path in (ROOT / package).rglob("*.py")
    }
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in paths else node.module for name in names}
    return {module: imported & paths.keys() for module, imported in graph.items()}


def test_there_is_no_import_circle_among_modules_or_folders():
    def folder(module):
        return ".".join(module.split(".")[:2])

    folders = {}
    for module, imported in imports().items():
        folders.setdefault(folder(module), set()).update(
            set(map(folder, imported)) - {folder(module)}
        )
    for graph in (imports(), folders):
        assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_torch_bridge_sees_jax_opt_through_one_module():
    used = set().union(*(x for module, x in imports().items() if module.startswith("torch_bridge")))
    assert {name for name in used if name.startswith("jax_opt")} == {
        "jax_opt",
        "jax_opt._for_torch",
    }
