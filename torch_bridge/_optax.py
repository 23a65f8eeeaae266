"""Any optax transformation as a torch optimizer."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch.optim.optimizer import ParamsT

import jax_opt
from jax_opt._for_torch import foreign_state
from kernels_pallas.elementwise.scaling import GradScaling
from kernels_pallas.formats.plain import compute_dtype
from torch_bridge import _tensors
from torch_bridge._optimizer.base import HalfstepOptimizer
from torch_bridge._routes import exchange
from torch_bridge._routes.devices import finish_copies, jax_device, running_on
from torch_bridge._state.layout import BufferLayout, Group, Layout, State
from torch_bridge._state.settings import Rates, Settings, plain
from torch_bridge._step.plan import PlannedStep

MakeTx = Callable[[Any], optax.GradientTransformation]
_Slots = tuple[int, ...]  # the positions of a group's trained parameters


def _as_tree(slots: _Slots, arrays: list[Any]) -> list[Any]:
    """Placeholders keep each parameter at its position, so that groups share no noise."""
    by_slot = dict(zip(slots, arrays, strict=True))
    return [by_slot.get(slot, optax.MaskedNode()) for slot in range(slots[-1] + 1)]


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _with_enough_range(state: Any) -> Any:
    """optax gives float16 weights float16 moments, in which the squares of gradients underflow."""
    leaves = foreign_state.foreign_leaves(state).items()
    narrow = {path: x for path, x in leaves if getattr(x, "dtype", None) == jnp.float16}
    return foreign_state.replaced(state, foreign_state.widened(narrow))


def _plain_leaves(state: Any) -> list[jax.Array]:
    return [
        jax.random.key_data(x) if _is_key(x) else x
        for x in map(jnp.asarray, jax.tree.leaves(state))
    ]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _init(make_tx: MakeTx, slots: _Slots, rate: Any, params: list[jax.Array]) -> list[jax.Array]:
    return _plain_leaves(_with_enough_range(make_tx(rate).init(_as_tree(slots, params))))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(
    make_tx: MakeTx,
    slots: _Slots,
    rate: Any,
    grad_factor: Any,
    present: jax.Array,
    grads: list[jax.Array],
    params: list[jax.Array],
    buffers: list[jax.Array],
) -> tuple[list[jax.Array], list[jax.Array]]:
    tx, tree = make_tx(rate), _as_tree(slots, params)
    entries, treedef = jax.tree.flatten_with_path(jax.eval_shape(tx.init, tree))
    pairs = zip(entries, buffers, strict=True)
    leaves = [jax.random.wrap_key_data(x) if _is_key(like) else x for (_, like), x in pairs]
    if grad_factor is not None:
        grads = [g.astype(compute_dtype(g.dtype)) * grad_factor for g in grads]
    tree, state = jax_opt.step(
        tx, _as_tree(slots, grads), _with_enough_range(jax.tree.unflatten(treedef, leaves)), tree
    )

    new_buffers = _plain_leaves(state)
    for i, (path, like) in enumerate(entries):
        # A parameter without a gradient keeps the state that mirrors it.
        slot = getattr(path[-1], "idx", None) if path else None
        if slot in slots and like.shape == params[row := slots.index(slot)].shape:
            new_buffers[i] = jnp.where(present[row], new_buffers[i], buffers[i])
    return jax.tree.leaves(tree), new_buffers


class OptaxOptimizer(HalfstepOptimizer):
    """Runs an optax transformation on each parameter group as a whole.

    It steps as `jax_opt.step` does, so 16-bit weights and state are rounded stochastically. For
    float32 state, have `make_tx` wrap it in `jax_opt.with_stochastic_rounding`. A parameter without
    a gradient keeps its weight and moments, but the transformation sees zeros for it and counts the
    step.

    Args:
      params: as in torch.optim. Frozen parameters are left out for good.
      make_tx: from a learning rate, which is traced, to a transformation. That gets the
        parameters as a list. Pickling the optimizer needs a `make_tx` that pickles.
      lr: the learning rate.
      maximize, max_grad_norm, skip_nonfinite: as in `SRAdamW`.

    Example:
      >>> import optax, torch, torch_bridge
      >>> model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
      >>> optimizer = torch_bridge.OptaxOptimizer(model.parameters(), optax.lion, lr=1e-4)
    """

    _kind = "OptaxOptimizer"

    def __init__(
        self,
        params: ParamsT,
        make_tx: MakeTx,
        lr: float | torch.Tensor = 1e-3,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        if not callable(make_tx):
            raise TypeError(
                "make_tx must be a function of the learning rate: optax.lion, not optax.lion(1e-4)"
            )
        self._make_tx = make_tx
        guards = {"max_grad_norm": max_grad_norm, "skip_nonfinite": skip_nonfinite}
        unused = {"state_dtype": None, "seed": 0, "backend": "xla"}
        super().__init__(params, {"lr": lr, "maximize": maximize, **guards, **unused})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_make_tx": self._make_tx}

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group and creates its state."""
        if isinstance(param_group, dict) and (decay := param_group.get("weight_decay")):
            raise ValueError(
                f"a group has weight_decay={decay}, which make_tx never sees; set it to 0, and "
                "give it to the transformation: lambda lr: optax.adamw(lr, weight_decay=0.1)"
            )
        super().add_param_group(param_group)

    def _check_new_param(self, group: Group, param: torch.Tensor, name: str) -> None:
        _tensors.check_plain(name, param)  # the transformation may couple a tensor's elements
        super()._check_new_param(group, param, name)

    def _first_position(self, group: Group) -> int:
        index = next(i for i, g in enumerate(self.param_groups) if g["params"] is group["params"])
        return sum(len(g["params"]) for g in self.param_groups[:index])

    def _members(
        self, group: Group, is_member: Callable[[torch.Tensor], bool]
    ) -> tuple[_Slots, list[torch.Tensor]]:
        slots: dict[torch.Tensor, int] = {}
        for slot, param in enumerate(group["params"], self._first_position(group)):
            if is_member(param):
                slots.setdefault(param, slot)
        return tuple(slots.values()), list(slots)

    def _new_states(self, group_index: int) -> dict[torch.Tensor, State]:
        """The transformation's state, flattened, is kept with the group's first parameter."""
        group = self.param_groups[group_index]
        held = [self.state.get(param, {}) for param in group["params"]]
        if any(state.get("step") or len(state) > 1 for state in held):
            return {}
        slots, params = self._members(group, lambda param: param.requires_grad)
        states: dict[torch.Tensor, State] = {param: {"step": 0} for param in params}
        for param in params:
            if param.device != params[0].device:
                raise ValueError(
                    f"group {group_index} spans several devices; make a group for each"
                )
        if params:
            init = functools.partial(_init, self._make_tx, slots, float(plain(group["lr"])))
            with running_on(params[0].device, any(p.dtype == torch.float64 for p in params)):
                states[params[0]] |= {
                    f"leaf_{i}": exchange.to_torch(x, params[0].device)
                    for i, x in enumerate(exchange.call(init, params))
                }
        return states

    def _layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        buffers = self.state.get(param, {}).items()
        return {
            key: BufferLayout(tuple(x.shape), x.dtype, False) for key, x in buffers if key != "step"
        }

    def _read_state(
        self, group: Group, param: torch.Tensor, name: str, saved: State, is_foreign: bool
    ) -> State | None:
        if saved.keys() != self.state.get(param, {}).keys():
            raise ValueError(
                f"the checkpoint's state for {name} does not match this optimizer's; use the "
                "make_tx, and freeze the parameters, that it was saved with"
            )
        return super()._read_state(group, param, name, saved, is_foreign)

    def _ready_state(self, group: Group, param: torch.Tensor, name: str) -> State:
        if not self.state.get(param):
            raise ValueError(
                f"{name} was frozen when its group was added, and OptaxOptimizer cannot grow a "
                "group's state; leave it out at first, and use add_param_group when you unfreeze it"
            )
        jax_device(param.device)  # which refuses some devices
        return self.state[param]

    def _run(
        self, step: PlannedStep, settings: list[Settings], rates: Rates, how: GradScaling
    ) -> None:
        for group, each, rate in zip(self.param_groups, settings, rates.numbers, strict=True):
            if any(param.grad is not None for param in group["params"]):
                self._step_group(group, rate, each.sign * how.grad_factor)

    def _step_group(self, group: Group, rate: float, grad_factor: float) -> None:
        slots, params = self._members(group, lambda param: bool(self.state.get(param)))
        device, state = params[0].device, self.state[params[0]]
        names = [f"leaf_{i}" for i in range(len(state) - 1)]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
        present = [p.grad is not None for p in params]
        factor = None if grad_factor == 1 else grad_factor
        step = functools.partial(_step, self._make_tx, slots, rate, factor, np.array(present))
        with running_on(device, any(p.dtype == torch.float64 for p in params)):
            results = exchange.call(step, grads, params, [state[name].to(device) for name in names])
            weights, buffers = jax.tree.map(exchange.borrow, results)
            for param, weight, moves in zip(params, weights, present, strict=True):
                if moves:
                    param.copy_(weight)
                    self.state[param]["step"] += 1
            for name, buffer in zip(names, buffers, strict=True):
                state[name] = state[name].to(buffer.dtype).copy_(buffer)
            finish_copies(device)
