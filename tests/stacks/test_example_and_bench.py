"""The example, and the benchmarks that need transformers, on tiny models."""

import json
import re

from bench.__main__ import NEED_TRANSFORMERS
from tests.helpers import ROOT, run_python
from tests.stacks.helpers import llama
from tests.stacks.trl_trainers import tokenizer


def test_the_example_trains_and_resumes(tmp_path):
    for part in (llama(), tokenizer()):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text("a b c d " * 1100)
    command = ROOT / "examples/finetune_gpt2.py", "text", "--model", "model", "--steps"
    outputs = [run_python(*command, steps, cwd=tmp_path).stdout for steps in (10, 20)]
    first, second = (re.search(r"([\d.]+) before, ([\d.]+) after", x).groups() for x in outputs)
    assert float(second[1]) < float(first[1]) < float(first[0])
    assert [path.name for path in tmp_path.glob("finetuned/checkpoint-*")] == ["checkpoint-20"]


def test_each_suite_measures_something(tmp_path):
    run_python("-m", "bench", "--small", "--out", tmp_path, *NEED_TRANSFORMERS)
    tables = json.loads((tmp_path / "results.json").read_text())["tables"]
    assert len(tables) == 8
    assert all(row["peak MB"] > 0 for table in tables for row in table["rows"])
