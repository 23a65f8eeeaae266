"""The most memory that a torch call holds beyond what was held before it."""

import itertools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from bench._timing import on_gpu


def torch_peak_bytes(call: Callable[[], object], device: str | None = None) -> int:
    if device == "cuda" or (device is None and on_gpu()):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = json.loads(path.read_text("utf-8"))["traceEvents"]
    changes = sorted((x["ts"], x["args"]["Bytes"]) for x in events if x.get("name") == "[memory]")
    return max(itertools.accumulate((change for _, change in changes), initial=0))
