"""Keeps an optimizer's sums of gradients from stalling, and packs them for `grad_dtype`.

torch rounds each addition to nearest, so once a sum is a few hundred times its terms, it drops
them. The rule here is: every parameter counts the backward passes that have added to its gradient,
and after `LONG` of them halfstep does the adding, with stochastic rounding.

`p.grad` stays torch's own tensor throughout. A hook before autograd's accumulating node takes the
new term and hands torch zeros in its place, and the hook after the node adds the term. FSDP2 adds
to a shard's gradient outside autograd, so that is taken aside while a reduction makes the term.
"""

import functools
import threading
import weakref
from typing import Any

import torch
import torch.distributed as dist

from torch_bridge._distributed import ddp, dtensor, fsdp
from torch_bridge._gradients import hooks, streams
from torch_bridge._gradients.packed import PackedGradient
from torch_bridge._gradients.packer import GradientPacker
from torch_bridge._routes.devices import is_capturing
from torch_bridge._routes.launch import launcher
from torch_bridge._routes.packing import packed_form
from torch_bridge._state.layout import Group
from torch_bridge._state.settings import plain

LONG = 32
"""A bfloat16 sum of this many terms is still about ten times as exact as each of them is noisy."""

# A prime, so that averaging at every few passes is not taken for averaging at each.
_MOST_REDUCTIONS = 251
_SAMPLE = 1024  # elements
_SALTS = 0xD1B54A32D192ED03, 0x8CB92BA72F3D8DD7


def _seed_key(group: Group) -> str:
    """Another library's optimizer may have a "seed" of its own."""
    return "halfstep_seed" if "halfstep_seed" in group else "seed"


def first_elements(values: torch.Tensor) -> torch.Tensor:
    return dtensor.local(values).detach().reshape(-1)[:_SAMPLE].float().nan_to_num()


def _can_stall(grad: Any) -> bool:
    """A sum that is part of a graph, or of a CUDA graph, is left to torch."""
    shard = dtensor.local(grad)
    is_plain = type(shard) is torch.Tensor and shard.layout == torch.strided
    return is_plain and shard.itemsize == 2 and not (shard.requires_grad or is_capturing())


def _refuse_if_averaged(param: torch.Tensor, sample: torch.Tensor) -> None:
    if param.grad is not None and not torch.equal(sample, first_elements(param.grad)):
        raise RuntimeError(
            f"DistributedDataParallel has averaged this sum {_MOST_REDUCTIONS} times, rounding it "
            "to nearest each time, and further micro-batches would be lost. Run all but the last "
            "of them inside model.no_sync()."
        )


class _Turn:
    """Lets passes in several threads take turns, from the hook before a node to the hook after it.
    The node's own lock covers neither."""

    def __init__(self) -> None:
        self._lock, self._thread = threading.Lock(), 0

    @property
    def is_mine(self) -> bool:
        return self._thread == threading.get_ident()

    def take(self) -> None:
        if not self.is_mine:  # A pass that failed between the hooks has never ended its turn.
            self._lock.acquire(timeout=60)
            self._thread = threading.get_ident()

    def end(self) -> None:
        self._thread = 0
        self._lock.release()


class _Sum:
    """The sum of one parameter's gradients since the last step."""

    watchers: Any = property(hooks.watchers_of)

    def __init__(self, param: Any) -> None:
        self.param = param
        self._node: Any = None  # while the sum is long: the accumulating node, and its hook's end
        self._terms: list[torch.Tensor] = []  # taken from torch, and still to be added
        self._turn = _Turn()
        hooks.watch(self)

    @property
    def count(self) -> int:
        return self.watchers.passes

    def kept_alive(self) -> object:
        return None

    def noise(self) -> tuple[str, int]:
        """The back end, and the seed of this sum."""
        raise NotImplementedError

    def _leave_to_torch(self) -> None:
        if self._node is not None:
            self._node[1]()
        self._node = None

    def restart(self) -> None:
        self._leave_to_torch()
        self.watchers.passes, self._terms, self._turn = 0, [], _Turn()

    @torch.compiler.disable
    def _take_term(self, incoming: tuple[Any, ...]) -> Any:
        (term,), grad = incoming, self.param.grad
        if grad is None:  # the sum was dropped
            _Sum.restart(self)
        if self.count < LONG or not (_can_stall(grad) and _can_stall(term)):
            return None
        self._turn.take()
        self._terms.append(term := dtensor.placed_like(term, grad))
        shard = dtensor.local(term)
        return (dtensor.with_local(term, shard.new_zeros(()).expand(shard.shape)),)

    def after_pass(self) -> None:
        grad, was_hooked = self.param.grad, self._turn.is_mine
        if was_hooked:
            try:
                while self._terms and grad is not None:
                    self.add(grad, self._terms.pop())
            finally:
                self._terms = []
                self._turn.end()
        if self.count < LONG or not _can_stall(grad):
            return
        if not was_hooked and hooks.is_latest(self):
            self._hook_the_node()
        if self.count == _MOST_REDUCTIONS and dist.is_available() and dist.is_initialized():
            check = functools.partial(_refuse_if_averaged, self.param, first_elements(grad))
            # DDP's own callback, which writes the average, may be queued after the first of these.
            hooks.after_this_pass(lambda: hooks.after_this_pass(check))

    def _hook_the_node(self) -> None:
        """Only once the sum is long, since a node that is kept pins the backward pass's stream."""
        node = torch.autograd.graph.get_gradient_edge(self.param).node
        if self._node is None or self._node[0] is not node:  # as after a cast
            self._leave_to_torch()
            hook = functools.partial(_Sum._take_term, weakref.proxy(self))
            self._node = node, hooks.when_freed(self, node.register_prehook(hook).remove)

    @torch.no_grad()
    def add(self, grad: torch.Tensor, term: torch.Tensor) -> None:
        (backend, seed), values = self.noise(), dtensor.local(grad)
        launcher().add(backend, dtensor.local(term), values, seed, self.count, dtensor.Place(()))
        if values.dtype == torch.float16:  # our rounding saturates, but a GradScaler must see inf
            values.masked_fill_(values.abs() == torch.finfo(torch.float16).max, torch.inf)


