"""Stochastic rounding of tensors."""

from typing import Any

import numpy as np
import torch

from jax_opt._for_torch import parse_formats
from torch_bridge import _tensors
from torch_bridge._routes.launch import launcher


def _rounded(
    tensor: torch.Tensor, dtype: np.dtype, out_dtype: np.dtype, seed: torch.Tensor
) -> torch.Tensor:
    if tensor.dtype == torch.float64:  # a finite value must stay finite
        largest = torch.finfo(torch.float32).max
        tensor = torch.where(tensor.isinf(), tensor, tensor.clamp(-largest, largest))
    source = tensor if tensor.itemsize in (2, 4) else tensor.float()
    result = torch.empty(tensor.shape, dtype=_tensors.torch_dtype(dtype), device=tensor.device)
    launcher().copy("auto", source, result, seed.int().view(torch.int64).to(tensor.device))
    return result.to(_tensors.torch_dtype(out_dtype))


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, dtype: np.dtype, out_dtype: np.dtype, seed: torch.Tensor
    ) -> torch.Tensor:
        ctx.dtype = tensor.dtype
        return _rounded(tensor, dtype, out_dtype, seed)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return grads[0].to(ctx.dtype), None, None, None


@torch.compiler.disable
def stochastic_round(
    tensor: torch.Tensor,
    dtype: torch.dtype,
    *,
    generator: torch.Generator | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Rounds each element to one of its two neighbours in `dtype`, without bias.

    It is `jax_opt.stochastic_round`, with a key drawn from torch as `torch.rand` would.

    Args:
      tensor: a floating-point tensor.
      dtype: bfloat16, float16, float8_e4m3fn or float8_e5m2.
      generator: by default, the global one of the tensor's device.
      out_dtype: holds the result: `dtype` (the default) or a wider type.

    Example:
      >>> import torch, torch_bridge
      >>> rounded = torch_bridge.stochastic_round(torch.full((10**6,), 1.001), torch.bfloat16)
      >>> f"{rounded.float().mean():.4f}"
      '1.0010'
    """
    formats = parse_formats(_tensors.dtype_name(dtype), _tensors.dtype_name(out_dtype))
    if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
        found = getattr(tensor, "dtype", type(tensor))
        raise TypeError(f"tensor must be a real floating-point tensor, got {found}")
    _tensors.check_plain("tensor", tensor)
    _tensors.check_memory("tensor", tensor)
    device = tensor.device if generator is None else generator.device
    seed = torch.randint(2**32, (2,), generator=generator, device=device)
    return _Round.apply(tensor, *formats, seed)
