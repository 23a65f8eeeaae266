"""The losses' Triton kernels, compiled, and run on a card or its stand-in."""

from unittest import mock

import pytest
import torch

from tests import loss_cases
from tests.torch_bridge.test_losses import check
from torch_bridge import _logit_chunks, _token_losses, losses
from torch_bridge._routes.triton import launching

pytestmark = pytest.mark.usefixtures("card", "auto_takes_triton")
WITH_KERNELS = [
    name
    for name, (function, *_) in loss_cases.CASES.items()
    if "entropy" in function or "log_probs" in function
]


@pytest.fixture
def launches():
    with mock.patch.object(launching, "start", wraps=launching.start) as start:
        yield lambda: {call.args[0].__name__ for call in start.mock_calls}


@pytest.mark.filterwarnings("error:halfstep is using a slower")
@pytest.mark.parametrize("name", WITH_KERNELS)
def test_against_the_reference(name, launches, monkeypatch):
    monkeypatch.setattr(
        _token_losses, "classes_per_chunk", lambda *_: 8192 if "equal" in name else 512
    )
    check(name, "bfloat16")
    assert launches() == (
        {"halfstep_summarise", "halfstep_slopes"} if name != "no-tokens" else set()
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_operands_under_a_loss_scale(dtype, launches, monkeypatch):
    def as_on_a_gpu(hidden, weight, counted):
        return hidden.where(counted[:, None], 0)

    monkeypatch.setattr(_token_losses, "operands", as_on_a_gpu)
    monkeypatch.setattr(_token_losses, "_product", lambda a, b: a.float() @ b.float())
    check("entropy", dtype, scale=1024.0)
    assert len(launches()) == 2


@pytest.fixture(scope="module")
def warm_compiler():
    """It lists torch's functions once, and must not find the stand-in's root among them."""
    with torch.device("cpu"):
        torch.compile(lambda x: x.is_complex() or x.sqrt(), backend="eager")(torch.ones(1))


@pytest.mark.slow
def test_compiled_and_under_vmap(warm_compiler, launches):
    torch.compiler.reset()
    check("entropy", "bfloat16", lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))
    assert len(launches()) == 2
    check("entropy", "bfloat16", lambda f: lambda *x: torch.vmap(f)(*(y[None] for y in x))[0])


def test_a_kernel_that_fails_its_check_is_passed_over(untried, monkeypatch):
    monkeypatch.setattr(_logit_chunks, "_launch", lambda *args: args[-1].zero_())
    logits, labels = torch.randn(3, 8), torch.arange(3)
    with pytest.warns(RuntimeWarning, match="triton loss"):
        loss = losses.cross_entropy(logits, labels)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits, labels))
