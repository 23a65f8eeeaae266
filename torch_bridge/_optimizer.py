"""What all the optimizers share: groups, state, and the order of events in a step."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

from jax_opt._arguments import WEIGHT_DTYPES, check_number, parse_dtype
from jax_opt._guard import Limits
from jax_opt._leaves import check_size
from torch_bridge import _checkpoint, _dtensor, _verdict
from torch_bridge._checkpoint import Group, Layout, State, param_name
from torch_bridge._devices import choice_for
from torch_bridge._dlpack import check_plain, dtype_name, torch_dtype
from torch_bridge._groups import FOR_ALL_GROUPS, common_of, number
from torch_bridge._overlap import is_expanded, may_overlap

_TRAINABLE = frozenset(map(torch_dtype, WEIGHT_DTYPES))


class Entry(NamedTuple):
    """A parameter that has a gradient."""

    position: int  # among all the optimizer's parameters
    param: torch.Tensor
    grad: torch.Tensor
    state: State


class BridgeOptimizer(torch.optim.Optimizer):
    """Subclasses say what state a parameter has, and how to step a group."""

    # GradScaler then leaves unscaling and skipping to `step`, and so accepts fp16 gradients.
    _step_supports_amp_scaling = True
    _kind: str  # names the optimizer in checkpoints

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        defaults = {**defaults, **_checkpoint.stamp(self._kind), "skipped_steps": 0}
        self._check_group(defaults)
        super().__init__(params, defaults)

    def _hyper(self, group: Group) -> dict[str, Any]:
        """The group's numeric settings, checked, under their names in `jax_opt`."""
        raise NotImplementedError

    def _layout(self, group: Group, param: torch.Tensor, name: str) -> Layout:
        """The shape and dtype of each of the parameter's buffers."""
        raise NotImplementedError

    def _step_group(
        self, group: Group, hyper: dict[str, Any], entries: list[Entry], grad_factor: float
    ) -> None:
        raise NotImplementedError

    def _new_state(self, group: Group, param: torch.Tensor, name: str) -> State:
        layout = self._layout(group, param, name).items()
        buffers = {
            key: torch.zeros_like(param, dtype=dtype, memory_format=torch.contiguous_format)
            if _checkpoint.is_moment(key)
            else torch.zeros(shape, dtype=dtype, device=param.device)
            for key, (shape, dtype) in layout
        }
        return {"step": 0, **buffers}

    def _new_states(self, group: Group, group_index: int) -> dict[torch.Tensor, State]:
        return {
            param: self._new_state(group, param, param_name(group, group_index, index))
            for index, param in enumerate(group["params"])
            if param.requires_grad
        }

    def _from_torch(
        self, group: Group, saved: Group
    ) -> Callable[[State, torch.Tensor], State] | None:
        """What converts a parameter's state from `saved`, a torch.optim group, if that fits."""
        return None

    def _check_saved(
        self, group: Group, param: torch.Tensor, name: str, saved: State | None
    ) -> None:
        if saved:
            _checkpoint.check_shapes(name, saved, self._layout(group, param, name))

    def _check_group(self, group: Group) -> None:
        for name in ("capturable", "differentiable"):
            if group.get(name):
                raise ValueError(
                    f"{name}=True is not supported, as the step runs outside torch; leave it out"
                )
        if group["state_dtype"] is not None:  # a name, so that a state_dict holds plain values
            group["state_dtype"] = parse_dtype(
                "state_dtype", dtype_name(group["state_dtype"]), WEIGHT_DTYPES
            ).name
        common_of(group)
        check_number("lr", number("lr", group["lr"]))
        self._hyper(group)

    def _check_param(self, group: Group, param: torch.Tensor, name: str) -> None:
        if torch.nn.parameter.is_lazy(param):
            raise ValueError(
                f"{name} has no shape yet; run the model once before this optimizer is built"
            )
        if _dtensor.is_sharded(param):
            _dtensor.locate(param, name)
        check_plain(name, _dtensor.local(param))
        if getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False):
            raise TypeError(
                f"{name} was flattened by FullyShardedDataParallel, which hides its shape and "
                "place; use torch.distributed.fsdp.fully_shard"
            )
        if param.dtype not in _TRAINABLE:
            raise TypeError(
                f"{name} is {param.dtype}, but only bfloat16, float16, float32 and float64 tensors "
                "can be trained; cast it, or leave it out of this optimizer"
            )
        check_size(name, tuple(param.shape), group["backend"])

    def _check_shared_settings(self) -> None:
        for name in FOR_ALL_GROUPS:
            if len({group[name] for group in self.param_groups}) > 1:
                raise ValueError(f"{name} applies to all groups at once; give them all one value")

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group and creates its state."""
        super().add_param_group(param_group)
        group, group_index = self.param_groups[-1], len(self.param_groups) - 1
        try:
            self._check_group(group)
            self._check_shared_settings()
            for index, param in enumerate(group["params"]):
                self._check_param(group, param, param_name(group, group_index, index))
            # Given no state, torch.distributed.checkpoint would make it by taking a real step.
            self.state.update(self._new_states(group, group_index))
        except BaseException:
            self.param_groups.pop()
            raise

    def _mend_state(self, group: Group, param: torch.Tensor, name: str) -> None:
        """Follows a parameter that was unfrozen, moved or cast, or a setting that was changed."""
        self._check_param(group, param, name)
        old = self.state.get(param, {})
        new = self._new_state(group, param, name)
        if old.get("step"):
            _checkpoint.check_shapes(
                name, old, self._layout(group, param, name), allow_missing=True
            )
            new |= _checkpoint.own_copy(old, param)
        self.state[param] = new

    def _state_fits(self, group: Group) -> Callable[[State, torch.Tensor], bool]:
        """A quick test, for every step, of whether `_mend_state` has nothing to do."""
        raise NotImplementedError

    def _entries(self, group_index: int, first_position: int) -> Iterator[Entry]:
        group = self.param_groups[group_index]
        fits, seen = self._state_fits(group), set()
        for index, param in enumerate(group["params"]):
            grad = param.grad
            if grad is None or id(param) in seen:
                continue
            seen.add(id(param))
            state = self.state.get(param)
            usual = (
                type(grad) is torch.Tensor
                and grad.layout is torch.strided
                and grad.dtype in _TRAINABLE
            )
            if not (
                usual
                and grad.shape == param.shape
                and grad.device == param.device
                and not is_expanded(param)
            ):
                self._check_unusual(group, param, grad, param_name(group, group_index, index))
                if _dtensor.is_sharded(param):  # this also sums a Partial gradient
                    grad = _dtensor.placed_like(grad, param)
            if not state or not fits(state, param):
                self._mend_state(group, param, param_name(group, group_index, index))
                state = self.state[param]
            yield Entry(first_position + index, param, grad, state)

    def _check_unusual(
        self, group: Group, param: torch.Tensor, grad: torch.Tensor, name: str
    ) -> None:
        self._check_param(group, param, name)
        if _dtensor.is_sharded(grad) != _dtensor.is_sharded(param):
            raise TypeError(f"only one of {name} and its gradient is a DTensor; shard both alike")
        self._check_param(group, _dtensor.local(grad), f"the gradient of {name}")
        if grad.shape != param.shape or grad.device != param.device:
            raise ValueError(f"{name} was resized or moved without its gradient; call zero_grad()")
        if is_expanded(param):
            raise ValueError(f"{name} is an expanded view, whose elements share memory; clone it")

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step, after calling `closure`, if given, for the loss that it returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._take_step()
        return loss

    def _take_step(self) -> None:
        # Everything is checked before anything is written.
        self._check_shared_settings()
        work, position = [], 0
        for group_index, group in enumerate(self.param_groups):
            if entries := list(self._entries(group_index, position)):
                common_of(group)
                for device in {entry.param.device for entry in entries}:
                    choice_for(group["backend"], device)
                work.append((group, self._hyper(group), entries))
            position += len(group["params"])
        if not work:
            return

        factor = self._grad_factor([entry.grad for _, _, entries in work for entry in entries])
        if factor is None:
            for group in self.param_groups:
                group["skipped_steps"] += 1
            return
        for group, hyper, entries in work:
            params = [entry.param for entry in entries]
            # Autograd cannot see a write through a pointer.
            torch.autograd.graph.increment_version(params)
            for together in self._rounds(entries, may_overlap(params)):
                self._step_group(group, hyper, together, -factor if group["maximize"] else factor)
            for entry in entries:
                entry.state["step"] += 1

    def _rounds(self, entries: list[Entry], overlapping: bool) -> list[list[Entry]]:
        """Parameters that share memory take their steps in turn, as in torch.optim."""
        return [[entry] for entry in entries] if overlapping else [entries]

    def _grad_factor(self, grads: list[torch.Tensor]) -> float | None:
        skips = bool(self.param_groups[0]["skip_nonfinite"])
        if hasattr(self, "found_inf"):  # this and grad_scale are set by GradScaler
            if any(map(_dtensor.is_sharded, grads)):
                skips = True  # it may have seen only this rank's shards
            elif self.found_inf:
                return None
        scale, first = getattr(self, "grad_scale", None), self.param_groups[0]
        limits = Limits(
            1.0 if scale is None else float(scale), number("max_grad_norm", first["max_grad_norm"])
        )
        return _verdict.grad_factor(first["backend"], limits, skips, grads)

    def state_dict(self) -> dict[str, Any]:
        """As in torch.optim. It holds only tensors and plain values."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            for name, value in group.items():  # a scheduler may leave NumPy numbers here
                if isinstance(value, np.generic):
                    group[name] = value.item()
                elif isinstance(value, tuple):
                    group[name] = tuple(x.item() if isinstance(x, np.generic) else x for x in value)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of a checkpoint with its dtypes kept, or raises and changes nothing."""
        states: dict[torch.Tensor, State] = {}

        # torch would cast every buffer to its parameter's dtype, so it gets only the groups.
        def take_states(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = _checkpoint.read(self, saved, states)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(states), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)
