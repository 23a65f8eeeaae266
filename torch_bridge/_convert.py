"""Moves an optimizer's state between torch and JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jax_opt._psgd._batches import Batch, batches
from jax_opt._psgd._optimizer import PSGDState
from jax_opt._psgd._plan import Preconditioner
from jax_opt._transform import check_state
from torch_bridge import _dlpack, _dtensor
from torch_bridge._checkpoint import Group
from torch_bridge._elementwise import ElementwiseOptimizer
from torch_bridge._psgd import PSGDOptimizer, buffer_names


class _Pairing:
    """The optimizer's parameters in the order of JAX's leaves, and the state's names in both."""

    def __init__(self, optimizer: torch.optim.Optimizer, params: Any) -> None:
        if not isinstance(optimizer, ElementwiseOptimizer | PSGDOptimizer):
            raise TypeError(
                f"optimizer must be halfstep's SGD, Adam or PSGD, got {type(optimizer).__name__}"
            )
        groups: dict[int, Group] = {
            id(p): g for g in optimizer.param_groups for p in g["params"] if optimizer.state.get(p)
        }
        self.params, self.treedef = jax.tree.flatten(params)
        if sorted(map(id, self.params)) != sorted(groups) or not groups:
            raise ValueError(
                "params must hold each of the optimizer's trained parameters once, "
                "in a tree like the JAX parameters"
            )
        self.batches: list[Batch] = []
        if isinstance(optimizer, PSGDOptimizer):
            self.plans = [optimizer._plan(groups[id(p)], p, "a parameter") for p in self.params]
            self.batches = batches(self.plans)
            self.state_type, self.moments = PSGDState, {"momentum": "exp_avg"}
            return
        algorithm, *others = {
            optimizer._algorithm(group).moments: optimizer._algorithm(group)
            for group in groups.values()
        }.values()
        if others:
            raise ValueError(
                "the groups keep different moments, which one optax state cannot; "
                "use one momentum and amsgrad"
            )
        self.state_type = algorithm.state_type
        self.moments = dict(zip(algorithm.moments, optimizer._buffer_names, strict=False))


def _to_jax(tensor: torch.Tensor) -> jax.Array:
    tensor = _dtensor.whole(tensor).detach().cpu()
    if tensor.dtype == torch.float64 and not jax.enable_x64.value:
        raise ValueError(
            "the state is float64, which JAX would narrow; convert under jax.enable_x64(True)"
        )
    raw = tensor.contiguous().reshape(-1).view(torch.uint8).numpy()
    return jnp.array(raw.view(_dlpack.jax_dtype(tensor.dtype)).reshape(tensor.shape))


def _to_torch(array: Any) -> torch.Tensor:
    array = np.array(array, order="C")
    raw = torch.tensor(array.reshape(-1).view(np.uint8), device="cpu")
    dtype = _dlpack.torch_dtype(array.dtype)
    return (
        raw.view(dtype).reshape(array.shape)
        if array.size
        else torch.empty(array.shape, dtype=dtype)
    )


def to_optax_state(optimizer: torch.optim.Optimizer, params: Any) -> Any:
    """A copy of the optimizer's state for its counterpart in `jax_opt`.

    Args:
      optimizer: `SRSGD`, `SRAdam`, `SRAdamW`, `PSGDKron` or `PSGDPro`.
      params: its parameters, arranged in a tree like the JAX parameters. Each must have the
        same shape and axis order in both frameworks.
    """
    pairing = _Pairing(optimizer, params)
    states = [optimizer.state[p] for p in pairing.params]
    if len(steps := {state["step"] for state in states}) > 1:
        raise ValueError(
            f"the parameters have taken {sorted(steps)} steps, and an optax state has one count; "
            "set each state's 'step' to the one to continue from"
        )
    fields: dict[str, Any] = dict.fromkeys(pairing.state_type._fields)
    fields["count"] = jnp.int32(steps.pop())
    fields["skipped"] = jnp.int32(optimizer.param_groups[0]["skipped_steps"])
    for field, key in pairing.moments.items():
        fields[field] = jax.tree.unflatten(
            pairing.treedef, [_to_jax(state[key]) for state in states]
        )
    if pairing.state_type is PSGDState:
        fields["preconditioners"] = []
        for batch in pairing.batches:
            *factors, lipschitz = (
                jnp.concatenate(
                    [_to_jax(states[row][key]).reshape(-1, *shape[1:]) for row in batch.rows]
                )
                for key, shape in zip(
                    buffer_names(batch.plan)[1:], batch.plan.shapes(), strict=True
                )
            )
            fields["preconditioners"].append(Preconditioner(tuple(factors), lipschitz))
    return pairing.state_type(**fields)


def load_optax_state(optimizer: torch.optim.Optimizer, params: Any, state: Any) -> None:
    """Loads a copy of a `jax_opt` optimizer's state; the inverse of `to_optax_state`.

    Settings such as the rate are not part of an optax state, and stay as they are.
    """
    pairing = _Pairing(optimizer, params)
    check_state(state, pairing.state_type)
    states = [{**optimizer.state[p], "step": int(state.count)} for p in pairing.params]
    for field in pairing.state_type._fields[2:]:
        if field == "preconditioners":
            continue
        treedef: Any
        moments, treedef = jax.tree.flatten(getattr(state, field))
        if treedef != (pairing.treedef if field in pairing.moments else jax.tree.structure(None)):
            raise ValueError(f"state.{field} does not match params and this optimizer's settings")
        for each, moment in zip(states, moments, strict=False):
            each[pairing.moments[field]] = _to_torch(moment)

    held = [jax.tree.leaves(each) for each in getattr(state, "preconditioners", [])]
    if [[x.shape for x in arrays] for arrays in held] != [b.plan.shapes() for b in pairing.batches]:
        raise ValueError(
            "state.preconditioners does not fit; use its max_dense_size, max_dense_skew and stacked"
        )
    for batch, arrays in zip(pairing.batches, held, strict=True):
        for key, array in zip(buffer_names(batch.plan)[1:], arrays, strict=True):
            for row, layers in batch.spans().items():
                states[row][key] = _to_torch(np.asarray(array)[layers]).reshape(
                    states[row][key].shape
                )

    saved, by_id = optimizer.state_dict(), dict(zip(map(id, pairing.params), states, strict=True))
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        saved_group["skipped_steps"] = int(state.skipped)
        pairs = zip(group["params"], saved_group["params"], strict=True)
        saved["state"] |= {key: by_id[id(p)] for p, key in pairs if id(p) in by_id}
    optimizer.load_state_dict(saved)
