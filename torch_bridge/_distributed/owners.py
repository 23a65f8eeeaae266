"""Matrix optimizers on many ranks: each tensor's owner alone works out its direction."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from torch_bridge._distributed import dtensor

Parcels = dict[int, list[torch.Tensor]]
"""Tensors by the global rank that they go to or come from."""


def disputed_gradient(params: Sequence[torch.Tensor]) -> int | None:
    """The position of a DTensor that has a gradient on only some ranks. All ranks get the same."""
    for mesh in dtensor.meshes_of(params):
        positions = [i for i, p in enumerate(params) if getattr(p, "device_mesh", None) == mesh]
        ours = torch.tensor([int(params[i].grad is not None) for i in positions], device="cpu")
        for position, ranks in zip(positions, dtensor.sum_over(mesh, ours).tolist(), strict=True):
            if 0 < ranks < mesh.size():
                return position
    return None


def check_replicas(group: Any, params: Sequence[torch.Tensor]) -> None:
    """Raises on every rank unless all have parameters of these shapes, with the same in use."""
    ours = tuple((*p.shape, p.grad is None) for p in params if not dtensor.is_sharded(p))
    # Objects would be gathered on the current GPU, which need not be this rank's.
    marks = torch.tensor([digest := hash(ours) // 2, -digest], device=params[0].device)
    dist.all_reduce(marks, dist.ReduceOp.MAX, group)
    if marks.tolist() != [digest, -digest]:
        raise ValueError(
            "the ranks of process_group differ in their parameters, or in which of them have "
            "gradients; give a group of replicas, or leave it out so that each rank works alone"
        )


def assign(shapes: Sequence[Sequence[int]], loads: dict[int, int]) -> list[int]:
    """Gives each tensor, the costliest first, to the rank that has the least load so far."""

    def cost(shape: Sequence[int]) -> int:
        """About the elements of its factors, which both their memory and their work follow."""
        return math.prod(shape) // 8 + sum(n * n for n in shape if n * n <= math.prod(shape))

    owners = [0] * len(shapes)
    for i in sorted(range(len(shapes)), key=lambda i: -cost(shapes[i])):
        owners[i] = min(loads, key=loads.__getitem__)
        loads[owners[i]] += cost(shapes[i])
    return owners


def ranks_of(mesh: Any) -> list[int]:
    return mesh.mesh.flatten().tolist()


def _boxes(tensor: Any) -> dict[int, tuple[slice, ...]]:
    """Each rank's box in the whole tensor."""
    mesh = tensor.device_mesh
    places = zip(ranks_of(mesh), np.ndindex(*mesh.shape), strict=True)
    return {rank: dtensor.box_at(tensor, coordinate) for rank, coordinate in places}


def _swap(device_type: str, outgoing: Parcels, incoming: Parcels) -> None:
    """Fills the incoming tensors, with one message from each rank."""
    rank, operations = dist.get_rank(), []
    received: list[tuple[torch.Tensor, torch.Tensor]] = []
    for target, source in zip(incoming.pop(rank, []), outgoing.pop(rank, []), strict=True):
        target.copy_(source)
    for peer, tensors in outgoing.items():
        if parts := [x.contiguous().view(-1).view(torch.uint8) for x in tensors if x.numel()]:
            operations.append(dist.P2POp(dist.isend, torch.cat(parts).to(device_type), peer))
    for peer, tensors in incoming.items():
        if tensors := [x for x in tensors if x.numel()]:
            sizes = [x.nbytes for x in tensors]
            message = torch.empty(sum(sizes), dtype=torch.uint8, device=device_type)
            operations.append(dist.P2POp(dist.irecv, message, peer))
            received += zip(tensors, message.split(sizes), strict=True)
    for request in dist.batch_isend_irecv(operations) if operations else ():
        request.wait()
    for target, raw in received:
        aligned = raw.clone() if raw.storage_offset() % target.itemsize else raw
        target.copy_(aligned.view(target.dtype).view(target.shape))


def gather(sharded: Sequence[tuple[int, Any]]) -> list[Any]:
    """Sends each DTensor to its owner, given (owner, DTensor) pairs on one mesh. Returns the whole
    tensors that this rank owns, and None for the others."""
    rank, wholes = dist.get_rank(), []
    outgoing: Parcels = collections.defaultdict(list)
    incoming: Parcels = collections.defaultdict(list)
    for owner, tensor in sharded:
        shard, boxes = dtensor.local(tensor), _boxes(tensor)
        wholes.append(whole := shard.new_empty(tensor.shape) if owner == rank else None)
        # Of several replicas one sends: the owner itself, if it is among them.
        senders = {str(boxes[each]): each for each in [*boxes, owner]}
        for sender in senders.values():
            if sender == rank:
                outgoing[owner].append(shard)
            if whole is not None:
                incoming[sender].append(whole[boxes[sender]])
    _swap(sharded[0][1].device_mesh.device_type, outgoing, incoming)
    return wholes


def scatter(wholes: Sequence[Any], sharded: Sequence[tuple[int, Any]]) -> None:
    """The inverse of `gather`: it fills the DTensors."""
    outgoing: Parcels = collections.defaultdict(list)
    incoming: Parcels = collections.defaultdict(list)
    for whole, (owner, tensor) in zip(wholes, sharded, strict=True):
        incoming[owner].append(dtensor.local(tensor))
        for peer, box in _boxes(tensor).items() if whole is not None else ():
            outgoing[peer].append(whole[box])
    _swap(sharded[0][1].device_mesh.device_type, outgoing, incoming)
