"""Says what an optimizer will do with each parameter, and the memory that it takes."""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from kernels_pallas.formats import coded
from torch_bridge._any_optimizer import is_wrapped
from torch_bridge._distributed import dtensor
from torch_bridge._gradients import packer
from torch_bridge._optimizer.base import HalfstepOptimizer
from torch_bridge._optimizer.matrix import MatrixOptimizer
from torch_bridge._optimizer.wrappers import unwrapped
from torch_bridge._routes import selection
from torch_bridge._routes.packing import is_quantized
from torch_bridge._state import layout
from torch_bridge._state.layout import Group
from torch_bridge._tensors import dtype_name

_CODED_BYTES = 1 + coded.SCALE_DTYPE.itemsize / coded.GROUP
_MISFIT = f"too few elements or axes, or rows that are not whole groups of {coded.GROUP}"


class _Treatment(NamedTuple):
    """A row of the table: what some parameters have in common."""

    group: str
    algorithm: str
    weights: str
    gradients: str
    state: str
    route: str


class _Account(NamedTuple):
    """One parameter."""

    treatment: _Treatment
    size: int
    weight_bytes: float
    gradient_bytes: float
    state_bytes: float
    unreached: list[str]  # each a setting, and why


def _route(optimizer: Any, group: Group, param: torch.Tensor) -> str:
    backend, device = group.get("backend", "auto"), param.device
    if (
        isinstance(optimizer, HalfstepOptimizer)
        and optimizer._settings_for(group, param).rule is None
    ):
        return "jax"
    if group.get("offload"):
        return f"offload, {selection.likely_route(backend, torch.device('cpu'), param.dtype)}"
    if device.type == "meta":
        return f"{backend}, once it has a device"
    return selection.likely_route(backend, device, param.dtype)


def _algorithm(optimizer: Any, group: Group, param: torch.Tensor) -> str:
    name = type(optimizer).__name__.removeprefix("SR")
    if not isinstance(optimizer, MatrixOptimizer):
        is_factored = group.get("factored") and optimizer._settings_for(group, param).matrices(
            param
        )
        return f"{name}, factored" if is_factored else name
    if optimizer._takes_adamw(group, param):
        return (
            "AdamW, factored" if optimizer._settings_for(group, param).matrices(param) else "AdamW"
        )
    plan = optimizer._plan(group, param)
    return ", ".join(
        [
            name,
            *["by expert"] * bool(plan.layering.layers),
            *["split"] * bool(getattr(plan, "parts", ())),
        ]
    )


def _gradient(optimizer: Any, group: Group, param: torch.Tensor) -> tuple[str, float, list[str]]:
    if getattr(optimizer, "_in_backward", None) is not None:
        return "freed in backward", 0, []
    if not isinstance(optimizer, HalfstepOptimizer) or not (
        wanted := optimizer._sums.grad_dtype(group)
    ):
        return dtype_name(param.dtype), param.nbytes, []
    if id(param) in optimizer._sums.in_buckets:
        why = "DDP's buckets hold the gradients anyway"
    elif not packer.format_for(wanted, param):
        why = _MISFIT
    else:
        return wanted, param.numel() * _CODED_BYTES, []
    return dtype_name(param.dtype), param.nbytes, [f"grad_dtype={wanted!r}: {why}"]


def _state(optimizer: Any, group: Group, param: torch.Tensor) -> tuple[str, float, list[str]]:
    """State that has been used is reported as it is, since a checkpoint brings its own formats."""
    state, rule, unreached = optimizer.state.get(param, {}), None, []
    buffers: dict[str, Any] = {k: x for k, x in state.items() if k != "step" and torch.is_tensor(x)}
    if (
        isinstance(optimizer, HalfstepOptimizer)
        and (settings := optimizer._settings_for(group, param)).rule
    ):
        rule, planned = settings.rule_for(param), optimizer._layout(group, param, "a parameter")
        buffers = planned if layout.is_unused(state) else buffers
        if isinstance(optimizer, MatrixOptimizer):  # another rank may keep these
            buffers = buffers | optimizer._own_layout(group, param, "a parameter")
        if (
            group["state_dtype"] in coded.FORMATS
            and rule.buffers
            and not settings.format_for(param)
        ):
            unreached.append(f"state_dtype={group['state_dtype']!r}: {_MISFIT}")
        if settings.factored and not settings.matrices(param):
            unreached.append("factored=True: vectors and small or thin matrices keep full moments")
        if (
            settings.options.error_feedback
            and param.itemsize == 2
            and not settings.feedback_for(param)
        ):
            unreached.append(
                "error_feedback='momentum': only AdamW's step gives errors back; use 'int8'"
            )
    format = rule and layout.format_in(buffers, rule.buffers)
    largest = sorted(buffers.values(), key=lambda x: -math.prod(x.shape))
    floats = (x.dtype for x in largest if x is not buffers.get(layout.WEIGHT_ERROR))
    kinds = [format.name] if format else list(dict.fromkeys(map(dtype_name, floats)))
    if rule and (setting := settings.feedback_for(param)):
        kinds.append(f"errors in {setting}")
    total = sum(math.prod(x.shape) * x.dtype.itemsize for x in largest)
    return ", ".join(kinds) or "none", total, unreached


