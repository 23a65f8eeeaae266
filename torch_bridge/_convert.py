"""Moves an optimizer's state between torch and JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jax_opt._for_torch import (
    ErrorFeedbackState,
    PSGDState,
    check_state,
    flatten_state,
    layers,
    make_state,
    places_of,
    psgd_plans,
    state_type_of,
)
from kernels_pallas.elementwise.noise import LAST_COUNT
from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.formats.coded import format_in, is_coded
from kernels_pallas.rules.factored import KEYS, Factors
from kernels_pallas.rules.momentum import MOMENTUM_RULE
from torch_bridge import _tensors
from torch_bridge._distributed import dtensor
from torch_bridge._optimizer.elementwise import ElementwiseOptimizer
from torch_bridge._psgd_presets import PSGDKron, PSGDPro
from torch_bridge._routes.devices import before_using_jax
from torch_bridge._routes.packing import is_quantized
from torch_bridge._routes.route import count_for_jax
from torch_bridge._state import layout
from torch_bridge._state.layout import RECENT_RATE, WEIGHT_ERROR, Group, State


class _Pairing:
    """The optimizer's parameters in the order of JAX's leaves, and the state's names in both."""

    def __init__(self, optimizer: torch.optim.Optimizer, params: Any) -> None:
        if not isinstance(optimizer, ElementwiseOptimizer | PSGDKron | PSGDPro):
            raise TypeError(
                f"optimizer must be our SGD, Adam, Lion or PSGD, got {type(optimizer).__name__}"
            )
        before_using_jax()
        optimizer._follow_swaps()
        groups: dict[int, Group] = {
            id(p): g for g in optimizer.param_groups for p in g["params"] if optimizer.state.get(p)
        }
        # Mapping turns a group's own "params" into the plain list that an optax state has.
        self.treedef: Any
        self.params, self.treedef = jax.tree.flatten(jax.tree.map(lambda p: p, params))
        if sorted(map(id, self.params)) != sorted(groups) or not groups:
            raise ValueError(
                "params must hold each of the optimizer's trained parameters once, "
                "in a tree like the JAX parameters"
            )
        self.saved = optimizer.state_dict()
        keys = (key for group in self.saved["param_groups"] for key in group["params"])
        live = (id(p) for group in optimizer.param_groups for p in group["params"])
        by_id = dict(zip(live, keys, strict=True))
        self.states: list[State] = [self.saved["state"][by_id[id(p)]] for p in self.params]
        settings = {
            optimizer._settings_reader.read(x).options.error_feedback for x in groups.values()
        }
        if len(settings) > 1:
            raise ValueError(
                "the groups differ in error_feedback, and an optax state cannot; use one value"
            )
        self.error_feedback = settings.pop()
        self.stacks: list[layers.Stack] = []
        self.moments: tuple[Buffer, ...]
        if isinstance(optimizer, PSGDKron | PSGDPro):
            self.stacks = layers.stacks([optimizer._plan(groups[id(p)], p) for p in self.params])
            self.state_type, self.moments = PSGDState, MOMENTUM_RULE.buffers
            return
        rules = [optimizer._settings_reader.read(group).rule for group in groups.values()]
        if len({rule.buffers for rule in rules}) > 1:
            raise ValueError(
                "the groups keep different moments, which one optax state cannot; "
                "use one momentum and amsgrad"
            )
        self.state_type, self.moments = state_type_of(rules[0]), rules[0].buffers


def _to_jax(tensor: torch.Tensor) -> jax.Array:
    tensor = dtensor.whole(tensor).detach().cpu()
    if tensor.dtype == torch.float64 and not jax.enable_x64.value:
        raise ValueError(
            "the state is float64, which JAX would narrow; convert under jax.enable_x64(True)"
        )
    return jnp.array(tensor.double().numpy().astype(_tensors.jax_dtype(tensor.dtype)))


def _to_torch(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array, float)).to(_tensors.torch_dtype(array.dtype))


def _moment_to_jax(state: State, buffer: Buffer) -> Any:
    if buffer.is_root and KEYS.rows in state:
        return Factors(*(_to_jax(state[key]) for key in KEYS))
    format = layout.format_in(state, [buffer])
    arrays = [_to_jax(state[key]) for key in layout.names_of([buffer], format)]
    return format.Arrays(*arrays) if format else arrays[0]


def _put_moment(state: State, buffer: Buffer, moment: Any) -> None:
    """The moment keeps its format here. Loading the state converts it."""
    keys = layout.names_of([buffer], layout.format_in(state, [buffer]))
    for key in (*keys, *KEYS) if buffer.is_root else keys:
        state.pop(key, None)
    keys = layout.names_of([buffer], format_in([moment], [buffer]))
    keys = list(KEYS) if isinstance(moment, Factors) else keys
    state.update(zip(keys, map(_to_torch, jax.tree.leaves(moment)), strict=True))


def _joined(stack: layers.Stack, states: list[State]) -> psgd_plans.Preconditioner:
    def of_layers(state: State, buffer: Buffer) -> jax.Array:
        of_one = buffer.shape(())[len(stack.plan.layering.layers) :]
        return _to_jax(state[buffer.torch_name]).reshape(-1, *of_one)

    *factors, lipschitz = (
        stack.as_stored(jnp.concatenate([of_layers(states[row], buffer) for row in stack.rows]))
        for buffer in stack.plan.buffers()
    )
    return psgd_plans.Preconditioner(tuple(factors), lipschitz)


