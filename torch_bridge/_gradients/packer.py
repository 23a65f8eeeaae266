"""Decides which gradients are held in 8 bits, and packs each as the backward pass makes it."""

from typing import Any

import torch

from kernels_pallas.formats.coded import FORMATS, Format
from kernels_pallas.rules.sum import SUM_RULE
from torch_bridge._distributed import dtensor
from torch_bridge._gradients import streams
from torch_bridge._gradients.packed import PackedGradient
from torch_bridge._routes.packing import Packer
from torch_bridge._state.layout import keeps_groups_whole


def format_for(grad_dtype: str, param: torch.Tensor) -> Format | None:
    """None if the parameter's gradient stays as it is."""
    format = FORMATS[grad_dtype]
    is_taken = format.takes(param.shape) and param.dtype != torch.float64
    return format.of(SUM_RULE.buffers) if is_taken and keeps_groups_whole(param) else None


class GradientPacker:
    """Packs the gradients of one parameter."""

    def __init__(self) -> None:
        self._made_for: object = None
        self._packer: Packer | None = None

    def pack(
        self, param: torch.Tensor, grad_dtype: str, position: int, backend: str, seed: int
    ) -> None:
        """Takes a parameter whose gradient is still plain."""
        grad: Any = param.grad
        is_sharded = (shard := dtensor.local(grad)) is not grad
        if shard.layout != torch.strided or shard.requires_grad:  # sparse, or part of a graph
            return
        if is_sharded and dtensor.distribution(grad) != dtensor.distribution(param):
            return  # it is still to be summed over ranks
        facts = grad_dtype, position, backend, shard.shape, shard.dtype, shard.device
        if facts != self._made_for:
            format = format_for(grad_dtype, param)
            self._packer = Packer(format, backend, position, param) if format else None
            self._made_for = facts
        if is_sharded and shard.is_cpu:
            streams.wait_for([(grad, streams.maker_of(grad))])
        if self._packer:
            shard = shard.contiguous()
            self._packer.add(packed := self._packer.zeros(shard, seed), shard)
            like = shard if not shard.storage_offset() else torch.empty_like(shard, device="meta")
            param.grad = dtensor.with_local(grad, PackedGradient(like, packed, device=shard.device))
        elif is_sharded and shard.untyped_storage().nbytes() > shard.nbytes:
            # FSDP2 gives a layer's gradients one buffer, which a small one would keep alive.
            param.grad = dtensor.with_local(grad, shard.clone())
