"""`quantize_weights` in torch."""

import copy
import io
import pickle

import jax
import numpy as np
import pytest
import torch
from torch import nn

import jax_opt
import torch_bridge
from tests.helpers import assert_same_bits, normal
from tests.reference import weights
from tests.reference.rounding import wide
from tests.torch_bridge.graphs import captured_and_run
from tests.torch_bridge.helpers import (
    MAKERS,
    assert_as_on_the_cpu,
    assert_same_tensors,
    snapshot,
    to_numpy,
    to_torch,
    train,
)
from torch_bridge import SRAdamW, dequantize_weights, quantize_weights

BF16 = torch.bfloat16
SMALLEST = {"state_dtype": "int8", "factored": True}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(96, 64), nn.Linear(64, 96)
        self.up, self.again = nn.Linear(64, 128), nn.Linear(64, 128)
        self.experts, self.router = nn.Parameter(torch.empty(3, 64, 128)), nn.Linear(64, 64)
        self.again.weight = self.up.weight
        for i, param in enumerate(self.parameters()):
            param.data = to_torch(normal(i, tuple(param.shape), "bfloat16", 0.1))

    def forward(self, ids):
        hidden = self.embed(ids)
        inner = self.up(hidden).relu() * self.again(hidden)
        return self.head(self.router(hidden) + sum(inner @ self.experts[i].T for i in range(3)))


def quantized():
    return quantize_weights(Model())


def coded_names(model):
    return [name for name, x in model.named_parameters() if type(x) is not nn.Parameter]


def loss_of(model):
    ids = torch.arange(24).view(2, 12)
    return nn.functional.cross_entropy(model(ids).float().mT, ids.flip(1))


def fitted(model, optimizer, steps=3, micro_batches=1):
    for _ in range(steps):
        for _ in range(micro_batches):
            loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(model.state_dict().values())


def test_it_takes_hidden_matrices_and_experts_and_keeps_ties(one_route_a_device):
    model, plain = Model(), Model()
    params = list(model.parameters())
    assert quantize_weights(model) is model
    assert coded_names(model) == ["experts", "up.weight"]
    assert model.again.weight is model.up.weight
    assert all(x is y for x, y in zip(params, model.parameters(), strict=True))
    for name in coded_names(model):
        got, given = (wide(to_numpy(x.get_parameter(name))) for x in (model, plain))
        np.testing.assert_array_equal(got, weights.nearest(given))
    assert coded_names(quantize_weights(plain, skip=["again.*"])) == ["experts"]


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_the_gradients_are_those_of_plain_weights_and_no_decoded_copy_is_kept(
    one_route_a_device, compiler
):
    model, plain, kept = quantized(), dequantize_weights(quantized()), []
    assert coded_names(plain) == []
    run = torch.compile(model, backend=compiler, fullgraph=True) if compiler else model
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        loss = loss_of(run)
    loss.backward()
    loss_of(plain).backward()
    assert_same_tensors(*([p.grad for p in x.parameters()] for x in (model, plain)))
    decoded = [x for x in kept if type(x) is torch.Tensor and x.dtype == BF16]
    assert max(x.numel() for x in decoded) < 64 * 128


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.autocast])
def test_evaluation(mode):
    model, plain = quantized(), dequantize_weights(quantized())
    with mode("cpu") if mode is torch.autocast else mode():
        assert torch.equal(loss_of(model), loss_of(plain))


