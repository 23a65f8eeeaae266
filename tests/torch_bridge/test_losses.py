import functools
import inspect
import weakref

import jax
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import jax_opt
from jax_opt import _token_losses
from tests import loss_cases
from tests.torch_bridge.helpers import to_numpy, to_torch
from torch_bridge import losses, reduced_precision_reduction


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(_token_losses, "_CHUNK_LOGITS", 1)  # several chunks
    torch.set_default_device("cuda" if request.param == "cuda" else None)
    yield request.param
    torch.set_default_device(None)


def check(name, dtype, wrap=lambda f: f, scale=1.0):
    function, floats, others, options = loss_cases.inputs(name, dtype)
    floats = [to_torch(x).requires_grad_() for x in floats]

    def evaluate(*args):
        return loss_cases.call(losses, function, args[: len(floats)], args[len(floats) :], options)

    loss = wrap(evaluate)(*floats, *map(torch.tensor, others))
    (scale * loss.sum()).backward()
    loss_cases.assert_matches_reference(
        name,
        dtype,
        loss.detach().cpu().numpy(),
        [to_numpy(torch.zeros_like(x) if x.grad is None else x.grad) for x in floats],
        scale,
    )


@pytest.mark.parametrize(("name", "dtype"), loss_cases.GRID)
def test_against_the_reference(name, dtype):
    check(name, dtype)


@pytest.mark.parametrize("name", loss_cases.ONE_OF_EACH)
@pytest.mark.slow
def test_compiled_without_a_graph_break(name):
    torch.compiler.reset()
    check(name, "bfloat16", lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("name", loss_cases.ONE_OF_EACH)
def test_under_vmap_autocast_and_a_loss_scale(name, device):
    check(
        name,
        "bfloat16",
        lambda f: lambda *args: torch.vmap(f)(*(x.expand(2, *x.shape) for x in args))[1],
    )
    with torch.autocast(device, torch.bfloat16):
        check(name, "float32")
    check(name, "float16", scale=1024.0)


@pytest.mark.parametrize("label", [-1, 4, 1000])
def test_a_label_out_of_range_gives_nan(label):
    labels = torch.tensor([0, label])
    for loss in (
        lambda x: losses.cross_entropy(x, labels),
        lambda x: losses.linear_cross_entropy(x, torch.eye(4), labels),
    ):
        grad, value = torch.func.grad_and_value(loss)(torch.ones(2, 4))
        assert value.isnan()
        assert grad[1].isnan().all()


def test_a_label_does_not_wrap_round():
    for label in (torch.tensor(2**32 + 1), torch.tensor(np.array(2**64 - 100, np.uint64))):
        assert losses.cross_entropy(torch.ones(4), label).isnan()


def test_the_divergent_span():
    chosen, rejected, expected = map(torch.tensor, loss_cases.SPANS)
    torch.testing.assert_close(losses.divergent_span(chosen, rejected, 0), expected.bool())


def test_the_gradient_of_the_head_is_held_once(device):
    from bench._memory import torch_peak_bytes

    hidden, weight = (torch.ones(n, 256, requires_grad=True) for n in (8, 16384))
    loss = losses.linear_cross_entropy(hidden, weight, torch.zeros(8, dtype=torch.long))
    assert weight.nbytes <= torch_peak_bytes(loss.backward, device) < 1.2 * weight.nbytes


@pytest.mark.parametrize(
    ("name", "capability", "operands"),
    [("bfloat16", 7, "float32"), ("bfloat16", 8, "bfloat16"), ("float16", 7, "float16")],
)
def test_it_asks_a_card_only_for_products_that_it_has(monkeypatch, name, capability, operands):
    seen, matmul = set(), torch.backends.cuda.matmul

    def mm(a, b, out_dtype):
        """As torch's, which raises in these cases."""
        assert not (a.dtype == torch.float16 and matmul.allow_fp16_accumulation)
        seen.add(a.dtype)
        return a.to(out_dtype) @ b.to(out_dtype)

    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 5))
    monkeypatch.setattr(torch, "mm", mm)
    with reduced_precision_reduction(True):  # which restores the flag
        matmul.allow_fp16_accumulation = True
        check("linear-every-option", name)
        assert matmul.allow_fp16_accumulation
    assert seen == {getattr(torch, operands)} - {torch.float32}


