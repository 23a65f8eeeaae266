"""Keeps torch.compile out of a function."""

from collections.abc import Callable
from typing import Any

import torch


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, for a function that runs for each parameter in each pass. That
    wrapper would double its time, and this private call keeps the compiler out at no cost."""
    try:
        skip, frames = torch._dynamo.types.FrameAction.SKIP, torch._dynamo.eval_frame
        frames.set_code_exec_strategy(function.__code__, frames.FrameExecStrategy(skip, skip))
    except AttributeError:
        return torch.compiler.disable(function)
    return function