@pytest.mark.parametrize("options", [{"error_feedback": "int8"}, {"state_dtype": "int8"}], ids=str)
def test_each_route_gives_the_bits_of_jax(any_route, options):
    params = list(quantized().parameters())
    tx = jax_opt.sr_adamw(1e-3, weight_decay=0.01, **options)
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = jax_opt.quantize_weights(
            list(map(to_numpy, params)), [type(x) is not nn.Parameter for x in params]
        )
        state = tx.init(theirs)
        for t in range(2):
            grads = [normal([t, i, 1], tuple(p.shape), "bfloat16") for i, p in enumerate(params)]
            theirs, state = jax_opt.step(tx, grads, state, theirs)
    optimizer = train(SRAdamW(params, 1e-3, backend=any_route, **options), range(2))
    got, expected = list(map(to_numpy, params)), jax_opt.dequantize_weights(theirs)
    if params[0].is_cuda:  # whose approximate roots round a few weights the other way
        assert all(np.mean(x != y) < 0.02 for x, y in zip(got, expected, strict=True))
        return
    assert_same_bits((got, torch_bridge.to_optax_state(optimizer, params)), (expected, state))
    torch_bridge.load_optax_state(optimizer, params, state)
    assert_same_bits(torch_bridge.to_optax_state(optimizer, params), state)


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_it_learns_with_packed_gradients_and_clipping(one_route_a_device, name):
    model, options = quantized(), {"grad_dtype": "int8", "state_dtype": "int8", "max_grad_norm": 9}
    before = loss_of(model).item()
    optimizer = MAKERS[name](model.parameters(), **options)
    optimizer.param_groups[0]["lr"] *= 5 if name == "sgd" else 1
    fitted(model, optimizer, 40, micro_batches=2)
    assert loss_of(model) < 0.3 * before


def test_steps_far_below_the_grid_add_up(one_route_a_device):
    layer = quantized().up
    start, optimizer = layer.weight.detach().float(), SRAdamW([layer.weight], 1e-5, weight_decay=0)
    layer.weight.grad = torch.ones_like(layer.weight)
    for _ in range(500):
        optimizer.step()
    errors = to_numpy(layer.weight - start + 5e-3) / weights.spacing(to_numpy(start))
    assert abs(errors.mean()) < 0.05
    assert errors.std() < 0.55


@pytest.mark.parametrize("how", ["in backward", "offload", "quantized later"])
def test_other_ways_to_step_give_the_same_weights(one_route_a_device, how):
    model, usual = Model() if how == "quantized later" else quantized(), quantized()
    optimizer = SRAdamW(model.parameters(), offload=how == "offload", **SMALLEST)
    quantize_weights(model)
    if how == "in backward":
        torch_bridge.step_in_backward(optimizer)
    got, expected = fitted(model, optimizer), fitted(usual, SRAdamW(usual.parameters(), **SMALLEST))
    if how == "offload" and model.experts.is_cuda:
        torch.testing.assert_close(got, expected, rtol=0, atol=0.02)
    else:
        assert_same_tensors(got, expected)


def test_a_cuda_graph(card):
    backend = "auto" if card.type == "cuda" else "triton"
    pair = [SRAdamW([quantized().experts], capturable=True, backend=backend) for _ in range(2)]
    eager, graphed = (train(optimizer, [0]) for optimizer in pair)
    captured_and_run(graphed.step)()
    eager.step()
    eager.step()
    assert_as_on_the_cpu(snapshot(graphed), snapshot(eager), card)


def test_a_checkpoint_has_plain_weights_on_the_host_and_resumes_bit_for_bit(one_route_a_device):
    def start():
        return (model := quantized()), SRAdamW(model.parameters(), **SMALLEST)

    first, file = start(), io.BytesIO()
    fitted(*first)
    torch.save([x.state_dict() for x in first], file)
    file.seek(0)
    saved, loaded = torch.load(file, weights_only=True), start()
    assert (type(saved[0]["experts"]), saved[0]["experts"].device.type) == (torch.Tensor, "cpu")
    assert torch.equal(saved[0]["experts"], first[0].experts.cpu())
    for each, state in zip(loaded, saved, strict=True):
        each.load_state_dict(state)
    others = loaded, pickle.loads(pickle.dumps(first)), copy.deepcopy(first)
    expected = fitted(*first)
    for model, optimizer in others:
        assert coded_names(model) == coded_names(first[0])
        assert model.again.weight is model.up.weight
        assert_same_tensors(fitted(model, optimizer), expected)


@pytest.mark.parametrize("how", ["assign", "to_empty"])
def test_a_model_that_was_quantized_on_the_meta_device_takes_any_weights(how):
    model = quantize_weights(Model().to("meta"))
    if how == "to_empty":
        model.to_empty(device="cpu")
    model.load_state_dict(Model().state_dict(), assign=how == "assign")
    assert {"experts", "up.weight"} <= set(coded_names(model))
    assert_same_tensors(model.state_dict(), quantized().state_dict())


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_moves_to_another_device_as_codes(device):
    model = quantized().to(device)
    assert coded_names(model) == ["experts", "up.weight"]
    assert (model.experts.codes.device.type, model.experts.requires_grad) == (device, True)


