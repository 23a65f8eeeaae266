"""Runs the Python in the README and the manual. A page's blocks share one namespace."""

import re

import pytest

from tests.helpers import ROOT

PAGES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", PAGES)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in PAGES[page]:
        if "import torch" in block:
            pytest.importorskip("torch")
        exec(compile(block, page, "exec"), namespace)
