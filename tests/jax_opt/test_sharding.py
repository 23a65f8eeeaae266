from tests.helpers import run_python


def test_on_8_host_devices():
    arguments = (
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "tests/jax_opt/on_8_devices.py",
    )
    assert " passed" in run_python(*arguments, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=8).stdout
