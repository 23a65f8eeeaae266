import pytest
import torch

from tests.torch_bridge.helpers import needs_interpreter

ROUTES = [
    ("cpu", "cpu"),
    ("cpu", "xla"),
    pytest.param(("cuda", "auto"), marks=pytest.mark.gpu),
]


def on_its_device(device, backend):
    torch.manual_seed(0)
    with torch.device(device):
        yield backend


@pytest.fixture(params=ROUTES, ids="-".join)
def route(request):
    """The back end for each route, with new tensors on that route's device."""
    yield from on_its_device(*request.param)


@pytest.fixture(
    params=[*ROUTES, pytest.param(("cpu", "triton"), marks=needs_interpreter)], ids="-".join
)
def any_route(request):
    """The same with Triton's interpreter, for tests of few steps on small tensors."""
    yield from on_its_device(*request.param)
