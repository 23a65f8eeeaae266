"""The linear losses against making the logits and casting them, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_opt
from bench._options import Options
from bench._table import Table
from bench._timing import Contender, on_gpu, race, rows, torch_device, wait_for_torch

_EVERY_OPTION = {"softcap": 30.0, "z_loss": 1e-4, "label_smoothing": 0.1}
_PLAIN = "all the logits"


def _plain_jax(hidden: Any, weight: Any, labels: Any, bias: Any, **options: float) -> Any:
    logits = (hidden @ weight.T).astype(jnp.float32)
    if not options:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    logits = options["softcap"] * jnp.tanh((logits + bias) / options["softcap"])
    log_sum, smoothing = jax.nn.logsumexp(logits, -1), options["label_smoothing"]
    picked = jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]
    target = (1 - smoothing) * picked + smoothing * logits.mean(-1)
    return jnp.mean(log_sum - target + options["z_loss"] * log_sum**2)


def _plain_torch(hidden: Any, weight: Any, labels: Any, bias: Any, **options: float) -> Any:
    from torch.nn import functional

    logits = functional.linear(hidden, weight, bias).float()
    if not options:
        return functional.cross_entropy(logits, labels)
    logits = options["softcap"] * (logits / options["softcap"]).tanh()
    loss = functional.cross_entropy(logits, labels, label_smoothing=options["label_smoothing"])
    return loss + options["z_loss"] * logits.logsumexp(-1).square().mean()


def _in_jax(
    loss: Callable[..., Any], dtype: str, inputs: Any, labels: np.ndarray, teacher: Any = None
) -> Contender:
    """A `teacher` takes the place of the labels."""

    def evaluate(floats: Any, targets: Any) -> Any:
        return loss(*floats[:2], targets, bias=floats[2])

    floats, teacher = optax.tree.cast(jax.device_put((inputs, teacher)), dtype)
    args = floats, teacher or jnp.asarray(labels)
    compiled = jax.jit(jax.value_and_grad(evaluate)).lower(*args).compile()
    memory: Any = compiled.memory_analysis()
    peak = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return Contender(lambda: jax.block_until_ready(compiled(*args)), facts={"peak MB": peak / 1e6})


def _in_torch(loss: Callable[..., Any], dtype: str, inputs: Any, labels: np.ndarray) -> Contender:
    import torch

    from bench._memory import torch_peak_bytes

    place = partial(torch.tensor, device=torch_device())
    floats = jax.tree.map(partial(place, dtype=getattr(torch, dtype), requires_grad=True), inputs)
    targets = place(labels)

    def step() -> None:
        torch.autograd.grad(loss(*floats[:2], targets, bias=floats[2]), jax.tree.leaves(floats))

    return Contender(step, wait_for_torch, {"peak MB": torch_peak_bytes(step) / 1e6})


def _liger(hidden: Any, weight: Any, labels: Any, bias: Any, **options: float) -> Any:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    z_loss = options.pop("z_loss", 0.0)
    loss = LigerFusedLinearCrossEntropyLoss(lse_square_scale=z_loss, **options)
    return loss(weight, hidden, labels, bias)


def _cut_cross_entropy(hidden: Any, weight: Any, labels: Any, bias: None) -> Any:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, labels)


def _torch_losses(options: dict[str, float], with_gpu_peers: bool) -> dict[str, Callable[..., Any]]:
    import torch

    import torch_bridge

    def its_own(*args: Any, bias: Any) -> Any:
        chunked = torch.nn.LinearCrossEntropyOptions()
        return torch.nn.functional.linear_cross_entropy(*args, linear_bias=bias, options=chunked)

    peers: dict[str, Callable[..., Any]] = {"Liger": _liger} if with_gpu_peers else {}
    if not options:  # the others lack z_loss
        if hasattr(torch.nn, "LinearCrossEntropyOptions"):
            peers["torch's linear_cross_entropy"] = its_own
        if with_gpu_peers:
            peers["cut-cross-entropy"] = _cut_cross_entropy
    return {_PLAIN: _plain_torch, **peers, "halfstep": torch_bridge.losses.linear_cross_entropy}


def _divergence(loss: Callable[..., Any], teacher: Any, *head: Any, bias: None) -> Any:
    return loss(*head[:2], *teacher).mean()


def _plain_kl_jax(hidden: Any, weight: Any, *teacher: Any) -> Any:
    student, target = (
        jax.nn.log_softmax((x @ y.T).astype(jnp.float32)) for x, y in ((hidden, weight), teacher)
    )
    return optax.losses.kl_divergence_with_log_targets(student, target)


def _plain_kl_torch(hidden: Any, weight: Any, *teacher: Any) -> Any:
    from torch.nn import functional

    student, target = ((x @ y.T).float().log_softmax(-1) for x, y in ((hidden, weight), teacher))
    return functional.kl_div(student, target, reduction="none", log_target=True).sum(-1)


def _distillation(head: Any, teacher: Any, labels: np.ndarray, torch_dtype: str) -> Iterator[Table]:
    import torch

    from torch_bridge.losses import linear_token_kl

    def in_torch(loss: Any) -> Contender:
        like: Any = {"device": torch_device(), "dtype": getattr(torch, torch_dtype)}
        placed = [torch.tensor(x, **like) for x in teacher]
        return _in_torch(partial(_divergence, loss, placed), torch_dtype, (*head, None), labels)

    def in_jax(loss: Any) -> Contender:
        def evaluate(hidden: Any, weight: Any, teacher: Any, bias: None) -> Any:
            return loss(hidden, weight, *teacher).mean()

        return _in_jax(evaluate, "bfloat16", (*head, None), labels, teacher)

    for name, enter, plain, ours in [
        (f"torch, {torch_dtype}", in_torch, _plain_kl_torch, linear_token_kl),
        ("JAX, bfloat16", in_jax, _plain_kl_jax, jax_opt.losses.linear_token_kl),
    ]:
        makers = {_PLAIN: partial(enter, plain), "halfstep": partial(enter, ours)}
        results = race(makers, rounds=3, spans=dict.fromkeys(makers, 1))
        yield Table(f"KL from a teacher of twice the width, in {name}", rows(results, _PLAIN))


def run(options: Options) -> Iterator[Table]:
    sizes = (8192, 2048, 128256) if on_gpu() else (4096, 256, 50257)
    tokens, width, classes = (8, 8, 600) if options.small else sizes
    random = np.random.default_rng(0)
    hidden, weight, bias = (
        scale * random.standard_normal(shape, np.float32)
        for scale, shape in [(1, (tokens, width)), (0.05, (classes, width)), (1, (classes,))]
    )
    labels = random.integers(classes, size=tokens)
    # On a CPU without bf16 instructions, torch's bf16 product takes minutes at this size.
    torch_dtype = "bfloat16" if on_gpu() else "float32"
    in_jax: dict[str, Callable[..., Any]] = {
        _PLAIN: _plain_jax,
        "halfstep": jax_opt.losses.linear_cross_entropy,
    }
    for title, chosen in {"no option": {}, "a bias and every option": _EVERY_OPTION}.items():
        inputs = hidden, weight, bias if chosen else None
        # torch goes first: JAX keeps the GPU memory that it has used.
        for framework, dtype, enter, losses in [
            ("torch", torch_dtype, _in_torch, _torch_losses(chosen, options.peers and on_gpu())),
            ("JAX", "bfloat16", _in_jax, in_jax),
        ]:
            makers = {
                name: partial(enter, partial(loss, **chosen), dtype, inputs, labels)
                for name, loss in losses.items()
            }
            yield Table(
                f"Cross-entropy in {framework}, {dtype}, with {title}: {tokens} tokens, "
                f"width {width}, {classes} classes",
                rows(race(makers, rounds=3, spans=dict.fromkeys(makers, 1)), _PLAIN),
            )
    teacher = [
        scale * random.standard_normal((count, 2 * width), np.float32)
        for scale, count in [(1, tokens), (0.05, classes)]
    ]
    yield from _distillation((hidden, weight), teacher, labels, torch_dtype)
