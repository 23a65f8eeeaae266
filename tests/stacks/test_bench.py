"""The benchmarks that need transformers, on tiny models."""

import json

from bench.__main__ import NEED_TRANSFORMERS
from tests.helpers import run_python


def test_each_suite_measures_something(tmp_path):
    run_python("-m", "bench", "--small", "--out", tmp_path, *NEED_TRANSFORMERS)
    tables = json.loads((tmp_path / "results.json").read_text())["tables"]
    assert len(tables) == 10
    assert all(row["distance, in fp32's moves"] > 0 for row in tables[0]["rows"][1:])
    assert all(row["peak MB"] > 0 for table in tables[1:] for row in table["rows"])
