"""One hook on a parameter, which counts the passes that add to its gradient and tells its watchers.

torch holds a hook where the garbage collector cannot see it, so the hook itself holds nothing. The
watchers are listed in an attribute of the parameter, and weakly.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from torch_bridge._uncompiled import uncompiled


class Watcher(Protocol):
    param: Any

    def after_pass(self) -> None: ...

    def kept_alive(self) -> object:
        """Whatever must live for as long as the parameter does."""


def when_freed(owner: object, function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    """Calls the function once `owner` is freed or the result is called, but not as Python exits."""
    finalizer = weakref.finalize(owner, function, *args)
    finalizer.atexit = False
    return finalizer


@uncompiled
def _count_pass(param: Any) -> None:
    if is_compiling():  # as by compiled autograd, which traces hooks
        _count_pass_untraced(param)
        return
    watchers = param._halfstep_watchers
    watchers.passes += 1
    if watchers.passes >= watchers.first_told:
        for reference in watchers.references:
            reference().after_pass()


_count_pass_untraced = torch.compiler.disable(_count_pass)


def mend_after_swap(param: Any) -> None:
    """`swap_tensors` leaves a parameter's hooks listed, but autograd calls them, and any that are
    added later, only once the lists have been assigned again."""
    for hooks in "_backward_hooks", "_post_accumulate_grad_hooks":
        setattr(param, hooks, getattr(param, hooks, None))


class Watchers:
    """Those of one parameter, with the latest last. They are told of each pass from the
    `first_told` on, and set `passes` back themselves."""

    def __init__(self, param: Any, seeds: Any) -> None:
        self.references: list[weakref.ref[Any]] = []
        self.passes = self.first_told = 0
        self.param_id, self.kept_alive = id(param), None
        self.seeds = (
            seeds  # of its last step: the one that was asked for, and the one that was used
        )
        # torch hooks no frozen tensor, but keeps the hook for when it is unfrozen.
        with contextlib.ExitStack() as stack:
            if not param.requires_grad:
                stack.callback(param.requires_grad_().requires_grad_, False)
            self.hook = param.register_post_accumulate_grad_hook(_count_pass)
        mend_after_swap(param)
        when_freed(self, _watch_again, self.references, self.hook)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A saved parameter takes its attributes along, and must load without halfstep."""
        return collections.OrderedDict, ()


def _watch_again(references: list[weakref.ref[Any]], hook: RemovableHandle) -> None:
    """`torch.utils.swap_tensors`, with which a module may load or cast its weights, takes away a
    parameter's hooks and attributes. That those are freed is the only sign of it."""
    hook.remove()
    for watcher in filter(None, [reference() for reference in references]):
        watch(watcher)


def _forget_the_dead(references: list[weakref.ref[Any]], hook: RemovableHandle) -> None:
    references[:] = [x for x in references if x() is not None]
    if not references:
        hook.remove()


def can_watch(param: torch.Tensor) -> bool:
    return param.is_leaf and (
        param.requires_grad or (param.is_floating_point() and not param.is_inference())
    )


def watch(watcher: Watcher) -> Watchers:
    """Makes it the latest watcher of its parameter."""
    watchers: Any = getattr(param := watcher.param, "_halfstep_watchers", None)
    # A copy of a parameter has its attributes, but not its hook.
    is_own = isinstance(watchers, Watchers) and watchers.param_id == id(param)
    if not (is_own and watchers.references):
        seeds = watchers.seeds if is_own else (None, None)
        watchers = param._halfstep_watchers = Watchers(param, seeds)
    others = [x for x in watchers.references if x() is not watcher]
    if len(others) == len(watchers.references):
        when_freed(watcher, _forget_the_dead, watchers.references, watchers.hook)
    watchers.first_told = 0
    watchers.references[:] = [*others, weakref.ref(watcher)]
    watchers.kept_alive = [x().kept_alive() for x in watchers.references]
    return watchers


def watchers_of(watcher: Watcher) -> Watchers:
    """They are looked up each time, since only their parameter may keep them alive."""
    return getattr(watcher.param, "_halfstep_watchers", None) or watch(watcher)


def is_latest(watcher: Watcher) -> bool:
    return watchers_of(watcher).references[-1]() is watcher


def after_this_pass(callback: Callable[[], None]) -> None:
    """Runs it as the backward pass ends, for which torch has only private calls. Reentrant
    checkpointing runs passes inside a node of another, and then it waits for the outermost."""

    def at_the_end() -> None:
        outer = torch._C._current_autograd_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        if not following:
            callback()
            return

        def in_the_outer_pass(_: Any) -> None:
            hook.remove()
            after_this_pass(callback)

        hook = following[0].register_prehook(in_the_outer_pass)

    torch.autograd.Variable._execution_engine.queue_callback(at_the_end)
