"""A loss's hidden states and head as plain tensors, from any mixture with DTensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernels_pallas.elementwise.indexing import strides
from torch_bridge._distributed import dtensor


class LocalHead(NamedTuple):
    """This rank's share of the work."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    tokens: tuple[slice, ...] = ()  # its box in the labels
    first_class: int = 0
    groups: tuple[Any, ...] = ()  # of the ranks that have the same tokens and other classes
    gather: Callable[[Tensor], Tensor] = lambda losses: losses  # to all tokens' losses


def _gathered(x: Any) -> Any:
    """Gathers a sharded weight as FSDP2 would: each rank has its own tokens, and the gradient is
    the mean over the ranks."""
    if not dtensor.is_sharded(x):
        return x
    from torch.distributed.tensor import Partial

    return x.full_tensor(grad_placements=[Partial("avg")] * x.device_mesh.ndim)


def _by_class(weight: Any) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    return [x if x == Shard(0) else Replicate() for x in weight.placements]


def _in_parallel(hidden: Any, weight: Any, bias: Any) -> LocalHead:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = hidden.device_mesh

    def placed(x: Any, placements: list[Any] | None = None) -> Any:
        x = x if dtensor.is_sharded(x) else DTensor.from_local(x, mesh)
        return x if placements is None else x.redistribute(placements=placements)

    by_class = _by_class(placed(weight))
    by_token = [
        x if type(x) is Shard and x.dim < hidden.ndim - 1 and not y.is_shard() else Replicate()
        for x, y in zip(hidden.placements, by_class, strict=True)
    ]
    summed = [Partial() if x.is_shard() else y for x, y in zip(by_token, by_class, strict=True)]
    hidden, weight, shape = placed(hidden, by_token), placed(weight, by_class), hidden.shape[:-1]

    def gather(losses: Tensor) -> Tensor:
        return DTensor.from_local(
            losses, mesh, by_token, shape=torch.Size(shape), stride=tuple(strides(shape))
        ).full_tensor()

    return LocalHead(
        hidden.to_local(),
        weight.to_local(grad_placements=summed),
        None if bias is None else placed(bias, by_class).to_local(grad_placements=summed),
        dtensor.box_at(hidden, mesh.get_coordinate())[:-1],
        dtensor.box_at(weight, mesh.get_coordinate())[0].start,
        tuple(mesh.get_group(axis) for axis, x in enumerate(by_class) if x.is_shard()),
        gather,
    )


def localise(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LocalHead:
    """A DTensor `hidden` is one batch for its whole mesh, so the head can stay sharded."""
    if dtensor.is_sharded(hidden) and len(dtensor.meshes_of([hidden, weight, bias])) == 1:
        return _in_parallel(hidden, weight, bias)
    return LocalHead(dtensor.whole(hidden), _gathered(weight), _gathered(bias))


def same_share(own: LocalHead, like: Any, hidden: Tensor, weight: Any) -> tuple[Tensor, Tensor]:
    """Another head's hidden states and weight, for this rank's tokens and classes. `like` is the
    weight that `own` was made of."""
    hidden = dtensor.whole(hidden)[own.tokens]
    if own.groups and dtensor.meshes_of([weight]) == [like.device_mesh]:
        return hidden, weight.redistribute(placements=_by_class(like)).to_local()
    return hidden, dtensor.whole(weight).narrow(0, own.first_class, len(own.weight))
