"""DTensors, as FSDP2 and tensor parallelism make them: where a shard lies, and moving shards."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from kernels_pallas.elementwise.indexing import Gaps, is_huge, shard_gaps, strides

PLAIN = frozenset((torch.Tensor, torch.nn.Parameter))


def is_sharded(tensor: Any) -> bool:
    if type(tensor) in PLAIN:
        return False
    # The module is slow to import, and there can be no DTensor until someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if type(tensor) not in PLAIN and is_sharded(tensor) else tensor


def with_local(tensor: Any, shard: torch.Tensor) -> torch.Tensor:
    """A tensor that is sharded alike, and whose part on this rank is `shard`."""
    if not is_sharded(tensor):
        return shard
    like = {"shape": tensor.shape, "stride": tensor.stride()}
    if shard.device.type in (tensor.device_mesh.device_type, "meta"):
        return type(tensor).from_local(shard, tensor.device_mesh, tensor.placements, **like)
    # `from_local` would move a shard that FSDP2 has offloaded to the host, and so copy a stand-in
    # into a plain tensor. Only the private constructor leaves it where it is.
    spec = with_local(tensor, torch.empty(shard.shape, dtype=shard.dtype, device="meta"))._spec  # type: ignore[attr-defined]
    return type(tensor)(shard, spec, requires_grad=False)


def distribution(tensor: Any) -> tuple[Any, ...] | None:
    """How a tensor lies over its ranks; None for a plain one."""
    return (tensor.device_mesh, tensor.placements, tensor.shape) if is_sharded(tensor) else None


def _reachable(mesh: Any, tensor: Any) -> Any:
    """The tensor where the mesh's collectives can reach it. FSDP2's CPU offload keeps shards on
    the host, where NCCL cannot."""
    return tensor if tensor.device.type == mesh.device_type else tensor.to(mesh.device_type)


def whole(tensor: Any) -> torch.Tensor:
    """Every rank must call this."""
    if not is_sharded(tensor):
        return tensor
    return _reachable(tensor.device_mesh, tensor).full_tensor().to(tensor.device)


class Place(NamedTuple):
    """This rank's box in the whole tensor."""

    box: tuple[slice, ...]
    origin: int = 0  # the row-major index of its first element
    gaps: Gaps = ()
    huge: bool = False  # whether indices in the whole tensor need a high word

    def index_at(self, position: Any) -> Any:
        """The index in the whole tensor of the element at this position in the flattened shard."""
        return self.origin + position + sum(position // run * gap for run, gap in self.gaps)


def _refusal(tensor: Any, name: str) -> TypeError:
    return TypeError(
        f"{name} is a DTensor with placements {tensor.placements}, which halfstep cannot step on "
        "this rank; use Shard and Replicate, as fully_shard and parallelize_module do"
    )


def box_at(tensor: Any, coordinate: Sequence[int], name: str = "a parameter") -> tuple[slice, ...]:
    """The box of a DTensor that the rank at this place in its mesh holds."""
    from torch.distributed.tensor import Replicate, Shard

    mesh, placements = tensor.device_mesh, tensor.placements
    splits: list[int] = []  # of mesh axes, in the order in which they cut the tensor
    for axis in reversed(range(mesh.ndim)):
        placement = placements[axis]
        if hasattr(placement, "split_factor"):
            # FSDP2 marks so an axis that cuts what tensor parallelism, on later axes, has cut.
            earlier = math.prod(mesh.size(a) for a in splits if placements[a].dim == placement.dim)
            if placement.split_factor != earlier:
                raise _refusal(tensor, name)
            splits.append(axis)
        elif type(placement) is Shard:
            splits.insert(0, axis)
        elif type(placement) is not Replicate:
            raise _refusal(tensor, name)

    spans = [range(n) for n in tensor.shape]
    for axis in splits:
        dim = placements[axis].dim
        size = -(-len(spans[dim]) // mesh.size(axis))
        spans[dim] = spans[dim][coordinate[axis] * size : (coordinate[axis] + 1) * size]
    return tuple(slice(span.start, span.start + len(span)) for span in spans)


def locate(tensor: Any, name: str = "a parameter") -> Place:
    if not is_sharded(tensor):
        return Place((), huge=is_huge(tensor.shape))
    if (coordinate := tensor.device_mesh.get_coordinate()) is None:
        raise _refusal(tensor, name)
    box = box_at(tensor, coordinate, name)
    if (shape := tuple(span.stop - span.start for span in box)) != tensor.to_local().shape:
        raise _refusal(tensor, name)
    origin = sum(
        span.start * stride for span, stride in zip(box, strides(tensor.shape), strict=True)
    )
    gaps = shard_gaps(shape, tensor.shape) if all(shape) else ()
    if any(run >= 2**31 for run, _ in gaps):  # kernels count within a run in 32 bits
        raise ValueError(f"one row of this rank's shard of {name} is too long; shard it by rows")
    return Place(box, origin, gaps, is_huge(tensor.shape))


def placed_like(value: Any, param: Any) -> torch.Tensor:
    """`value`, of the parameter's shape, sharded as that is. It may share memory with `value`."""
    if not is_sharded(param):
        return whole(value)
    if is_sharded(value) and value.device_mesh == param.device_mesh:
        if value.placements == param.placements:
            return value
        moved = _reachable(value.device_mesh, value).redistribute(placements=param.placements)
        return moved.to(value.device)
    result = torch.empty_like(param, dtype=value.dtype)
    with torch.no_grad():
        local(result).copy_(whole(value)[locate(param).box])
    return result


def cuts_rows_at_multiples(tensor: Any, unit: int) -> bool:
    """Whether every rank's part of a row is a multiple of `unit` long. All ranks agree on this."""
    pairs = enumerate(tensor.placements) if is_sharded(tensor) else ()
    last = (-1, tensor.ndim - 1)
    cuts = [tensor.device_mesh.size(axis) for axis, p in pairs if getattr(p, "dim", None) in last]
    width, shards = tensor.shape[-1], math.prod(cuts)
    return -(-width // shards) % unit == 0 and (len(cuts) < 2 or width % shards == 0)


def cuts_later_axes(tensor: Any) -> bool:
    """Whether it is sharded along any axis but the first."""
    placements = tensor.placements if is_sharded(tensor) else ()
    return any(getattr(each, "dim", 0) % tensor.ndim for each in placements)


def _without_memory(tensor: Any, shape: Sequence[int], local_shape: Sequence[int]) -> torch.Tensor:
    shard = torch.empty(local_shape, device="meta")
    if not is_sharded(tensor):
        return shard
    like = {"shape": torch.Size(shape), "stride": tuple(strides(shape))}
    return type(tensor).from_local(shard, tensor.device_mesh, tensor.placements, **like)


def with_shorter_rows(tensor: Any, shape: Sequence[int]) -> torch.Tensor:
    """A tensor with no memory that is sharded alike. Its last axis stands for all of the tensor's
    from that one on."""
    own, axis = local(tensor).shape, len(shape) - 1
    width = math.prod(own[axis:]) * shape[-1] // math.prod(tensor.shape[axis:])
    return _without_memory(tensor, shape, (*own[:axis], width))


def with_same_first_axis(tensor: Any, shape: Sequence[int]) -> torch.Tensor:
    """A tensor with no memory that is sharded alike, for one that `cuts_only_first_axis`."""
    return _without_memory(tensor, shape, (len(local(tensor)), *shape[1:]))


def cuts_only_first_axis(tensor: Any) -> bool:
    is_cut = is_sharded(tensor) and not all(each.is_replicate() for each in tensor.placements)
    return is_cut and not cuts_later_axes(tensor)


def empty_by_rows(like: Any, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A DTensor on the mesh and device of `like`, whose first axis is shared among all ranks."""
    from torch.distributed import tensor

    mesh = like.device_mesh
    rows = [tensor.Shard(0)] * mesh.ndim
    return tensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=rows).to(like.device)


def replicas(tensor: Any) -> int:
    """How many ranks of the tensor's mesh hold each of its elements."""
    pairs = enumerate(tensor.placements) if is_sharded(tensor) else ()
    return math.prod(tensor.device_mesh.size(axis) for axis, p in pairs if p.is_replicate())


def meshes_of(tensors: Iterable[Any]) -> list[Any]:
    """The distinct meshes of these tensors, in an order on which all ranks agree."""
    return list(dict.fromkeys(x.device_mesh for x in tensors if is_sharded(x)))


def sum_over(mesh: Any, values: torch.Tensor) -> torch.Tensor:
    """The sum over the mesh's ranks, on the mesh's device. It may overwrite `values`."""
    total = _reachable(mesh, values)
    for group in mesh.get_all_groups():
        torch.distributed.all_reduce(total, group=group)
    return total
