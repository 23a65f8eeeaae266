import pytest
import torch


@pytest.fixture(
    params=[
        ("cpu", "cpu"),
        ("cpu", "xla"),
        pytest.param(("cuda", "auto"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def route(request):
    """The back end for each route, with new tensors on that route's device."""
    device, backend = request.param
    torch.manual_seed(0)
    with torch.device(device):
        yield backend
