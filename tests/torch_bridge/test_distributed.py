import signal

import pytest

from tests.helpers import assert_ended_with, run_ranks


@pytest.mark.slow
def test_two_ranks_are_killed_and_resumed_on_one_and_four(tmp_path):
    for count, code in [(2, -signal.SIGKILL), (1, 0), (4, 0)]:
        assert_ended_with(code, run_ranks("tests.torch_bridge.torch_ranks", count, tmp_path))


@pytest.mark.slow
def test_a_sharded_head_on_four_ranks(tmp_path):
    assert_ended_with(0, run_ranks("tests.torch_bridge.head_ranks", 4, tmp_path))
