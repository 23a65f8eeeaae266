"""The public names are exactly those in the manual, and imports point one way."""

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
    assert sorted(listed) == sorted(module.__all__)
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
