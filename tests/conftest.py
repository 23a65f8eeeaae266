import os
import shutil
from pathlib import Path

import pytest

# The CUDA plugin is installed to compile for a GPU, and complains when it finds none.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # It would also refuse to load without cuDNN, which compiling does not need.
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# torch's idle threads would spin, and take the cores of the tests that run beside them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Most of the time goes to compiling. Set here, the cache also reaches tests in subprocesses.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")

import hypothesis
import jax

from bench._timing import sees_a_gpu

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=20
)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Most of the time goes to compiling each case of a test, so `make test` takes only one."""
    seen = set()
    for item in items:
        if not (item.get_closest_marker("slow") or item.get_closest_marker("gpu")):
            if (test := item.nodeid.partition("[")[0]) in seen:
                item.add_marker("later_case")
            seen.add(test)


def pytest_runtest_setup(item):
    framework = "torch" if item.path.parent.name == "torch_bridge" else "jax"
    if item.get_closest_marker("gpu") and not sees_a_gpu(framework):
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["xla", "cpu", "pallas"])
def backend(request):
    """Each back end. With a GPU, xla and pallas run on it; without, pallas is interpreted."""
    with jax.default_device(jax.devices("cpu" if request.param == "cpu" else None)[0]):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