@pytest.mark.parametrize("allows_float16_sums", [False, True])
def test_a_gpus_float16_products_compile(monkeypatch, device, allows_float16_sums):
    seen, matmul, real = [], torch.backends.cuda.matmul, torch.mm

    def mm(a, b, out_dtype):
        seen.append(matmul.allow_fp16_accumulation)
        return real(a, b, out_dtype=out_dtype) if a.is_cuda else a.float() @ b.float()

    def kept_in_float16(hidden, weight, counted):
        return torch.where(counted[:, None], hidden, 0)

    monkeypatch.setattr(torch, "mm", mm)
    if device == "cpu":
        monkeypatch.setattr("torch_bridge._token_losses.operands", kept_in_float16)
    torch.compiler.reset()
    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    with reduced_precision_reduction(True):  # which restores the flag
        matmul.allow_fp16_accumulation = allows_float16_sums
        check("linear-every-option", "float16", compiled)
    assert set(seen) == {False}


def test_the_backward_pass_keeps_little_but_the_inputs():
    hidden, weight = (
        torch.ones(n, 512, dtype=torch.bfloat16, requires_grad=True) for n in (64, 1000)
    )
    labels = torch.zeros(64, dtype=torch.long)
    for loss, inputs in [
        (losses.cross_entropy, [hidden]),
        (losses.linear_cross_entropy, [hidden, weight]),
    ]:
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, saved=saved: saved.append(x.nbytes), id
        ):
            loss(*inputs, labels)
        assert 1 <= sum(saved) / sum(x.nbytes for x in inputs) < 1.05


@pytest.mark.parametrize(("function", "args", "options", "message"), loss_cases.BAD_CALLS)
def test_bad_calls(function, args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(losses, function)(*(torch.tensor(np.array(x)) for x in args), **options)


def test_both_frameworks_have_the_same_arguments():
    def described(module):
        signatures = {name: inspect.signature(getattr(module, name)) for name in module.__all__}
        return {
            name: [(p.name, p.kind, p.default) for p in s.parameters.values()]
            for name, s in signatures.items()
        }

    assert described(losses) == described(jax_opt.losses)


class Tally(TorchDispatchMode):
    """Counts operations, and the most bytes that their results hold at once."""

    def __init__(self):
        super().__init__()
        self.operations, self.peak, self.live = 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.operations += 1
        is_new = not (func.is_view or func._schema.is_mutable)
        self.live.update(
            x.untyped_storage() for x in jax.tree.leaves(result) if is_new and torch.is_tensor(x)
        )
        self.peak = max(self.peak, sum(x.nbytes() for x in self.live))
        return result


@pytest.mark.parametrize(
    ("tokens", "classes", "width"),
    [(8192, 152_000, 4096), (8192, 152_000, 1024), (4096, 50_257, 768)],
)
def test_a_gpus_plan_has_few_operations_and_small_temporaries(tokens, classes, width):
    def plain(hidden, weight, labels):
        return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), labels)

    def tallied(loss):
        like = {"dtype": torch.bfloat16, "device": "meta", "requires_grad": True}
        inputs = [torch.empty(rows, width, **like) for rows in (tokens, classes)]
        with Tally() as tally:
            loss(*inputs, torch.empty(tokens, dtype=torch.long, device="meta")).backward()
        return tally.operations, tally.peak - sum(x.nbytes for x in inputs)

    (operations, temporaries), (_, plains) = map(tallied, (losses.linear_cross_entropy, plain))
    assert operations <= 350  # views included
    assert temporaries < 0.12 * plains
