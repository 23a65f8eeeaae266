"""The most memory that a torch call holds beyond what was held before it."""

import itertools
from collections.abc import Callable

import torch

from bench._timing import on_gpu


def torch_peak_bytes(call: Callable[[], object]) -> int:
    if on_gpu():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return max(itertools.accumulate(event.self_cpu_memory_usage for event in events))