def test_training_goes_on_after_dequantizing_even_at_a_far_higher_rate():
    optimizer = SRAdamW((model := quantized()).parameters(), 1e-6)
    fitted(model, optimizer)
    before = dequantize_weights(model).experts.detach().clone()
    optimizer.param_groups[0]["lr"] = 0.01
    fitted(model, optimizer, 1)
    assert 0 < (model.experts - before).abs().max() < 0.05
    assert b"halfstep" not in pickle.dumps(model).replace(b"_halfstep_watchers", b"")


@pytest.mark.parametrize(
    "make",
    [
        *(MAKERS[name] for name in ("lion", "muon", "kron", "optax")),
        torch_bridge.SRSGD,
        torch.optim.AdamW,
        lambda params: torch.optim.AdamW(params, foreach=True),
        lambda params: torch.optim.AdamW(params, fused=True),
        lambda params: torch_bridge.with_stochastic_rounding(torch.optim.RMSprop(params)),
    ],
)
def test_other_optimizers_refuse(make):
    weight = quantized().up.weight
    with pytest.raises(ValueError, match=r"has been quantized.*dequantize_weights"):
        train(make([weight]), [0])
    assert_same_tensors(weight, quantized().up.weight)


def test_a_change_in_place_is_exact_or_refused():
    model = quantized()
    with torch.no_grad():
        model.experts[1, :5] = 0
        assert model.experts.eq(0).all(dim=2).sum() == 5

        def rounded():
            with torch_bridge.stochastic_rounding():
                model.experts.add_(1e-4)

        for change in (
            lambda: model.experts.mul_(0.9),
            rounded,
            model.float,
            model.experts.data_ptr,
        ):
            with pytest.raises(ValueError, match="dequantize_weights"):
                change()


def test_frozen_weights_suit_any_optimizer():
    model = quantized().requires_grad_(False)
    model.head.requires_grad_()
    optimizer = torch_bridge.SRLion(model.parameters(), 0.01)
    before = loss_of(model)
    fitted(model, optimizer)
    assert loss_of(model) < before


def test_describe_counts_it_on_the_meta_device():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False, dtype=BF16) for _ in range(2)))
    optimizer = SRAdamW(quantize_weights(model).parameters(), grad_dtype="int8", **SMALLEST)
    assert "weights 1.03, gradients 1.03, state 1.03, in all 3.10" in torch_bridge.describe(
        optimizer
    )


def test_bad_calls():
    for model, options, message in [
        (Model().float(), {}, "cast_model"),
        (Model(), {"skip": "mlp"}, "matches no parameter"),
        (nn.Linear(8, 8), {}, "no hidden matrix"),
        (Model().parameters(), {}, "must be a torch.nn.Module"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            quantize_weights(model, **options)


def test_hooks_go_on_being_called():
    model, calls = Model(), []
    model.experts.register_hook(lambda _: calls.append("before"))
    model.experts.register_post_accumulate_grad_hook(lambda _: calls.append("after"))
    for convert in quantize_weights, dequantize_weights:
        loss_of(convert(model)).backward()
    quantize_weights(model).to("cpu")  # which swaps the parameters once more
    fitted(model, SRAdamW(model.parameters()), 1)
    assert calls == ["before", "after"] * 3


def test_a_model_that_is_in_use_is_left_whole():
    output = (model := Model()).up(torch.ones(2, 64, dtype=BF16, requires_grad=True))
    with pytest.raises(RuntimeError, match=r"up\.weight is still in use"):
        quantize_weights(model)
    assert coded_names(model) == []
    del output
    assert quantize_weights(model).share_memory().experts.codes.is_shared()


def test_recurrent_layers_stay_plain():
    model = nn.ModuleList([nn.LSTM(64, 64), nn.Linear(64, 64)]).bfloat16()
    assert coded_names(quantize_weights(model)) == ["1.weight"]


def test_it_is_averaged_into_a_plain_copy(one_route_a_device):
    update = torch_bridge.get_ema_multi_avg_fn(0.5)
    update([average := torch.zeros(3, 64, 128, dtype=BF16)], [weight := quantized().experts])
    assert torch.equal(2 * average, weight)
    with pytest.raises(ValueError, match="averaged tensor 0 has been quantized"):
        update([weight], [average])
