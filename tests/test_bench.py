"""Rehearses the benchmarks at tiny sizes. No time is judged here."""

import json
import re

import jax
import pytest

from bench import _report, gpu
from bench.__main__ import NEED_TRANSFORMERS, SUITES
from bench._table import Table
from bench._timing import Contender, race
from tests.helpers import QUICK_COMPILE, ROOT, run_python


@pytest.mark.slow
def test_each_suite_measures_something(tmp_path):
    suites = [suite for suite in SUITES if suite not in gpu._SUITES + NEED_TRANSFORMERS]
    run_python("-m", "bench", "--small", "--out", tmp_path, *suites, **QUICK_COMPILE)
    tables = json.loads((tmp_path / "results.json").read_text())["tables"]
    assert len(tables) >= len(suites)
    for table in tables:
        assert any(isinstance(value, float) for value in table["rows"][-1].values()), table


@pytest.mark.slow
def test_the_visit_to_a_gpu(tmp_path):
    run_python("-m", "bench.gpu", "--small", "--out", tmp_path, **QUICK_COMPILE)
    assert "X·Xᵀ" in (tmp_path / "gpu.md").read_text("utf-8")
    results = json.loads((tmp_path / "training" / "results.json").read_text())
    assert results["machine"]["jax"] == jax.__version__
    assert results["tables"][0]["rows"][-1]["ms"] > 0


def test_a_crash_or_a_hang_is_reported():
    assert "FAILED" in gpu._section("crash", ["no_such_module"], 20).heading
    assert "TIMED OUT" in gpu._section("hang", ["timeit", "import time; time.sleep(60)"], 1).heading
    assert "NOT STARTED" in gpu._section("late", ["this"], 0).heading
    assert all((ROOT / "tests" / f"{name}.py").exists() for name in gpu._TEST_FILES)


@pytest.mark.slow
def test_the_tests_that_a_limit_cuts_off_are_named(tmp_path):
    bodies = {"quick": "pass", "hangs": "__import__('time').sleep(600)", "waits": "pass"}
    (tmp_path / "test_it.py").write_text(
        "".join(f"def test_{k}(): {v}\n" for k, v in bodies.items())
    )
    section = gpu._tests("it", [str(tmp_path / "test_it.py"), "--rootdir", str(tmp_path)], 20)
    assert re.findall(r"CUT OFF: .*::(\w+)", section.output) == ["test_hangs", "test_waits"]
    assert not section.is_ok


def test_plots(tmp_path):
    _report.save(
        [
            Table("a", [{"name": "x", "ratio": 2.0}]),
            Table("b", [], {"x": {1: 2.0, 2: 1.0}, "y": {1: 2.0, 2: 1.5}}),
        ],
        tmp_path,
    )
    assert {path.name for path in tmp_path.glob("*.png")} == {"ratios.png", "convergence.png"}


def test_a_broken_peer_is_reported_but_our_own_failure_is_raised():
    def broken():
        return Contender(lambda: 1 / 0)

    assert race({"peer": broken})["peer"].startswith("cannot run: ZeroDivisionError")
    with pytest.raises(ZeroDivisionError):
        race({"halfstep": broken})
