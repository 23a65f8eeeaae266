"""The time that int8 gradients, factored state and the hooks on gradients take."""

import contextlib
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_bridge
from bench._contenders import Shapes, count, torch_optimizer, torch_step
from bench._options import Options
from bench._table import Table
from bench._timing import Contender, on_gpu, race, rows, torch_device, wait_for_torch
from bench.memory import llama
from torch_bridge._coded.weight import QuantizedWeight

_MICRO_BATCHES = 4
_INT8: dict[str, Any] = {"state_dtype": "int8"}


def _with_gradients(
    shapes: Shapes, quantizes: bool = False, **options: Any
) -> tuple[Any, list[Any], list[torch.Tensor]]:
    like: Any = {"dtype": torch.bfloat16, "device": torch_device()}
    weights: Any = (0.02 * torch.randn(shape, **like) for shape in shapes)
    weights = map(QuantizedWeight.nearest_to, weights) if quantizes else weights
    params = list(map(torch.nn.Parameter, weights))
    optimizer = torch_bridge.SRAdamW(params, **options)
    addends = [torch.randn_like(param) for param in params]
    torch.autograd.backward(params, [x.clone() for x in addends])
    return optimizer, [param.grad for param in params], addends


def _adding(shapes: Shapes, grad_dtype: str | None) -> Contender:
    _, grads, addends = _with_gradients(shapes, grad_dtype=grad_dtype)
    return Contender(lambda: list(map(operator.iadd, grads, addends)), wait_for_torch)


def _stepping(shapes: Shapes, **options: Any) -> Contender:
    return Contender(_with_gradients(shapes, **_INT8, **options)[0].step, wait_for_torch)


class _WideProducts(TorchDispatchMode):
    """Multiplies matrices in float32. A CPU without bfloat16 instructions is otherwise so slow at
    it that any other cost would vanish."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.mm.default:
            return (args[0].float() @ args[1].float()).bfloat16()
        return func(*args, **(kwargs or {}))


def _passes(model: Any, tokens: int, count: int) -> None:
    ids = torch.arange(tokens, device=torch_device()) % model[0].num_embeddings
    for _ in range(count):
        torch.nn.functional.cross_entropy(model(ids), ids).backward()


def _training(
    sizes: tuple[int, int, int], tokens: int, grad_dtype: str | None, quantizes: bool = False
) -> Contender:
    model, options = llama(*sizes), {**_INT8, "grad_dtype": grad_dtype, "max_grad_norm": 1.0}
    if quantizes:
        torch_bridge.quantize_weights(model)
    optimizer = torch_optimizer("torch_bridge.SRAdamW", options, model.parameters())

    def step() -> None:
        with contextlib.nullcontext() if on_gpu() else _WideProducts():
            _passes(model, tokens, _MICRO_BATCHES)
        optimizer.step()
        optimizer.zero_grad()

    return Contender(step, wait_for_torch)


def _small_tensors(options: dict[str, Any] | None, in_backward: bool = False) -> Contender:
    """Micro-batches and a clipped step, where nearly all the time is Python's. Without `options` it
    is torch's fused AdamW. Stepping in backward cannot clip."""
    like: Any = {"dtype": torch.bfloat16, "device": torch_device()}
    params = [torch.nn.Parameter(torch.randn(64, 64, **like)) for _ in range(300)]
    inputs, limit = [torch.randn_like(param) for param in params], None if in_backward else 1.0
    optimizer: Any = (
        torch.optim.AdamW(params, fused=True)
        if options is None
        else torch_bridge.SRAdamW(params, max_grad_norm=limit, **options)
    )
    handle = torch_bridge.step_in_backward(optimizer) if in_backward else None

    def one_pass() -> None:
        torch.stack([(p * x).sum() for p, x in zip(params, inputs, strict=True)]).sum().backward()

    def step() -> None:
        with handle.accumulating() if handle else contextlib.nullcontext():
            for _ in range(_MICRO_BATCHES - 1):
                one_pass()
        one_pass()
        if options is None:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return Contender(step, wait_for_torch)


def run(options: Options) -> Iterator[Table]:
    shapes = [(64, 64) if options.small else (2048, 2048)] * (64 if on_gpu() else 8)
    of = f"{count(shapes):,} bf16 parameters"
    makers = {"torch add_": None, "halfstep int8": "int8"}
    results = race({name: partial(_adding, shapes, x) for name, x in makers.items()})
    yield Table(f"Adding to the gradients of {of}", rows(results, "torch add_"))

    steps = {
        "torch Adafactor": partial(torch_step, torch.optim.Adafactor, shapes, "bfloat16"),
        "halfstep int8 state": partial(_stepping, shapes),
        "halfstep int8 state and gradients": partial(_stepping, shapes, grad_dtype="int8"),
        "halfstep factored": partial(_stepping, shapes, factored=True),
        "halfstep factored, int8 gradients": partial(
            _stepping, shapes, factored=True, grad_dtype="int8"
        ),
        "halfstep, int8 weights too": partial(
            _stepping, shapes, factored=True, grad_dtype="int8", quantizes=True
        ),
    }
    yield Table(f"A step on {of}", rows(race(steps), "halfstep int8 state"))

    sizes, tokens = ((64, 1, 64), 8) if options.small else ((576, 30, 49152), 256)
    tokens *= 32 if on_gpu() else 1
    training = partial(_training, sizes, tokens)
    trainings = {
        "halfstep bf16 gradients": partial(training, None),
        "halfstep int8 gradients": partial(training, "int8"),
        "halfstep int8 gradients and weights": partial(training, "int8", quantizes=True),
    }
    results = race(trainings, 1 if options.small else 5, dict.fromkeys(trainings, 1))
    title = f"A clipped training step of a Llama: {_MICRO_BATCHES} micro-batches of {tokens} tokens"
    yield Table(title, rows(results, "halfstep bf16 gradients"))

    both = {**_INT8, "grad_dtype": "int8"}
    loops = {
        "torch fused": partial(_small_tensors, None),
        "halfstep": partial(_small_tensors, {}),
        "halfstep int8 state and gradients": partial(_small_tensors, both),
        "halfstep, factored too": partial(_small_tensors, {**both, "factored": True}),
        "halfstep int8, in backward": partial(_small_tensors, both, True),
    }
    title = f"{_MICRO_BATCHES} micro-batches and a clipped step on 300 tensors of 64 by 64"
    yield Table(title, rows(race(loops, 1 if options.small else 30), "torch fused"))
