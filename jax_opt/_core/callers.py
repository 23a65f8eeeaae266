"""Finds out from the call stack which of optax's wrappers an optimizer is running in.

optax tells a transformation nothing about what is around it, and its wrappers are closures that
cannot be inspected from outside. This is the one module that relies on how they are written.
"""

import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class OuterUpdate(NamedTuple):
    """A call of the outermost wrapper's `update`, which is under way."""

    repeat: Callable[[], Any]  # makes the call again, though perhaps on other gradients
    state: Any
    params: Any


def _optax_frames() -> Iterator[types.FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("optax."):
            yield frame


def is_scheduled(name: str) -> bool:
    """Whether `optax.inject_hyperparams` is calling, and took this argument for a schedule."""
    return any(name in frame.f_locals.get("sched_hps", ()) for frame in _optax_frames())


def outer_update() -> OuterUpdate | None:
    frames = [x for x in _optax_frames() if x.f_code.co_name in ("update", "update_fn")]
    if not frames:
        return None
    code, values = frames[-1].f_code, dict(frames[-1].f_locals)
    cells = tuple(types.CellType(values.get(name)) for name in code.co_freevars)
    function = types.FunctionType(code, frames[-1].f_globals, closure=cells)
    names, _, extra = inspect.getargs(code)
    # A chain has replaced its `updates` by the results of the links before this one.
    arguments = {name: values.get(name) for name in names} | values.get(extra or "", {})
    return OuterUpdate(lambda: function(**arguments), values.get("state"), values.get("params"))