class ParameterSum(_Sum):
    """That of one of the optimizer's own parameters, which may be packed, stepped in backward, or
    a shard of FSDP2's."""

    def __init__(self, sums: "GradientSums", param: torch.Tensor) -> None:
        self.sums, self._packer = weakref.proxy(sums), GradientPacker()
        self.group: Group = {}
        self.position = 0
        self.given_seed: int | None = None
        self.gathered: _GatheredSum | None = None
        self._aside: torch.Tensor | None = None
        super().__init__(param)

    def kept_alive(self) -> object:
        """Weights go on being stepped in backward even if the user keeps no handle or optimizer."""
        return self.sums.optimizer._in_backward

    def noise(self) -> tuple[str, int]:
        backend, seed, steps = self.sums.noise_of(self.group, self.param)
        return backend, (seed + _SALTS[0] * (1 + self.position) + _SALTS[1] * steps) % 2**64

    def restart(self) -> None:
        super().restart()
        if self.gathered:
            self.gathered.restart()
            self._put_back()

    def take_aside(self) -> None:
        if self.param.grad is None and self._aside is None:  # the sum was dropped
            self.watchers.passes = 0
        if self.count >= LONG and _can_stall(self.param.grad):
            self._aside, self.param.grad = self.param.grad, None
            hooks.after_this_pass(self._put_back)  # in case this pass is not reduced

    def _put_back(self) -> None:
        if self._aside is not None:
            self.param.grad, self._aside = self._aside, None

    def after_pass(self) -> None:
        if type(self.param.grad) is not PackedGradient:  # which has done its own adding
            self._add_and_pack()
        if (handle := self.sums.optimizer._in_backward) is not None and self.param.grad is not None:
            handle._ready(self)

    def _add_and_pack(self) -> None:
        param = self.param
        if self._aside is not None:
            streams.wait_for([(param.grad, streams.maker_of(param.grad))])
            self.add(self._aside, param.grad)
            self._put_back()
        if not self.gathered:
            super().after_pass()
        if param.grad is None or packed_form(dtensor.local(param.grad)):
            return
        if hooks.is_latest(self) and (grad_dtype := self.sums.packs(self.group, param)):
            self._packer.pack(param, grad_dtype, self.position, *self.noise())


class _GatheredSum(_Sum):
    """That of the whole weight that FSDP2 gathers from a shard. It holds the sum for as long as
    FSDP2 does not synchronise, and gets each pass's gradient just before the reduction."""

    def __init__(self, shard: ParameterSum, weight: torch.Tensor, group: Any) -> None:
        super().__init__(weight)
        self._shard, self._group = weakref.proxy(shard), weakref.proxy(group)
        self._shard_count = self._unreduced = 0  # and the passes since that count last changed

    def noise(self) -> tuple[str, int]:
        backend, seed = self._shard.noise()
        return backend, (seed + self._shard.count + 1) % 2**64

    def restart(self) -> None:
        super().restart()
        self._unreduced = 0

    def after_pass(self) -> None:
        super().after_pass()
        self._unreduced = 1 + self._unreduced * (self._shard_count == self._shard.count)
        self._shard_count = self._shard.count
        if self._unreduced == _MOST_REDUCTIONS and fsdp.sums_replicas_in_16_bits(self._group):
            raise RuntimeError(
                f"FSDP2 has added {_MOST_REDUCTIONS} micro-batches in 16 bits while it waits for "
                "its all-reduce, and further ones would be lost. Give it MixedPrecisionPolicy("
                "reduce_dtype=torch.float32), or leave set_requires_all_reduce out."
            )
        if hooks.is_latest(self):
            self._shard.take_aside()


