"""Rehearses the benchmarks at tiny sizes. No time is judged here."""

import json
import re
import sys

import jax
import pytest

from bench import _report, _timing, gpu
from bench.__main__ import NEED_TRANSFORMERS, SUITES, main
from bench._table import Table
from bench._timing import Contender, race
from tests.helpers import QUICK_COMPILE, ROOT, run_python


@pytest.mark.slow
def test_each_suite_measures_something(tmp_path):
    in_the_visit = {job.args[0] for stage in gpu._stages(tmp_path, True) for job in stage.jobs}
    suites = [suite for suite in SUITES if suite not in {*in_the_visit, *NEED_TRANSFORMERS}]
    run_python("-m", "bench", "--small", "--out", tmp_path, *suites, **QUICK_COMPILE)
    tables = json.loads((tmp_path / "results.json").read_text())["tables"]
    assert len(tables) >= len(suites)
    for table in tables:
        assert any(isinstance(value, float) for value in table["rows"][-1].values()), table


@pytest.mark.slow
def test_the_visit_to_a_gpu(tmp_path):
    run_python("-m", "bench.gpu", "--small", "--out", tmp_path, **QUICK_COMPILE)
    assert "Everything ran and passed" in (tmp_path / "gpu.md").read_text("utf-8")
    results = json.loads((tmp_path / "training" / "results.json").read_text())
    assert results["machine"]["jax"] == jax.__version__
    assert results["tables"][0]["rows"][-1]["ms"] > 0


def test_a_crash_or_a_hang_is_reported():
    assert "FAILED" in gpu._section("crash", ["no_such_module"], 20).heading
    assert "TIMED OUT" in gpu._section("hang", ["timeit", "import time; time.sleep(60)"], 1).heading
    assert "NOT STARTED" in gpu._section("late", ["this"], 0).heading


def test_the_visit_cannot_end_before_what_matters_most():
    stages = gpu._stages(ROOT, small=False)
    titles = [stage.jobs[-1].args[0] for stage in stages[:3]]
    assert titles == ["The Triton kernels' tests, part 15/15", "step", "training"]
    assert sum(stage.seconds for stage in stages[:3]) < gpu._VISIT_SECONDS
    arguments = (x for stage in stages for job in stage.jobs for x in job.args[1])
    assert all((ROOT / x).exists() for x in arguments if x.endswith(".py"))


@pytest.mark.parametrize("stage", [1, 3], ids=["a suite", "tests"])
@pytest.mark.slow
def test_the_visit_fails_where_torch_sees_no_gpu(tmp_path, monkeypatch, stage):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    section = gpu._stages(tmp_path, small=False)[stage].jobs[0](300)
    assert "NOT RUN: no GPU is seen by torch; stopped" in section.heading
    assert not section.is_ok


@pytest.mark.parametrize(("seeing", "suite"), [("jax", "step"), ("torch", "adamw")])
def test_no_framework_is_timed_on_the_cpu_while_the_other_has_a_gpu(
    tmp_path, monkeypatch, seeing, suite
):
    monkeypatch.setattr(_timing, "sees_a_gpu", lambda framework: framework == seeing)
    monkeypatch.setattr(sys, "argv", ["bench", suite, "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match=f"{suite}: NOT RUN"):
        main()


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
