"""Runs the Python in the README and the manual. A page's blocks share one namespace."""

import pytest

from tests.helpers import ROOT, python_blocks

PAGES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    # tests/stacks runs the recipes, each on a model of its own.
    if path.name != "recipes.md" and (blocks := python_blocks(path.read_text("utf-8")))
}


@pytest.mark.parametrize("page", PAGES)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in PAGES[page]:
        if "import torch" in block:
            pytest.importorskip("torch")
        exec(compile(block, page, "exec"), namespace)
