"""What a parameter and its gradient must be."""

import torch

from torch_bridge import _tensors
from torch_bridge._distributed import dtensor
from torch_bridge._routes.packing import memory_of, packed_form


def check_param(param: torch.Tensor, name: str) -> None:
    """It may be quantized."""
    if torch.nn.parameter.is_lazy(param):
        raise ValueError(
            f"{name} has no shape yet; run the model once before this optimizer is built"
        )
    if dtensor.is_sharded(param):
        dtensor.locate(param, name)
    _tensors.check_plain(name, memory_of(param))
    if getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False):
        raise TypeError(
            f"{name} was flattened by FullyShardedDataParallel, which hides its shape and "
            "place; use torch.distributed.fsdp.fully_shard"
        )
    if param.dtype not in _tensors.TRAINABLE:
        raise TypeError(
            f"{name} is {param.dtype}, but only bfloat16, float16, float32 and float64 tensors "
            "can be trained; cast it, or leave it out of this optimizer"
        )


def settled(grad: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
    """The gradient, sharded as its parameter is. This sums a Partial one, so every rank must call
    it once. What does not fit is left for `check_gradient` to refuse."""
    if getattr(shard := dtensor.local(grad), "packed", True) is None:  # a view of a packed gradient
        grad = dtensor.with_local(grad, shard.clone())
    fits = dtensor.is_sharded(grad) and dtensor.is_sharded(param) and grad.shape == param.shape
    return dtensor.placed_like(grad, param) if fits else grad


def check_gradient(grad: torch.Tensor, param: torch.Tensor, name: str) -> None:
    """Raises unless the gradient fits its parameter. Call `check_param` and `settled` first."""
    if dtensor.is_sharded(grad) != dtensor.is_sharded(param):
        raise TypeError(f"only one of {name} and its gradient is a DTensor; shard both alike")
    shard, weight, label = dtensor.local(grad), memory_of(param), f"the gradient of {name}"
    if packed := packed_form(shard):
        shard = packed.codes
    else:
        check_param(shard, label)
    if (grad.shape, shard.shape, grad.device) != (param.shape, weight.shape, param.device):
        raise ValueError(f"{name} was resized or moved without its gradient; call zero_grad()")
    if _tensors.is_expanded(weight):
        raise ValueError(f"{name} is an expanded view, whose elements share memory; clone it")
    _tensors.check_memory(name, weight)
    _tensors.check_memory(label, shard)