class GradientSums:
    """The sums of one optimizer's gradients. Their hooks end with it. A parameter that is in
    several optimizers follows the one that was built or stepped last."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer: Any = weakref.proxy(optimizer)
        self.by_id: dict[int, ParameterSum] = {}
        self.steps = 0
        self.in_buckets: set[int] = set()  # the ids of the parameters that DDP averages
        self._followed: list[list[int]] = []  # the ids of each group and its parameters
        self._ddp_watch: Any = None

    def follow(self, from_group: int = 0) -> None:
        """Takes up the optimizer's parameters, if they have changed."""
        groups = self.optimizer.param_groups[from_group:]
        ids = [[id(group), *map(id, group["params"])] for group in groups]
        if ids == self._followed[from_group:]:
            return
        earlier = self.optimizer.param_groups[:from_group]
        position, known, new_shards = sum(len(x["params"]) for x in earlier), self.by_id, set()
        self._followed[from_group:], self.by_id = ids, known if from_group else {}
        for group in groups:
            for param in group["params"]:
                if id(param) not in self.by_id and hooks.can_watch(param):
                    if id(param) not in known and dtensor.is_sharded(param):
                        new_shards.add(id(param))
                    own = self.by_id[id(param)] = known.get(id(param)) or ParameterSum(self, param)
                    own.group, own.position = group, position
                position += 1
            # DDP's buckets hold a 16-bit gradient whatever we do, so packing it would save nothing.
            if self._ddp_watch is None and self.grad_dtype(group):
                self._ddp_watch = ddp.watch_for_wrappers(self._note_ddp)
        if new_shards:
            notice = functools.partial(GradientSums._note_gathered, weakref.proxy(self))
            for hook in fsdp.watch_gathering(new_shards, notice):
                hooks.when_freed(self, hook.remove)

    def _note_ddp(self, wrapped: torch.nn.Module) -> None:
        self.in_buckets.update(map(id, wrapped.parameters()))

    def _note_gathered(self, shard: torch.Tensor, weight: torch.Tensor, group: Any) -> None:
        if (own := self.by_id.get(id(shard))) and not own.gathered and hooks.can_watch(weight):
            own.gathered = _GatheredSum(own, weight, group)

    def grad_dtype(self, group: Group) -> str | None:
        return group.get("grad_dtype", getattr(self.optimizer, "defaults", {}).get("grad_dtype"))

    def packs(self, group: Group, param: torch.Tensor) -> str | None:
        """The format to pack this parameter's gradient in now, if any."""
        handle = self.optimizer._in_backward
        is_kept = id(param) not in self.in_buckets and (handle is None or handle._accumulating)
        return self.grad_dtype(group) if is_kept else None

    def noise_of(self, group: Group, param: torch.Tensor) -> tuple[str, int, int]:
        """The back end, the seed and the count of steps for the sum of one parameter."""
        if "halfstep_steps" in group:  # another library's optimizer, in `with_stochastic_rounding`
            return "auto", group["halfstep_seed"], group["halfstep_steps"]
        steps = self.optimizer.state.get(param, {}).get("step", 0)
        is_in_place = group["backend"] in ("cpu", "triton", "torch") and not group.get("offload")
        backend = group["backend"] if is_in_place else "auto"
        return backend, int(group["seed"]), self.steps if torch.is_tensor(steps) else int(steps)

    def avoid_used_noise(self, group: Group) -> None:
        """Gives a new group another seed if its own has already stepped these weights. Steps count
        from zero again, so the same elements would always round up, and the others never."""
        key = _seed_key(group)
        sums = [self.by_id[id(param)] for param in group["params"] if id(param) in self.by_id]
        given, pairs = plain(group[key]), {own.watchers.seeds for own in sums}
        for own in sums:
            own.given_seed = given
        if used := [int(last) for asked, last in pairs if asked == given]:
            group[key] = (sum(used) + 1) * _SALTS[0] % 2**63

    def end_step(self) -> None:
        """Starts every sum anew."""
        self.follow()
        has_handle, groups = self.optimizer._in_backward is not None, self.optimizer.param_groups
        # A short sum needs only to be counted, unless it is packed or stepped.
        first_told = {id(x): 0 if has_handle or self.grad_dtype(x) else LONG for x in groups}
        seeds = {id(x): x[_seed_key(x)] for x in groups}
        if self._ddp_watch is not None and any(own.count for own in self.by_id.values()):
            self._ddp_watch.remove()  # since the model has run
        for own in self.by_id.values():
            watchers = hooks.watchers_of(own)
            if watchers.passes >= LONG or own.gathered or len(watchers.references) > 1:
                own.restart()
                for each in filter(None, (own, own.gathered)):
                    hooks.watch(each)
            watchers.passes, watchers.seeds = 0, (own.given_seed, seeds[id(own.group)])
            if len(watchers.references) == 1:
                watchers.first_told = first_told[id(own.group)]
        self.steps += 1
