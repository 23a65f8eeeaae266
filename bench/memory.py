"""8-bit state, stepping in backward and offload: bytes, time and fidelity beside the peers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import torch_bridge
from bench import _outliers
from bench._contenders import count, torch_optimizer, torch_step
from bench._memory import torch_peak_bytes
from bench._options import Options
from bench._table import Row, Table
from bench._timing import on_gpu, race, rows, torch_device

_INT8 = {"state_dtype": "int8"}
_OURS: dict[str, Any] = {
    "torch fused": ("torch.optim.AdamW", {"fused": True}),
    "halfstep SRAdamW": ("torch_bridge.SRAdamW", {}),
    "halfstep SRAdamW, int8": ("torch_bridge.SRAdamW", _INT8),
}
PEERS: dict[str, Any] = {
    "torchao 8-bit": ("torchao.optim.AdamW8bit", {"bf16_stochastic_round": True}),
    "bitsandbytes 8-bit": ("bitsandbytes.optim.AdamW8bit", {}),
}
KAHAN = {"optimi, Kahan": ("optimi.AdamW", {"lr": 1e-3, "kahan_sum": True})}
_LION = {"halfstep SRLion, int8": ("torch_bridge.SRLion", _INT8)}
_OFFLOAD = {"halfstep SRAdamW, offload": ("torch_bridge.SRAdamW", {"offload": True})}
TOKENS = 4  # so few that activations do not count


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        linear, hidden = partial(nn.Linear, bias=False), width * 8 // 3
        self.q, self.k, self.v, self.out = (linear(width, width) for _ in range(4))
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.norms[0](x)
        x = x + self.out((self.q(h) @ self.k(h).T).softmax(-1) @ self.v(h))
        h = self.norms[1](x)
        return x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))


def llama(width: int, layers: int, vocabulary: int) -> nn.Module:
    with torch.device(torch_device()):
        blocks = (_Block(width) for _ in range(layers))
        head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)
        return nn.Sequential(nn.Embedding(vocabulary, width), *blocks, *head).bfloat16()


def _bytes_of(value: Any) -> int:
    if hasattr(value, "__tensor_flatten__"):  # torchao's state is a tensor of tensors
        return sum(_bytes_of(getattr(value, name)) for name in value.__tensor_flatten__()[0])
    return value.nbytes if torch.is_tensor(value) else 0


def state_bytes(optimizer: Any) -> int:
    """Those on the parameters' device."""
    pairs = ((param, x) for param, state in optimizer.state.items() for x in state.values())
    return sum(_bytes_of(x) for param, x in pairs if getattr(x, "device", None) == param.device)


def footprint(model: nn.Module, optimizer: Any, in_backward: bool) -> Row:
    """Bytes a parameter in the second training step."""
    params = list(model.parameters())
    size, device = sum(p.numel() for p in params), params[0].device
    if in_backward:
        torch_bridge.step_in_backward(optimizer)

    def train() -> None:
        model(torch.arange(TOKENS, device=device)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    train()
    state = state_bytes(optimizer)
    # Without bfloat16 instructions, oneDNN would add a float32 copy of a product's result.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        peak = sum(p.nbytes for p in params) + state + torch_peak_bytes(train)
    aside = max(p.nbytes for p in params) if in_backward else 0
    return {
        "state": state / size,
        "peak": peak / size,
        "largest gradient aside": (peak - aside) / size,
    }


def _fidelity(path: str, options: dict[str, Any], steps: int) -> Row:
    def measure(kind: str) -> str:
        param = nn.Parameter(torch.zeros(_outliers.SHAPE))
        optimizer = torch_optimizer(path, {**options, "lr": 1.0, "weight_decay": 0}, [param])

        def direction(grad: np.ndarray) -> np.ndarray:
            param.detach().zero_()
            param.grad = torch.from_numpy(grad)
            optimizer.step()
            return param.detach().numpy()

        return "{:.4f} / {:.3g} / {:.3g}".format(*_outliers.fidelity(direction, kind, steps))

    return {kind: measure(kind) for kind in _outliers.KINDS}


def row_of(name: str, measure: Any) -> Row:
    try:
        return {"name": name, **measure()}
    except Exception as error:
        if name.startswith("halfstep"):
            raise
        return {"name": name, "note": f"cannot run: {error}".splitlines()[0][:100]}


def run(options: Options) -> Iterator[Table]:
    peers = PEERS if options.peers and not options.small else {}
    shapes = [(64, 64) if options.small else (2048, 2048)] * (64 if on_gpu() else 8)
    makers = {
        name: partial(torch_step, partial(torch_optimizer, *choice), shapes, "bfloat16")
        for name, choice in (_OURS | _LION | _OFFLOAD | peers).items()
    }
    title = f"A step on {count(shapes):,} bf16 parameters; ratios to torch's fused AdamW"
    yield Table(title, rows(race(makers), "torch fused"))

    sizes = (192, 1, 64) if options.small else (576, 30, 49152)

    def measure(
        choice: tuple[str, dict[str, Any]], in_backward: bool = False, dtype: Any = torch.bfloat16
    ) -> Row:
        model = llama(*sizes).to(dtype)
        return footprint(model, torch_optimizer(*choice, model.parameters()), in_backward)

    choices = _OURS | _LION | (_OFFLOAD if on_gpu() else {})
    others = peers | (KAHAN if peers else {})
    table = [
        row_of("torch fused, fp32", partial(measure, _OURS["torch fused"], dtype=torch.float32))
    ]
    table += [row_of(name, partial(measure, x)) for name, x in (others | choices).items()]
    table += [
        row_of(f"{name}, in backward", partial(measure, choice, True))
        for name, choice in choices.items()
        if name.startswith("halfstep")
    ]
    yield Table(
        "Bytes a parameter on a Llama of width {}, {} layers and {} tokens".format(*sizes), table
    )

    if not (options.small or on_gpu()):
        adams = {name: x for name, x in (_OURS | peers).items() if "8" in name}
        adams["halfstep SRAdamW, bf16"] = "torch_bridge.SRAdamW", {"state_dtype": "bfloat16"}
        title = "Steps beside float64 Adam's: cosine / ratio of sizes / ratio of the worst"
        yield Table(
            title, [row_of(name, partial(_fidelity, x[0], x[1], 4000)) for name, x in adams.items()]
        )
