from pathlib import Path

import pytest

from tests.helpers import run_pytest_on_ranks

pytestmark = pytest.mark.slow

# Two ranks have run int8 on each of these routes, and four would only compile them again.
_NOT_ROUTES = "not (test_int8_gives and backend)"


def files(*names):
    return [Path(__file__).with_name("ranks") / f"{name}.py" for name in names]


def test_two_ranks(subtests, tmp_path):
    run_pytest_on_ranks(
        subtests,
        2,
        tmp_path,
        *files("replicas", "shards", "sums", "small", "experts", "any_optimizer", "quantized"),
    )


def test_two_ranks_save_and_then_one_and_four_resume(subtests, tmp_path):
    run_pytest_on_ranks(subtests, 2, tmp_path, *files("state"))
    run_pytest_on_ranks(subtests, 1, tmp_path, *files("state"), "-k", "save_or_resume")
    run_pytest_on_ranks(
        subtests, 4, tmp_path, *files("state", "two_axes", "head"), "-k", _NOT_ROUTES
    )
