"""Checks that another library's optimizer steps in a way that halfstep can follow, and steps a
part of its parameters."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_bridge._gradients.sums import first_elements
from torch_bridge._rounding_mode import NARROW, address_of
from torch_bridge._state.layout import Group

_PATIENCE = 32  # steps in which an optimizer that has no state may leave every weight alone


def check_range(optimizer_cls: type, params: Any) -> None:
    is_float16 = (param.requires_grad and param.dtype == torch.float16 for param in params)
    if not issubclass(optimizer_cls, torch.optim.SGD) and any(is_float16):
        raise ValueError(
            f"{optimizer_cls.__name__} has float16 parameters, and state of that dtype would lose "
            "the squares of small gradients; cast the model to bfloat16, or use SRAdamW"
        )


class UnseenWrites:
    """Notices an optimizer that writes through pointers, where no rounding can reach: its state or
    its weights change though none of torch's operations has written to them."""

    def __init__(self) -> None:
        self._seen: set[int] = set()  # the ids of the parameters that torch's operations step
        self._idle_steps = 0

    @contextlib.contextmanager
    def watching(self, optimizer: Any, written: set[Any]) -> Iterator[None]:
        """The block takes a step, and adds the address of each storage that it writes."""
        params = (x for group in optimizer.param_groups for x in group["params"])
        params = (x for x in params if id(x) not in self._seen and x.requires_grad)
        waiting = [(x, address_of(x)) for x in params if x.dtype in NARROW]
        samples = [
            (x, address_of(x), first_elements(x))
            for param, _ in waiting
            if param.grad is not None or optimizer.state.get(param)
            for x in (param, *optimizer.state.get(param, {}).values())
            if torch.is_tensor(x) and x.ndim and address_of(x) and x.is_contiguous()
        ]
        yield
        self._seen.update(id(x) for x, at in waiting if at in written or at != address_of(x))
        untouched = (each for each in samples if each[1] == address_of(each[0]))
        has_changed = any(
            at not in written and not torch.equal(old, first_elements(x))
            for x, at, old in untouched
        )
        # Without state there may be no change to see, since that is just what rounding loses.
        has_gradients = any(param.grad is not None for param, _ in waiting)
        self._idle_steps += has_gradients and not (self._seen or optimizer.state)
        if has_changed or self._idle_steps >= _PATIENCE:
            raise RuntimeError(
                f"{type(optimizer).__name__} does not write its weights with torch's operations, "
                "so halfstep cannot round them, and small updates are lost. Choose its form "
                "without kernels of its own (often fused=False or triton=False), or use SRAdamW."
            )


@contextlib.contextmanager
def with_params(optimizer: Any, lists: Sequence[list[torch.Tensor]]) -> Iterator[list[Group]]:
    """Gives the optimizer copies of its groups that have these parameters."""
    groups, before = optimizer.param_groups, list(optimizer.param_groups)
    groups[:] = [x | {"params": params} for x, params in zip(before, lists, strict=True)]
    try:
        yield list(groups)
    finally:
        groups[:] = before


def bare_step(optimizer: Any) -> Callable[[], Any]:
    """Its class's `step` without torch's hooks, which should run once for a whole step."""
    step = type(optimizer).step
    return (step.__wrapped__ if getattr(step, "hooked", False) else step).__get__(optimizer)


def check_steps_each_alone(optimizer: Any) -> None:
    """Raises unless a step of one parameter leaves all but that one's state as it was. It is tried
    on a parameter of its own."""

    def shared(groups: Sequence[Group]) -> str:
        tables = [vars(optimizer), *groups]
        return repr([(k, x) for y in tables for k, x in y.items() if isinstance(x, int | float)])

    groups, attributes = optimizer.param_groups, dict(vars(optimizer))
    like = next(param for group in groups for param in group["params"])
    sample = torch.ones(8, 8, dtype=like.dtype, device=like.device, requires_grad=True)
    sample.grad, keys, before = sample.detach().clone(), set(optimizer.state), shared(groups)
    try:
        with with_params(optimizer, [[sample], *([] for _ in groups[1:])]) as copies:
            bare_step(optimizer)()
            is_alone = shared(copies) == before and set(optimizer.state) <= keys | {sample}
    except Exception:  # as when it needs a closure
        is_alone = False
    finally:
        vars(optimizer).update(attributes)
        for key in set(optimizer.state) - keys:
            del optimizer.state[key]
    if not is_alone:
        raise TypeError(
            f"{type(optimizer).__name__} does not step each parameter by itself, so it cannot step "
            "in backward; take ordinary steps"
        )
