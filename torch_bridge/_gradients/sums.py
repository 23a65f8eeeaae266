"""Watches the sums of an optimizer's gradients: it packs them, or keeps long ones from stalling.

torch rounds each addition to nearest, so once a sum is a few hundred times its terms, it drops
them. Hooks count the micro-batches, and after a few dozen they put a `StoredGradient` over the
same memory, whose additions are rounded stochastically. Shorter sums are left to torch.

A hook costs a call into Python, so while sums stay short only a few parameters keep theirs. With
`grad_dtype` all do, and each packs its gradient, whose additions are then always stochastic.
"""

import dataclasses
import functools
import weakref
from typing import Any

import torch

from kernels_pallas.rules.move import Move
from torch_bridge._distributed import ddp, dtensor
from torch_bridge._gradients.packer import GradientPacker
from torch_bridge._gradients.stored import StoredGradient
from torch_bridge._gradients.unsharded import UnshardedWeights, at_every_forward
from torch_bridge._routes.devices import is_capturing
from torch_bridge._routes.packing import packed_form
from torch_bridge._state.layout import Group, places_of
from torch_bridge._state.settings import pass_settings
from torch_bridge._step.elementwise import run_pass
from torch_bridge._step.plan import Planner

LONG = 32
"""A bfloat16 sum of this many terms is still about ten times as exact as each of them is noisy."""

_MOST_REDUCTIONS = 256
_SENTINELS = 4
_SAMPLE = 1024  # elements
_SALTS = 0xD1B54A32D192ED03, 0x8CB92BA72F3D8DD7

_all_sums: weakref.WeakSet["GradientSums"] = weakref.WeakSet()


