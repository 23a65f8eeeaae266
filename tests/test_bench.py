"""Rehearses the benchmarks at tiny sizes. No time is judged here."""

import importlib

import pytest

from bench.__main__ import SUITES
from bench._options import Options
from bench._timing import Contender, race


@pytest.mark.parametrize("suite", SUITES)
def test_each_suite_measures_something(suite):
    tables = list(importlib.import_module(f"bench.{suite}").run(Options(small=True)))
    assert tables
    for table in tables:
        assert any(isinstance(value, float) for row in table.rows for value in row.values())
        assert table.title in table.markdown()


def test_a_broken_peer_is_reported_but_our_own_failure_is_raised():
    def broken():
        return Contender(lambda: 1 / 0)

    assert race({"peer": broken})["peer"].startswith("cannot run: ZeroDivisionError")
    with pytest.raises(ZeroDivisionError):
        race({"halfstep": broken})
