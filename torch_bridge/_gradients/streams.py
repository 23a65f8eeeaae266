"""Orders a step after the streams that make its gradients.

A gradient's hook runs as soon as the work that makes it is queued, and FSDP2 queues that on streams
of its own. The step may come later, from another hook on another stream.
"""

from collections.abc import Iterable
from typing import Any

import torch

from torch_bridge._distributed import dtensor


def _card_of(grad: Any) -> torch.device | None:
    if grad.is_cuda:
        return grad.device
    # FSDP2's CPU offload copies a gradient to the host from the current card, without waiting.
    is_offloaded = dtensor.is_sharded(grad) and grad.device_mesh.device_type == "cuda"
    return torch.device("cuda") if is_offloaded else None


def maker_of(grad: torch.Tensor) -> torch.cuda.Stream | None:
    """The stream that makes the gradient. Call this from its hook, with it or its parameter."""
    card = _card_of(grad)
    return None if card is None else torch.cuda.current_stream(card)


def wait_for(arrivals: Iterable[tuple[Any, torch.cuda.Stream | None]]) -> None:
    """Takes gradients with their makers. Whatever is done next sees them finished, and they may be
    freed as soon as it is queued."""
    readers: dict[torch.cuda.Stream, torch.cuda.Stream] = {}
    for grad, maker in arrivals:
        if maker is None:
            continue
        if not grad.is_cuda:
            maker.synchronize()
            continue
        if maker not in readers:
            readers[maker] = torch.cuda.current_stream(maker.device)
            if readers[maker] != maker:
                readers[maker].wait_stream(maker)
        # Even on its maker's stream, the memory may be from the pool of a third.
        dtensor.local(grad).record_stream(readers[maker])