def _first_elements(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(-1)[:_SAMPLE].nan_to_num()


class _Sum:
    """The sum of one parameter's gradients since the last step."""

    def __init__(self, sums: "GradientSums", position: int, count: int) -> None:
        self._sums, self._position, self._planner = weakref.ref(sums), position, Planner()
        self.window, self.count, self._reductions = sums.window, count, 0
        self._before_reduction: torch.Tensor | None = None
        self._packer = GradientPacker(position)
        self.hooks: list[Any] = []

    def restart(self) -> None:
        self.count, self._reductions, self._before_reduction = 0, 0, None

    def _join_window(self) -> "GradientSums":
        sums: Any = self._sums()  # which is alive, as it removes the hooks when it goes
        if self.window != sums.window:
            self.window = sums.window
            self.restart()
        return sums

    @torch.compiler.disable
    def after_adding(self, param: torch.Tensor) -> None:
        sums, grad = self._join_window(), dtensor.local(param.grad)
        sums.has_fired = True
        if packed_form(grad) or (type(grad) is torch.Tensor and self._pack(sums, param)):
            return
        self.count += 1
        if type(grad) is torch.Tensor:  # a new gradient has not been written to, and starts a sum
            self.count = min(self.count, grad._version + 1)
        if self.count >= LONG:
            sums.became_long(self.count)
            self._store(param)
            if len(self.hooks) == 1 and not dtensor.is_sharded(param):
                self.hooks.append(param.register_hook(_BeforeAdding(self, weakref.ref(param))))

    def _pack(self, sums: "GradientSums", param: torch.Tensor) -> bool:
        grad_dtype = sums.grad_dtype_of(self._position, param)
        return grad_dtype is not None and self._packer.pack(param, grad_dtype, *self._noise())

    def _noise(self) -> tuple[str, tuple[int, int]]:
        """The back end, and the seed of this sum."""
        sums = self._sums()
        backend, seed, steps = sums.noise_of(self._position) if sums else ("auto", 0, 0)
        seed = (seed + _SALTS[0] * (1 + self._position) + _SALTS[1] * steps) % 2**64
        return backend, (seed % 2**32, seed >> 32)

    def before_adding(self, param: torch.Tensor) -> None:
        """DDP puts a view of its bucket in the place of a stored gradient."""
        self._join_window()
        if param.grad is None:
            self.restart()
        elif self.count >= LONG:
            before, self._before_reduction = self._before_reduction, None
            if before is not None and not torch.equal(before, _first_elements(param.grad)):
                raise RuntimeError(
                    f"DistributedDataParallel has averaged this sum {_MOST_REDUCTIONS} times, "
                    "rounding it to nearest each time, and further micro-batches would be lost. "
                    "Run all but the last of them inside model.no_sync()."
                )
            self._store(param)

    def _store(self, param: Any) -> None:
        grad = dtensor.local(param.grad)
        is_plain = type(grad) is torch.Tensor and grad.layout == torch.strided
        if is_plain and grad.itemsize == 2 and not (grad.requires_grad or is_capturing()):
            param.grad = dtensor.with_local(param.grad, StoredGradient(grad, self))

    def note_reduction(self, values: torch.Tensor) -> None:
        self._reductions += 1
        if self._reductions + LONG == _MOST_REDUCTIONS:
            self._before_reduction = _first_elements(values)

    def add(self, values: torch.Tensor, addend: torch.Tensor, alpha: float) -> None:
        backend, seed = self._noise()
        settings = dataclasses.replace(_adding(backend), seed=seed)
        groups, states = [{"params": [values]}], {values: {"step": self.count}}
        run_pass(self._planner, groups, settings, [0], [addend], states, -float(alpha), 1.0)
        if values.dtype == torch.float16:  # our rounding saturates, but a GradScaler must see inf
            values.masked_fill_(values.abs() == torch.finfo(torch.float16).max, torch.inf)


@functools.cache
def _adding(backend: str) -> Any:
    return pass_settings(Move("decoupled"), {"weight_decay": 0.0}, backend)


@torch.utils.hooks.unserializable_hook
@dataclasses.dataclass
class _BeforeAdding:
    sum: _Sum
    param: weakref.ref[torch.Tensor]

    @torch.compiler.disable
    def __call__(self, _: torch.Tensor) -> None:
        if (param := self.param()) is not None:
            self.sum.before_adding(param)


def _remove_hooks(sums: dict[int, _Sum], keep: Any = ()) -> None:
    for key in sums.keys() - keep:
        for hook in sums.pop(key).hooks:
            hook.remove()


class GradientSums:
    """The sums of one optimizer's gradients. A *window* is the time from one step to the next."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._sums: dict[int, _Sum] = {}  # by the id of each parameter that is hooked
        self._followed: list[int] = []
        self._places: list[tuple[int, int]] = []  # each position's group, and its index there
        self._unsharded = UnshardedWeights(self._hook_all)
        self.window, self.has_fired = 0, False
        self._is_long = self._is_thinned = False
        self._may_thin = True
        self._ddp_watch: Any = None
        self._awaited_forward: Any = None  # if it is set, calling it stops the wait
        self.in_buckets: set[int] = set()  # the ids of the parameters that DDP averages
        weakref.finalize(self, _remove_hooks, self._sums)
        _all_sums.add(self)

    def _groups(self) -> list[Group]:
        return getattr(self._optimizer(), "param_groups", [])

    def _params(self) -> list[torch.Tensor]:
        return [param for group in self._groups() for param in group["params"]]

    def _hook(self, position: int, param: torch.Tensor, count: int) -> None:
        if param.requires_grad and param.is_leaf and id(param) not in self._sums:
            self._is_thinned = False
            self._sums[id(param)] = each = _Sum(self, position, count)
            each.hooks.append(param.register_post_accumulate_grad_hook(each.after_adding))

    def _hook_all(self, count: int = 0) -> None:
        for position, param in (*enumerate(self._params()), *self._unsharded.by_position()):
            self._hook(position, param, count)

    def _take_over(self, ids: set[int]) -> None:
        """An earlier optimizer would never see these sums end. If it steps, it takes them back."""
        for other in list(_all_sums):
            if other is not self and not ids.isdisjoint(other._followed):
                _remove_hooks(other._sums)
                other._followed = []

    def follow(self) -> None:
        """Takes up the optimizer's parameters, if they have changed, from any earlier optimizer."""
        params = self._params()
        if (ids := [id(param) for param in params if param.requires_grad]) == self._followed:
            return
        _remove_hooks(self._sums)
        self._take_over(set(ids))
        self._places, self._followed = places_of(self._groups()), ids
        self._watch_for_ddp()
        self._unsharded.look_for(params)
        self._hook_all()

    def follow_at_next_forward(self) -> None:
        """Parameters are being replaced, and the first gradients may come before any call here."""
        if self._awaited_forward is None:
            self._awaited_forward = at_every_forward(self._before_forward)

    def _before_forward(self, *args: Any) -> None:
        self._awaited_forward()
        self._awaited_forward = None
        self.follow()
        self._unsharded.before_any_module(*args)  # whose own hook is too late for this call

    def add_group(self) -> None:
        """Hooks only the new group, since an optimizer may be given a group for each parameter."""
        groups = self._groups()
        for index, param in enumerate(params := groups[-1]["params"]):
            self._places.append((len(groups) - 1, index))
            self._followed += [id(param)] * param.requires_grad
            self._hook(len(self._places) - 1, param, 0)
        self._take_over(set(map(id, params)))
        if self._ddp_watch is None and self.grad_dtype(groups[-1]):
            self._watch_for_ddp()
        if any(map(dtensor.is_sharded, params)):
            self._unsharded.look_for(self._params())

    def grad_dtype(self, group: Group) -> str | None:
        return group.get("grad_dtype", self._optimizer().defaults.get("grad_dtype"))  # type: ignore[union-attr]

    def _watch_for_ddp(self) -> None:
        """DDP's buckets hold a 16-bit gradient whatever we do, so packing it would save nothing."""
        if self._ddp_watch is None and any(map(self.grad_dtype, self._groups())):
            self._ddp_watch = ddp.watch_for_wrappers(self._note_ddp)

    def _note_ddp(self, wrapped: torch.nn.Module) -> None:
        self.in_buckets.update(map(id, wrapped.parameters()))

    def grad_dtype_of(self, position: int, param: torch.Tensor) -> str | None:
        """The format to pack this parameter's gradient in now, if any."""
        number, index = self._places[position]
        group, handle = self._groups()[number], getattr(self._optimizer(), "_in_backward", None)
        if (grad_dtype := self.grad_dtype(group)) is None or id(param) in self.in_buckets:
            return None
        is_ours = group["params"][index] is param  # and not one of FSDP2's whole weights
        return grad_dtype if is_ours and (handle is None or handle._accumulating) else None

    def noise_of(self, position: int) -> tuple[str, int, int]:
        """The back end, the seed and the count of steps for the sum of one parameter."""
        number, index = self._places[position]
        group, state = self._groups()[number], self._optimizer().state  # type: ignore[union-attr]
        steps = state.get(group["params"][index], {}).get("step", 0)
        if "halfstep_steps" in group:  # another library's optimizer, in `with_stochastic_rounding`
            return "auto", group["halfstep_seed"], group["halfstep_steps"]
        is_in_place = group.get("backend") in ("cpu", "triton", "torch") and not group.get(
            "offload"
        )
        backend = group["backend"] if is_in_place else "auto"
        return (
            backend,
            int(group.get("seed", 0)),
            self.window if torch.is_tensor(steps) else int(steps),
        )

    def became_long(self, count: int) -> None:
        if not self._is_long:
            self._is_long = True
            self._hook_all(count)

    def hand_back(self) -> None:
        """Puts ordinary tensors back in the place of stored gradients, for the kernels to read."""
        for param in self._params() if self._is_long else ():
            if isinstance(grad := dtensor.local(param.grad), StoredGradient):
                param.grad = dtensor.with_local(param.grad, grad.held)

    def end_window(self) -> None:
        """Call this after a step. It chooses the parameters to watch until the next."""
        if not self.has_fired:  # other parameters had the gradients, or there was no backward pass
            if self._may_thin or not self._followed:
                self._may_thin, self._followed = False, []
                self.follow()
        elif any(map(self.grad_dtype, self._groups())):
            if self._is_thinned:
                self._hook_all()
        elif self._may_thin and not (self._is_thinned or self._is_long):
            used = [key for key, x in self._sums.items() if x.window == self.window and x.count]
            _remove_hooks(self._sums, keep=used[:: -(-len(used) // _SENTINELS) or 1])
            self._is_thinned = True
        self._unsharded.stop_looking()
        if self._ddp_watch is not None and self.has_fired:
            self._ddp_watch.remove()
        self.window, self.has_fired, self._is_long = self.window + 1, False, False
