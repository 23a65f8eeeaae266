"""The step of both PSGD optimizers."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jax_opt._arguments import seed_words
from jax_opt._backends._choice import Choice
from jax_opt._guard import Limits, Verdict
from jax_opt._psgd import _settings
from jax_opt._psgd._optimizer import Variant, fit_is_due, psgd_step
from jax_opt._psgd._plan import Plan, Preconditioner
from jax_opt._transform import Request
from kernels_pallas._bodies import compute_dtype
from torch_bridge import _dlpack
from torch_bridge._buckets import BUCKET_ELEMENTS
from torch_bridge._checkpoint import Group, Layout, State
from torch_bridge._devices import choice_for, finish_copies, running_on
from torch_bridge._groups import learning_rate, moment_dtype, number
from torch_bridge._optimizer import BridgeOptimizer, Entry
from torch_bridge._psgd_ranks import step_in_turns

_IN_FLIGHT = 2**24  # elements whose results may wait to be copied back
_fit_is_due = jax.jit(fit_is_due)


def buffer_names(plan: Plan) -> list[str]:
    return ["exp_avg", *(f"factor_{axis}" for axis in range(len(plan.axes))), "lipschitz"]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _step_stack(
    variant: Variant,
    plan: Plan,
    decays: bool,
    fits: bool,
    choice: Choice,
    hyper: dict[str, Any],
    seed: jax.Array,
    count: jax.Array,
    grad_factor: jax.Array,
    positions: np.ndarray,
    stacks: list[jax.Array],
) -> list[jax.Array]:
    """Steps alike leaves, stacked: (gradient, weight, *buffers) -> those that change."""
    grads, params, momenta = map(list, stacks[:3])
    request = Request(grads, params, seed, Limits(1.0, None), positions, choice, False, False)
    *factors, lipschitz = (x.reshape(-1, *x.shape[1 + len(plan.layers) :]) for x in stacks[3:])
    params, momenta, preconditioners = psgd_step(
        variant,
        (plan,) * len(params),
        (decays,) * len(params),
        request,
        hyper,
        Verdict(grad_factor, jnp.array(True)),
        count,
        fits,
        momenta,
        [Preconditioner(tuple(factors), lipschitz)],
    )
    results = [
        jnp.stack(params),
        jnp.stack(momenta),
        *jax.tree.leaves(preconditioners if fits else []),
    ]
    return [new.reshape(old.shape) for new, old in zip(results, stacks[1:], strict=False)]


def _copy_back(waiting: list[tuple[list[list[torch.Tensor]], list[jax.Array]]]) -> None:
    jax.block_until_ready([results for _, results in waiting])
    for columns, results in waiting:
        for column, stacked in zip(columns, results, strict=False):
            for tensor, result in zip(column, _dlpack.borrow(stacked), strict=True):
                tensor.copy_(result)
    for device in {columns[0][0].device for columns, _ in waiting}:
        finish_copies(device)


def factor_dtype(param: torch.Tensor) -> np.dtype:
    return compute_dtype(_dlpack.jax_dtype(param.dtype))


class PSGDOptimizer(BridgeOptimizer):
    _scale_free: bool
    _hyper_names: tuple[str, ...]

    def _plan(self, group: Group, param: torch.Tensor, name: str) -> Plan:
        raise NotImplementedError

    def _hyper(self, group: Group) -> dict[str, Any]:
        hyper = {name: number(name, group[name]) for name in self._hyper_names}
        _settings.check_hyper(hyper, group["weight_decay_method"])
        return {**hyper, "learning_rate": learning_rate(group)}

    def _layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        plan, wide = self._plan(group, param, name), torch.promote_types(param.dtype, torch.float32)
        buffers = [
            (tuple(param.shape), moment_dtype(group, param)),
            *((shape, wide) for shape in plan.shapes()),
        ]
        return dict(zip(buffer_names(plan), buffers, strict=True))

    def _new_state(self, group: Group, param: torch.Tensor, name: str) -> State:
        state, plan = super()._new_state(group, param, name), self._plan(group, param, name)
        scale, lipschitz = Variant(self._scale_free, group["weight_decay_method"]).start(group)
        for key, dense in zip(buffer_names(plan)[1:-1], plan.dense, strict=True):
            (state[key].diagonal(dim1=-2, dim2=-1) if dense else state[key]).fill_(scale)
        state["lipschitz"].fill_(lipschitz)
        return state

    def _state_fits(self, group: Group) -> Callable[[State, torch.Tensor], bool]:
        def fits(state: State, param: torch.Tensor) -> bool:
            return all(
                key in state
                and state[key].shape == shape
                and state[key].device == param.device
                and (state["step"] or state[key].dtype == dtype)
                for key, (shape, dtype) in self._layout(group, param, "a parameter").items()
            )

        return fits

    def _step_group(
        self, group: Group, hyper: dict[str, Any], entries: list[Entry], grad_factor: float
    ) -> None:
        by_mesh = collections.defaultdict(list)
        for entry in entries:
            by_mesh[getattr(entry.param, "device_mesh", None)].append(entry)
        step = functools.partial(self._step_whole, group, hyper, grad_factor=grad_factor)
        for mesh, members in by_mesh.items():
            if mesh is None:
                step(members)
            else:
                step_in_turns(mesh, members, step, functools.partial(self._fits_at, hyper))

    def _fits_at(self, hyper: dict[str, Any], count: int) -> bool:
        return not self._scale_free or bool(_fit_is_due(hyper, np.int32(count)))

    def _step_whole(
        self, group: Group, hyper: dict[str, Any], entries: list[Entry], grad_factor: float
    ) -> None:
        variant = Variant(self._scale_free, group["weight_decay_method"])
        alike: dict[Any, list[Any]] = collections.defaultdict(list)
        for position, param, grad, state in entries:
            if param.numel():
                plan = self._plan(group, param, "a parameter")
                leaf = [grad, param, *(state[name] for name in buffer_names(plan))]
                alike[
                    plan, param.shape, state["step"], param.device, *(x.dtype for x in leaf)
                ].append((position, leaf))

        fits_at = functools.cache(functools.partial(self._fits_at, hyper))
        # Copying back in bursts keeps torch's spinning threads out of XLA's way.
        waiting: list[tuple[list[list[torch.Tensor]], list[jax.Array]]] = []
        in_flight = 0
        for (plan, shape, count, device, *dtypes), members in alike.items():
            choice = choice_for(group["backend"], device)
            shared = hyper, seed_words(group["seed"]), np.int32(count), grad_factor
            # Stacking costs a copy, which is worth it only for small tensors.
            for batch in _dlpack.batches(
                members, BUCKET_ELEMENTS[device.type] // 8 // shape.numel()
            ):
                positions, leaves = zip(*batch, strict=True)
                columns = [list(column) for column in zip(*leaves, strict=True)]
                with running_on(device, torch.float64 in dtypes):
                    static = variant, plan, bool(hyper["weight_decay"]), fits_at(count), choice
                    stacks = [_dlpack.to_jax(_dlpack.stack(column)) for column in columns]
                    results = _step_stack(*static, *shared, np.array(positions, np.uint32), stacks)
                waiting.append((columns[1:], results))
                in_flight += len(batch) * shape.numel()
                if in_flight >= _IN_FLIGHT:
                    _copy_back(waiting)
                    waiting, in_flight = [], 0
        _copy_back(waiting)
