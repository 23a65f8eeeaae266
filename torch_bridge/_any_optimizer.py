"""Gives any torch optimizer stochastic rounding, by running its step in a `RoundingMode`."""

import contextlib
import functools
import re
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from jax_opt._for_torch import arguments
from kernels_pallas.formats import weights
from torch_bridge import _foreign_steps as foreign
from torch_bridge._gradients.sums import GradientSums
from torch_bridge._optimizer.base import HalfstepOptimizer
from torch_bridge._optimizer.wrappers import unwrapped
from torch_bridge._rounding_mode import DitheringMode, RoundingMode
from torch_bridge._routes.packing import is_quantized
from torch_bridge._state.layout import places_of
from torch_bridge._state.settings import plain
from torch_bridge._step.interrupts import DeferredInterrupt

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)

# Each group holds these, so that checkpoints do. The bare optimizer takes no notice of them.
_SEED, _STEPS = "halfstep_seed", "halfstep_steps"

# Schedule-free optimizers move the weights in these, and the second undoes the first.
_SWITCHES = ("eval", "train")
# Trainers' own wrappers only pass a step on.
_TRAINERS = ("accelerate", "lightning", "pytorch_lightning", "deepspeed")


def is_wrapped(optimizer: Any) -> bool:
    return "_halfstep_seed" in getattr(optimizer, "__dict__", ())


def _check_params(optimizer: Any) -> None:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    foreign.check_range(type(optimizer), params)
    if any(param.requires_grad and is_quantized(param) for param in params):
        raise weights.refusal("a weight", f"{type(optimizer).__name__} cannot feed errors back")


def _ready(optimizer: Any) -> None:
    groups = optimizer.param_groups
    _check_params(optimizer)
    for group in groups:
        group.setdefault(_SEED, optimizer._halfstep_seed)
        group.setdefault(_STEPS, 0)
    optimizer._sums.follow()


def _mode(optimizer: Any, *words: int, kind: Any = RoundingMode) -> Any:
    first = optimizer.param_groups[0]
    mode = kind(first[_SEED], *words, first[_STEPS])
    mode.takes_custom_operations = True
    return mode


def _enter(stack: contextlib.ExitStack, mode: RoundingMode) -> None:
    """Nothing can be compiled inside a mode, and a step that demands it would raise."""
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    stack.enter_context(mode)


def _unrounded(stack: contextlib.ExitStack, mode: RoundingMode, closure: Callable[[], Any]) -> Any:
    """Leaves the mode altogether, since a compiled model would run uncompiled inside one."""
    stack.close()
    try:
        return closure()
    finally:
        _enter(stack, mode)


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


