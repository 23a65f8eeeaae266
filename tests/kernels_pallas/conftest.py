import importlib.util

import jax
import pytest


@pytest.fixture(params=["mosaic", "triton"])
def compiler(request):
    if request.param == "mosaic" and jax.__version_info__ < (0, 11, 2):
        pytest.skip("Mosaic GPU needs jax 0.11.2")
    if request.param == "triton" and not importlib.util.find_spec("jax.experimental.pallas.triton"):
        pytest.skip("this jax has no Triton")
    return request.param
