"""What SGD and Adam share: the step, and exchange of checkpoints with torch.optim."""

import collections
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jax_opt._arguments import seed_words
from jax_opt._elementwise import Algorithm, leaf_keys, step_scalars
from jax_opt._guard import Verdict
from kernels_pallas._bodies import Step, compute_dtype
from kernels_pallas._indexing import Gaps
from kernels_pallas._noise import advance_key
from torch_bridge import _buckets, _direct, _dtensor, _in_place
from torch_bridge._checkpoint import STAMP_KEYS, Group, Layout, State
from torch_bridge._devices import choice_for, running_on
from torch_bridge._dlpack import jax_dtype
from torch_bridge._groups import COMMON, moment_dtype
from torch_bridge._optimizer import BridgeOptimizer, Entry

_advance_keys = jax.jit(advance_key)
_DTYPE = operator.attrgetter("dtype")
_NOT_IN_TORCH = (*STAMP_KEYS, *COMMON, "skipped_steps")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _scalars_and_keys(
    algorithm: Algorithm, names: tuple[str, ...], positions: int, values: Any, words: Any
) -> tuple[jax.Array, jax.Array]:
    """Numbers come packed, as each argument is a transfer to the device: `values` has the named
    hyperparameters and the gradients' factor, and `words` the seed and the step count."""
    hyper, verdict = dict(zip(names, values, strict=False)), Verdict(values[-1], jnp.array(True))
    count = words[-1].astype(jnp.int32)
    scalars = step_scalars(algorithm, hyper, count, verdict, values.dtype)
    return scalars, leaf_keys(words, count, jnp.arange(positions))


class ElementwiseOptimizer(BridgeOptimizer):
    _buffer_names: tuple[str, ...]  # in the order of the algorithm's moments

    def _algorithm(self, group: Group) -> Algorithm:
        raise NotImplementedError

    def _to_torch(self, state: State) -> State:
        """One parameter's state as torch.optim keeps it."""
        raise NotImplementedError

    def _buffers(self, group: Group) -> tuple[str, ...]:
        return self._buffer_names[: len(self._algorithm(group).moments)]

    def _layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        return dict.fromkeys(self._buffers(group), (tuple(param.shape), moment_dtype(group, param)))

    def _state_fits(self, group: Group) -> Callable[[State, torch.Tensor], bool]:
        names = self._buffers(group)
        usual_dtype = functools.cache(
            lambda dtype: moment_dtype(group, torch.empty(0, dtype=dtype))
        )

        def fits(state: State, param: torch.Tensor) -> bool:
            shape, device = param.shape, param.device
            for name in names:
                buffer = state.get(name)
                if buffer is None or buffer.shape != shape or buffer.device != device:
                    return False
            return bool(state["step"]) or all(
                state[name].dtype == usual_dtype(param.dtype) for name in names
            )

        return fits

    def _step_group(
        self, group: Group, hyper: dict[str, Any], entries: list[Entry], grad_factor: float
    ) -> None:
        algorithm, names = self._algorithm(group), self._buffers(group)
        body = Step(algorithm.rule, algorithm.decay)
        if not hyper["weight_decay"]:
            body = dataclasses.replace(body, decay="none")
        alike: dict[Any, list[Any]] = collections.defaultdict(list)
        for position, param, grad, state in entries:
            leaf = (grad, param, *map(state.__getitem__, names))
            offset = 0
            gaps: Gaps = ()
            if type(grad) is not torch.Tensor:
                _, offset, gaps = _dtensor.locate(param)
                leaf = tuple(_dtensor.local(_dtensor.placed_like(x, param)) for x in leaf)
            alike[state["step"], param.device, gaps, *map(_DTYPE, leaf)].append(
                (position, offset, leaf)
            )

        # Keys are made for a round number of positions, so that few sizes are compiled.
        key_count = 1 << max(entries[-1].position.bit_length(), 10)
        for (count, device, gaps, *dtypes), members in alike.items():
            positions, offsets, leaves = zip(*members, strict=True)
            choice, wide = choice_for(group["backend"], device), torch.float64 in dtypes
            with running_on(device, wide):
                values = np.array(
                    [*hyper.values(), grad_factor], compute_dtype(jax_dtype(dtypes[1]))
                )
                words = np.array([*seed_words(group["seed"]), count], np.uint32)
                scalars, keys = jax.device_get(
                    _scalars_and_keys(algorithm, tuple(hyper), key_count, values, words)
                )
                keys = keys[list(positions)]
                if any(offsets):
                    keys = np.asarray(_advance_keys(keys, np.array(offsets, np.uint32)))
                work = body, gaps, scalars, keys, leaves
                if choice.engine == "cpu" and not wide and len(set(dtypes[2:])) <= 1:
                    _direct.step(*work)
                else:
                    done = [0] * len(leaves) if wide else _in_place.step(choice, *work)
                    _buckets.step(choice, *work, done)

    def torch_state_dict(self) -> dict[str, Any]:
        """A copy of the state that this optimizer's counterpart in torch.optim can load."""
        saved = self.state_dict()
        groups = [
            {k: v for k, v in group.items() if k not in _NOT_IN_TORCH}
            for group in saved["param_groups"]
        ]
        # torch.optim has no state for a parameter before its first step.
        states = {
            key: self._to_torch(state) for key, state in saved["state"].items() if state["step"]
        }
        return {
            "state": {key: state for key, state in states.items() if state},
            "param_groups": copy.deepcopy(groups),
        }
