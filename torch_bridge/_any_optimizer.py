"""Gives any torch optimizer stochastic rounding, by running its step in a `RoundingMode`."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from jax_opt._for_torch import arguments
from torch_bridge._gradients.sums import GradientSums
from torch_bridge._optimizer.base import HalfstepOptimizer
from torch_bridge._optimizer.wrappers import unwrapped
from torch_bridge._rounding_mode import RoundingMode
from torch_bridge._state.settings import plain

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)

# Each group holds these, so that checkpoints do. The bare optimizer takes no notice of them.
_SEED, _STEPS = "halfstep_seed", "halfstep_steps"

# Besides `step`, schedule-free optimizers move the weights in these.
_SWITCHES = ("train", "eval")


def is_wrapped(optimizer: torch.optim.Optimizer) -> bool:
    return "_halfstep_seed" in vars(optimizer)


def check_range(optimizer_cls: type, params: Any) -> None:
    is_float16 = (param.requires_grad and param.dtype == torch.float16 for param in params)
    if not issubclass(optimizer_cls, torch.optim.SGD) and any(is_float16):
        raise ValueError(
            f"{optimizer_cls.__name__} has float16 parameters, and state of that dtype would lose "
            "the squares of small gradients; cast the model to bfloat16, or use SRAdamW"
        )


def _ready(optimizer: Any) -> None:
    groups = optimizer.param_groups
    check_range(type(optimizer), (param for group in groups for param in group["params"]))
    for group in groups:
        group.setdefault(_SEED, optimizer._halfstep_seed)
        group.setdefault(_STEPS, 0)
    optimizer._sums.follow()


def _mode(optimizer: Any, method: str) -> RoundingMode:
    _ready(optimizer)
    first = optimizer.param_groups[0]
    return RoundingMode(first[_SEED], 2 + ("step", *_SWITCHES).index(method), first[_STEPS])


def _unrounded(mode: RoundingMode, closure: Callable[[], Any]) -> Any:
    """Leaves the mode altogether, since a compiled model would run uncompiled inside one."""
    mode.__exit__(None, None, None)
    try:
        return closure()
    finally:
        mode.__enter__()


@contextlib.contextmanager
def _one_tensor_at_a_time(groups: list[dict[str, Any]]) -> Iterator[None]:
    """The mode takes a list's tensors in turn anyway, and `foreach` would keep a temporary for
    each."""
    before = [(group, group["foreach"]) for group in groups if "foreach" in group]
    for group, _ in before:
        group["foreach"] = False
    try:
        yield
    finally:
        for group, value in before:
            group["foreach"] = value


def _step(optimizer: Any, bare: Any, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
    mode, groups = _mode(optimizer, "step"), optimizer.param_groups
    given = [] if closure is None else [functools.partial(_unrounded, mode, closure)]
    with mode, _one_tensor_at_a_time(groups):
        loss = bare(*given, *args, **kwargs)
    optimizer._sums.end_step()
    for group in groups:
        group[_STEPS] += 1
    return loss


def _switch(optimizer: Any, bare: Any) -> Any:
    with _mode(optimizer, bare.__name__):
        return bare()


def _load(optimizer: Any, bare: Any, state_dict: dict[str, Any]) -> None:
    """torch casts all state to its parameter's dtype as it loads. That would spoil what an
    optimizer keeps in float32, such as Adafactor's sums and NAdam's product of momenta."""
    bare(state_dict)
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for param, key in zip(group["params"], saved["params"], strict=True):
            for name, value in state_dict["state"].get(key, {}).items():
                loaded = optimizer.state[param].get(name)
                is_cast = (
                    torch.is_tensor(value)
                    and torch.is_tensor(loaded)
                    and value.dtype != loaded.dtype
                )
                # The moments of a run in float32 are narrowed, as those of a new run would be.
                if is_cast and (_STEPS in saved or value.shape != param.shape):
                    optimizer.state[param][name] = value.to(loaded.device, copy=True)
    _ready(optimizer)


def _add_param_group(optimizer: Any, bare: Any, param_group: dict[str, Any]) -> None:
    bare(param_group)
    _ready(optimizer)


def _replace(optimizer: Any, name: str, replacement: Callable[..., Any]) -> None:
    bare = getattr(optimizer, name)

    @torch.compiler.disable
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(self, bare, *args, **kwargs)

    # Schedulers need a bound method, with the marks that an earlier one has left on it.
    setattr(
        optimizer,
        name,
        types.MethodType(functools.wraps(getattr(bare, "__func__", bare))(method), optimizer),
    )


def _rebuilt(cls: Any, state: dict[str, Any], seed: int) -> Any:
    """Pickles name this function."""
    (optimizer := cls.__new__(cls)).__setstate__(state)
    return _wrap(optimizer, seed)


def _reduce(optimizer: Any, protocol: int) -> tuple[Any, ...]:
    return _rebuilt, (type(optimizer), optimizer.__getstate__(), optimizer._halfstep_seed)


def _wrap(optimizer: Any, seed: int) -> Any:
    optimizer._halfstep_seed, optimizer._in_backward = seed, None
    optimizer._sums = GradientSums(optimizer)
    _ready(optimizer)
    _replace(optimizer, "step", _step)
    _replace(optimizer, "load_state_dict", _load)
    _replace(optimizer, "add_param_group", _add_param_group)
    for name in _SWITCHES:
        if callable(getattr(optimizer, name, None)):
            _replace(optimizer, name, _switch)
    optimizer.__reduce_ex__ = types.MethodType(_reduce, optimizer)
    return optimizer


def with_stochastic_rounding(optimizer: _Optimizer, *, seed: int = 0) -> _Optimizer:
    """Makes any torch optimizer train bfloat16 weights without losing small updates.

    Its step then runs inside `stochastic_rounding`, but a closure does not. It stays an instance of
    its own class, and its checkpoints also load into the bare optimizer. Replicas stay identical,
    and a run resumes bit for bit. halfstep's own optimizers are several times faster, and are
    returned as they are.

    Args:
      optimizer: it is changed in place, and returned. Only SGD may have float16 parameters.
      seed: of the rounding noise.

    Example:
      >>> import torch, torch_bridge
      >>> model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
      >>> optimizer = torch.optim.Adafactor(model.parameters())
      >>> optimizer = torch_bridge.with_stochastic_rounding(optimizer)
      >>> model(torch.ones(4, dtype=torch.bfloat16)).sum().backward()
      >>> optimizer.step()
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer must be an instance of torch.optim.Optimizer, got {optimizer!r}"
        )
    arguments.seed_words(seed := plain(seed))
    if (inner := unwrapped(optimizer)) is not optimizer:
        with_stochastic_rounding(inner, seed=seed)
        return optimizer
    if isinstance(optimizer, HalfstepOptimizer):
        return optimizer
    groups = optimizer.param_groups
    check_range(type(optimizer), (param for group in groups for param in group["params"]))
    if any(group.get("differentiable") for group in groups):
        raise ValueError(
            "differentiable=True is not supported with stochastic rounding; leave it out"
        )
    for group in groups:
        group[_SEED] = seed
    return optimizer if is_wrapped(optimizer) else _wrap(optimizer, seed)
