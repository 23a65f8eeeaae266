"""CUDA graphs for tests: the real one on a GPU, and elsewhere a recording of the step."""

import contextlib
import functools
from unittest import mock

import jax
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_bridge._routes.triton import launching

_READS_ON_HOST = torch.ops.aten._local_scalar_dense.default


class Recorder(TorchDispatchMode):
    """Notes every launch and operation on tensors, and each value that the host reads.

    A replay repeats them on the same memory with the same tables, and runs no code of the step.
    """

    def __init__(self):
        super().__init__()
        self.work, self.launches, self.waits, self._in_kernel = [], [], 0, False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        call = functools.partial(function, *args, **(kwargs or {}))
        result = call()
        if self._in_kernel or function.namespace == "profiler":
            return result
        if function is _READS_ON_HOST:
            self.waits += 1
        else:
            self.work.append((call, result))
        return result

    @contextlib.contextmanager
    def recording(self, capturing=False):
        launch = launching.launch

        def noted(kernel, programs, table, *args, **kwargs):
            call = functools.partial(launch, kernel, programs, table.copy(), *args, **kwargs)
            self.launches.append(kernel.fn.__name__)
            self.work.append((call, None))
            with mock.patch.object(self, "_in_kernel", True):
                call()

        with (
            mock.patch.object(launching, "launch", noted),
            pretending_to_capture() if capturing else contextlib.nullcontext(),
            self,
        ):
            yield self

    @torch.no_grad()
    def replay(self):
        for call, result in self.work:
            for old, new in zip(*map(jax.tree.leaves, (result, call())), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def pretending_to_capture():
    return mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
    )


def captured_and_run(step):
    """Captures `step`, runs it once, and returns what replays it."""
    if torch.get_default_device().type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        graph.replay()
        return graph.replay
    with Recorder().recording(capturing=True) as recorder:
        step()
    assert recorder.waits == 0
    return recorder.replay