def _run(
    optimizer: Any, mode: RoundingMode, step: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    stack = contextlib.ExitStack()

    def unrounded(x: Any) -> Any:
        return functools.partial(_unrounded, stack, mode, x) if callable(x) else x

    groups, writes = optimizer.param_groups, optimizer._halfstep_writes
    watching = writes.watching(optimizer, mode.written) if writes else contextlib.nullcontext()
    optimizer._halfstep_is_stepping = True
    try:
        with watching, stack, _one_tensor_at_a_time(groups):
            _enter(stack, mode)
            return step(*map(unrounded, args), **{k: unrounded(x) for k, x in kwargs.items()})
    finally:
        optimizer._halfstep_is_stepping = False


def _step(optimizer: Any, bare: Any, *args: Any, **kwargs: Any) -> Any:
    """Serves `step`, and parts of a step that the user calls, such as SAM's `first_step`."""
    if optimizer._halfstep_is_stepping:
        return bare(*args, **kwargs)
    _ready(optimizer)
    if optimizer._in_backward is not None:
        optimizer._in_backward._finish_step()
    has_closure = any(map(callable, [*args, *kwargs.values()]))
    with contextlib.nullcontext() if has_closure else DeferredInterrupt():
        result = _run(optimizer, _mode(optimizer, 2), bare, *args, **kwargs)
        optimizer._sums.end_step()
        for group in optimizer.param_groups:
            group[_STEPS] += 1
    return result


def _take_step(optimizer: Any, positions: list[int]) -> None:
    """Steps the parameters at these positions, for `step_in_backward`."""
    _ready(optimizer)
    groups = optimizer.param_groups
    lists: list[list[torch.Tensor]] = [[] for _ in groups]
    for number, index in map(places_of(groups).__getitem__, positions):
        lists[number].append(groups[number]["params"][index])
    with foreign.with_params(optimizer, lists):
        _run(optimizer, _mode(optimizer, 4, positions[0]), foreign.bare_step(optimizer))


def _zero_grad(optimizer: Any, bare: Any, *args: Any, **kwargs: Any) -> Any:
    if optimizer._in_backward is not None:
        optimizer._in_backward._drop_step()
    return bare(*args, **kwargs)


def _switch(optimizer: Any, bare: Any) -> Any:
    _ready(optimizer)
    mode = _mode(optimizer, 3, kind=DitheringMode)
    mode.undoes = bare.__name__ == _SWITCHES[1]
    with mode, DeferredInterrupt():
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
    optimizer._sums.avoid_used_noise(optimizer.param_groups[-1])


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
    optimizer = cls.__new__(cls)
    getattr(optimizer, "__setstate__", vars(optimizer).update)(state)
    return _wrap(optimizer, seed)


def _reduce(optimizer: Any, protocol: int) -> tuple[Any, ...]:
    state = {
        k: x for k, x in optimizer.__getstate__().items() if k not in optimizer._halfstep_added
    }
    return _rebuilt, (type(optimizer), state, optimizer._halfstep_seed)


def _wrap(optimizer: Any, seed: int) -> Any:
    own = vars(optimizer).keys() - {"step"}  # which a scheduler may have replaced
    # halfstep's optimizers do write through pointers, and round as they do.
    holds_ours = any(isinstance(x, HalfstepOptimizer) for x in vars(optimizer).values())
    vars(optimizer).update(
        _halfstep_seed=seed,
        _halfstep_is_stepping=False,
        _halfstep_writes=None if holds_ours else foreign.UnseenWrites(),
        _in_backward=None,
        _sums=GradientSums(optimizer),
        _take_step=types.MethodType(_take_step, optimizer),
        __reduce_ex__=types.MethodType(_reduce, optimizer),
    )
    _ready(optimizer)
    steps = (x for x in dir(type(optimizer)) if re.fullmatch(r"([a-z]+_)?step", x))
    replacements: dict[str, Any] = dict.fromkeys(steps, _step) | dict.fromkeys(_SWITCHES, _switch)
    replacements |= {
        "load_state_dict": _load,
        "add_param_group": _add_param_group,
        "zero_grad": _zero_grad,
    }
    for name, replacement in replacements.items():
        if callable(getattr(optimizer, name, None)):
            _replace(optimizer, name, replacement)
    optimizer._halfstep_added = vars(optimizer).keys() - own | {"_halfstep_added"}
    return optimizer


def with_stochastic_rounding(optimizer: _Optimizer, *, seed: int = 0) -> _Optimizer:
    """Makes any torch optimizer train bfloat16 weights without losing small updates.

    Its step then runs inside `stochastic_rounding`, but a closure does not. It stays an instance of
    its own class, and its checkpoints also load into the bare optimizer. Replicas stay identical,
    and a run resumes bit for bit. halfstep's own optimizers are several times faster, and are
    returned as they are. It may be an optimizer around another, such as SAM. One that writes with
    kernels of its own, past torch's operations, raises.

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
    needed = "step", "state", "param_groups"
    if isinstance(optimizer, type) or not all(hasattr(optimizer, name) for name in needed):
        raise TypeError(
            "optimizer must be an instance of torch.optim.Optimizer, or a wrapper of one, got "
            f"{optimizer!r}"
        )
    arguments.seed_words(seed := plain(seed))
    is_trainers = any(x.__module__.startswith(_TRAINERS) for x in type(optimizer).__mro__)
    if is_trainers and (inner := unwrapped(optimizer)) is not optimizer:
        with_stochastic_rounding(inner, seed=seed)
        return optimizer
    if isinstance(optimizer, HalfstepOptimizer):
        return optimizer
    groups = optimizer.param_groups
    _check_params(optimizer)
    if any(group.get("differentiable") for group in groups):
        raise ValueError(
            "differentiable=True is not supported with stochastic rounding; leave it out"
        )
    for group in groups:
        group[_SEED] = seed
    wrapped: Any = optimizer if is_wrapped(optimizer) else _wrap(optimizer, seed)
    for group in groups:
        wrapped._sums.avoid_used_noise(group)
    return wrapped
