import signal
import socket

import pytest

from tests.helpers import assert_ended_with, run_pytest, run_ranks


@pytest.mark.parametrize(
    "which",
    [
        "quick",
        pytest.param("psgd and not quick", marks=pytest.mark.slow),
        pytest.param("not psgd and not quick", marks=pytest.mark.slow),
    ],
)
def test_on_8_host_devices(which, subtests):
    files = "tests/jax_opt/on_8_devices.py", "tests/jax_opt/on_odd_meshes.py"
    run_pytest(subtests, "-k", which, *files, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=8)


@pytest.mark.slow
def test_a_sharded_head_on_8_host_devices(subtests):
    file = "tests/jax_opt/head_on_8_devices.py"
    run_pytest(subtests, file, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=8)


@pytest.mark.slow
def test_two_processes_are_killed_and_resumed_on_one_and_three_devices(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        args = f"127.0.0.1:{free.getsockname()[1]}", tmp_path
    assert_ended_with(-signal.SIGKILL, run_ranks("tests.jax_opt.jax_ranks", 2, *args))
    assert_ended_with(0, run_ranks("tests.jax_opt.jax_ranks", 1, *args, JAX_NUM_CPU_DEVICES=3))