def _accounts(optimizer: Any) -> Iterator[_Account]:
    rounds, seen = isinstance(optimizer, HalfstepOptimizer) or is_wrapped(optimizer), set()
    for number, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if not param.requires_grad or param in seen:
                continue
            seen.add(param)
            gradient, state = _gradient(optimizer, group, param), _state(optimizer, group, param)
            unreached = gradient[2] + state[2]
            if param.itemsize > 2:
                unreached.append(
                    f"stochastic rounding: {dtype_name(param.dtype)} weights; see cast_model"
                )
            elif not rounds:
                unreached.append(
                    "stochastic rounding: small updates are lost; see with_stochastic_rounding"
                )
            treatment = _Treatment(
                f"{number} {group.get('role', '')}".strip(),
                _algorithm(optimizer, group, param),
                "int8" if is_quantized(param) else dtype_name(param.dtype),
                gradient[0],
                state[0],
                _route(optimizer, group, param) if rounds else "its own",
            )
            weight = param.numel() * _CODED_BYTES if is_quantized(param) else param.nbytes
            yield _Account(treatment, param.numel(), weight, gradient[1], state[1], unreached)


def _counted(accounts: list[_Account]) -> list[str]:
    return [f"{len(accounts):,}", f"{sum(x.size for x in accounts):,}"]


def _table(rows: Iterable[Iterable[str]]) -> list[str]:
    cells = list(map(list, rows))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _remarks(optimizer: Any) -> Iterator[str]:
    groups = optimizer.param_groups
    if not isinstance(optimizer, HalfstepOptimizer):
        if not optimizer.state:
            yield "The state is not counted yet: this optimizer makes it at its first step."
        return
    if any(group.get("offload") for group in groups):
        yield "With offload, the state is in host memory."
    if any(dtensor.is_sharded(param) for group in groups for param in group["params"]):
        yield "These figures are for all the shards together."
    elif (
        dist.is_available()
        and dist.is_initialized()
        and any(map(optimizer._sums.grad_dtype, groups))
        and not (optimizer._sums.in_buckets or optimizer._sums.steps)
    ):
        yield "Under DDP the gradients will stay in its buckets, which shows after a forward pass."


def describe(optimizer: torch.optim.Optimizer) -> str:
    """A short report on an optimizer: its bytes a parameter, each group's algorithm, formats and
    route, any parameters that a setting does not reach, with the reason, and any whose role is
    a guess.

    It changes nothing and counts no frozen parameter. To plan a run before allocating it, build the
    model on the `meta` device.

    Example:
      >>> import torch, torch_bridge
      >>> model = torch.nn.Linear(1024, 1024, dtype=torch.bfloat16, device="meta")
      >>> optimizer = torch_bridge.SRAdamW(model.parameters(), state_dtype="int8")
      >>> print(torch_bridge.describe(optimizer).splitlines()[1])
      Bytes a parameter: weights 2.00, gradients 2.00, state 2.06, in all 6.06
    """
    optimizer = unwrapped(optimizer)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer must be an instance of torch.optim.Optimizer, got {optimizer!r}"
        )
    accounts = list(_accounts(optimizer))
    by_treatment, by_reason = collections.defaultdict(list), collections.defaultdict(list)
    for account in accounts:
        by_treatment[account.treatment].append(account)
        for reason in account.unreached:
            by_reason[reason].append(account)
    size = max(sum(x.size for x in accounts), 1)
    weights = sum(x.weight_bytes for x in accounts) / size
    gradients = sum(x.gradient_bytes for x in accounts) / size
    state = sum(x.state_bytes for x in accounts) / size
    name, total = type(optimizer).__name__, weights + gradients + state
    rows = [[x.group, *_counted(same), *x[1:]] for x, same in by_treatment.items()]
    lines = [
        f"{name}: {_counted(accounts)[1]} parameters, {total * size / 1e9:,.3f} GB",
        f"Bytes a parameter: weights {weights:.2f}, gradients {gradients:.2f}, state {state:.2f}, "
        f"in all {total:.2f}",
        *_remarks(optimizer),
        "",
        *_table([["group", "tensors", "parameters", *_Treatment._fields[1:]], *rows]),
    ]
    if by_reason:
        rows = [[*_counted(same), reason] for reason, same in by_reason.items()]
        lines += "", *_table([["tensors", "parameters", "not reached by"], *rows])
    if (sorting := getattr(optimizer, "_sorting", None)) and sorting.guessed:
        heading = "role", "guessed from its name or shape; overrides= changes it"
        lines += "", *_table([heading, *((role, x) for x, role in sorting.guessed.items())])
    return "\n".join(lines)