def to_optax_state(optimizer: torch.optim.Optimizer, params: Any) -> Any:
    """A copy of the optimizer's state for its counterpart in `jax_opt`.

    Args:
      optimizer: any of halfstep's but `SRMuon` and `OptaxOptimizer`.
      params: its parameters, arranged in a tree like the JAX parameters. Each must have the
        same shape and axis order in both frameworks.
    """
    pairing = _Pairing(optimizer, params)
    states = pairing.states
    if len(steps := {int(state["step"]) for state in states}) > 1:
        raise ValueError(
            f"the parameters have taken {sorted(steps)} steps, and an optax state has one count; "
            "set each state's 'step' to the one to continue from"
        )
    fields = {
        buffer.jax_name: jax.tree.unflatten(
            pairing.treedef, [_moment_to_jax(state, buffer) for state in states]
        )
        for buffer in pairing.moments
    }
    if pairing.state_type is PSGDState:
        fields["preconditioners"] = [_joined(stack, states) for stack in pairing.stacks]
    counts = (
        count_for_jax(steps.pop()),
        min(int(optimizer.param_groups[0]["skipped_steps"]), LAST_COUNT),
    )
    own = make_state(pairing.state_type, list(map(jnp.int32, counts)), fields)
    errors = rates = None
    if pairing.error_feedback == "momentum" or any(RECENT_RATE in x for x in states):
        rates = jnp.array([state.get(RECENT_RATE, 0.0) for state in states], jnp.float32)
    if pairing.error_feedback == "int8":
        each = (_to_jax(x[WEIGHT_ERROR]) if WEIGHT_ERROR in x else None for x in states)
        errors = pairing.treedef.unflatten(each)
    has_feedback = pairing.error_feedback or rates is not None
    return ErrorFeedbackState(own, errors, rates) if has_feedback else own


def load_optax_state(optimizer: torch.optim.Optimizer, params: Any, state: Any) -> None:
    """Loads a copy of a `jax_opt` optimizer's state; the inverse of `to_optax_state`.

    Settings such as the rate are not part of an optax state, and stay as they are.
    """
    pairing = _Pairing(optimizer, params)
    places, feedback = places_of(state), list[State]({} for _ in pairing.states)
    for each, rate in zip(feedback, state.recent_rates if places.momentum else (), strict=False):
        each.update({RECENT_RATE: float(rate)} if rate else {})
    errors = pairing.treedef.flatten_up_to(state.weight_error) if places.byte else ()
    for each, error in zip(feedback, errors, strict=False):
        each.update({} if error is None else {WEIGHT_ERROR: _to_torch(error)})
    # Quantized weights have recent rates with any setting.
    is_told = places.momentum and not any(map(is_quantized, pairing.params))
    setting = "int8" if places.byte else "momentum" if is_told else None
    check_state(state := state.inner_state if places else state, pairing.state_type)
    states: list[State] = [
        {k: x for k, x in old.items() if k not in (RECENT_RATE, WEIGHT_ERROR)}
        | new
        | {"step": int(state.count)}
        for old, new in zip(pairing.states, feedback, strict=True)
    ]
    buffers = {buffer.jax_name: buffer for buffer in pairing.moments}
    for field in set(state._fields) - {"count", "skipped", "preconditioners"}:
        treedef: Any
        moments, treedef = flatten_state(getattr(state, field))
        if treedef != (pairing.treedef if field in buffers else jax.tree.structure(None)):
            raise ValueError(f"state.{field} does not match params and this optimizer's settings")
        for each, moment in zip(states, moments, strict=False):
            _put_moment(each, buffers[field], moment)

    held = [jax.tree.leaves(each) for each in getattr(state, "preconditioners", [])]
    if [[x.shape for x in each] for each in held] != [x.buffer_shapes() for x in pairing.stacks]:
        raise ValueError(
            "state.preconditioners does not fit; use its max_dense_size, max_dense_skew and stacked"
        )
    for stack, arrays in zip(pairing.stacks, held, strict=True):
        for buffer, array in zip(stack.plan.buffers(), arrays, strict=True):
            key, by_layer = buffer.torch_name, stack.by_layer(np.asarray(array))
            for row, span in stack.spans().items():
                states[row][key] = _to_torch(by_layer[span]).reshape(states[row][key].shape)

    saved, by_id = pairing.saved, dict(zip(map(id, pairing.params), states, strict=True))
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        saved_group["skipped_steps"] = int(state.skipped)
        if format := format_in(jax.tree.leaves(state, is_leaf=is_coded), pairing.moments):
            saved_group["state_dtype"] = format.name
        if setting:
            saved_group["error_feedback"] = setting
        if any(KEYS.rows in each for each in states):
            saved_group["factored"] = True
        pairs = zip(group["params"], saved_group["params"], strict=True)
        saved["state"] |= {key: by_id[id(p)] for p, key in pairs if id(p) in by_id}
    optimizer.load_state_dict(saved)
