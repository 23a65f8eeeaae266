import collections
import functools

import pytest
import torch

from tests.card import driver
from torch_bridge._routes import launch, selection, trial
from torch_bridge._routes.triton import route as triton_route

ROUTES = [
    ("cpu", "cpu"),
    ("cpu", "torch"),
    ("cpu", "xla"),
    pytest.param(("cuda", "torch"), marks=pytest.mark.gpu),
    pytest.param(("cuda", "auto"), marks=pytest.mark.gpu),
]


def on_its_device(device, backend):
    torch.manual_seed(0)
    with torch.device(device):
        yield backend


@pytest.fixture
def stand_in():
    """`backend="triton"` runs its compiled kernels on CPU tensors."""
    if not driver.IS_AVAILABLE:
        pytest.skip("the stand-in needs triton, and a machine without NVIDIA's driver")
    with driver.plugged_in():
        yield


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request):
    """The device whose tensors the Triton kernels take. New tensors are made there."""
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    with torch.device("cuda" if request.param == "cuda" else "cpu"):
        yield torch.empty(0).device


@pytest.fixture(params=ROUTES, ids="-".join)
def route(request):
    """The back end for each route, with new tensors on that route's device."""
    yield from on_its_device(*request.param)


@pytest.fixture(params=[ROUTES[0], *ROUTES[3:]], ids="-".join)
def one_route_a_device(request):
    """For runs of many steps. Other tests show that all routes of a CPU give the same bits."""
    yield from on_its_device(*request.param)


@pytest.fixture(params=[*ROUTES, ("cpu", "triton")], ids="-".join)
def any_route(request):
    """The same with the stand-in, for tests of few steps on small tensors."""
    if request.param[1] == "triton":
        request.getfixturevalue("stand_in")
    yield from on_its_device(*request.param)


@pytest.fixture
def untried(monkeypatch):
    """No kernel has had its first use."""
    monkeypatch.setattr(trial, "passes", functools.cache(trial.passes.__wrapped__))
    monkeypatch.setattr(trial, "faults", {})


@pytest.fixture
def auto_takes_triton(monkeypatch):
    """As it does on a GPU."""
    monkeypatch.setattr(triton_route, "_why_unsuited", lambda *_: None)
    monkeypatch.setattr(selection, "_opened", functools.cache(selection._opened.__wrapped__))
    monkeypatch.setattr(launch, "_launchers", collections.defaultdict(launch.Launcher))
