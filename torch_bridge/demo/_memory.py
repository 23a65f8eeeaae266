"""The most memory that torch holds inside a block, beyond what it held before."""

import contextlib
import dataclasses
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from torch_bridge._routes.packing import with_codes


@dataclasses.dataclass
class Peak:
    bytes: int = 0  # known once the block has ended


@contextlib.contextmanager
def peak_memory(device_type: str) -> Iterator[Peak]:
    peak = Peak()
    if device_type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated() - before
        return
    with torch.profiler.profile(profile_memory=True) as profile:
        yield peak
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = json.loads(path.read_text("utf-8"))["traceEvents"]
    changes = sorted((x["ts"], x["args"]["Bytes"]) for x in events if x.get("name") == "[memory]")
    peak.bytes = max(itertools.accumulate((change for _, change in changes), initial=0))


def held_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """A quantized weight counts with its codes and scales."""
    return sum(x.nbytes for x in with_codes(list(tensors)))
