"""DTensors, as FSDP2 and tensor parallelism make them: where a shard lies, and moving shards."""

import math
import sys
from typing import Any, NamedTuple

import torch

from kernels_pallas._indexing import Gaps, shard_gaps, strides


def is_sharded(tensor: Any) -> bool:
    # The module is slow to import, and there can be no DTensor until someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> torch.Tensor:
    """Every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


class Place(NamedTuple):
    """This rank's box in the whole tensor."""

    box: tuple[slice, ...]
    offset: int  # the row-major index of its first element
    gaps: Gaps


def locate(tensor: Any, name: str = "a parameter") -> Place:
    from torch.distributed.tensor import Replicate, Shard

    mesh, placements = tensor.device_mesh, tensor.placements
    refusal = TypeError(
        f"{name} is a DTensor with placements {placements}, which halfstep cannot step on this "
        "rank; use Shard and Replicate, as fully_shard and parallelize_module do"
    )
    if (coordinate := mesh.get_coordinate()) is None:
        raise refusal
    splits: list[int] = []  # of mesh axes, in the order in which they cut the tensor
    for axis in reversed(range(mesh.ndim)):
        placement = placements[axis]
        if hasattr(placement, "split_factor"):
            # FSDP2 marks so an axis that cuts what tensor parallelism, on later axes, has cut.
            earlier = math.prod(mesh.size(a) for a in splits if placements[a].dim == placement.dim)
            if placement.split_factor != earlier:
                raise refusal
            splits.append(axis)
        elif type(placement) is Shard:
            splits.insert(0, axis)
        elif type(placement) is not Replicate:
            raise refusal

    spans = [range(n) for n in tensor.shape]
    for axis in splits:
        dim = placements[axis].dim
        size = -(-len(spans[dim]) // mesh.size(axis))
        spans[dim] = spans[dim][coordinate[axis] * size : (coordinate[axis] + 1) * size]
    shape = tuple(map(len, spans))
    if shape != tensor.to_local().shape:
        raise refusal
    offset = sum(
        span.start * int(stride) for span, stride in zip(spans, strides(tensor.shape), strict=True)
    )
    gaps = shard_gaps(shape, tensor.shape) if all(shape) else ()
    return Place(tuple(slice(span.start, span.stop) for span in spans), offset % 2**32, gaps)


def placed_like(value: Any, param: Any) -> torch.Tensor:
    """`value`, of the parameter's shape, sharded as that is. It may share memory with `value`."""
    if not is_sharded(param):
        return whole(value)
    if is_sharded(value) and value.device_mesh == param.device_mesh:
        return (
            value
            if value.placements == param.placements
            else value.redistribute(placements=param.placements)
        )
    result = torch.empty_like(param, dtype=value.dtype)
    with torch.no_grad():
        local(result).copy_(whole(value)[locate(param).box])
    return result


def replicas(tensor: Any) -> int:
    mesh = tensor.device_mesh
    return math.prod(
        mesh.size(axis) for axis, p in enumerate(tensor.placements) if p.is_replicate()
    )


def sum_over(mesh: Any, value: float) -> float:
    total = torch.tensor(value, dtype=torch.float64, device=mesh.device_type)
    for group in mesh.get_all_groups():
        torch.distributed.all_reduce(total, group=group)
    return total.item()


def broadcast(mesh: Any, source: list[int], tensor: torch.Tensor) -> None:
    """From the rank at the coordinate `source`, along one mesh axis after another."""
    for group, index in zip(mesh.get_all_groups(), source, strict=True):
        torch.distributed.broadcast(tensor, group=group, group_src=index)
