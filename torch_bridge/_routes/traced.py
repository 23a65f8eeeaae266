"""The routes that run a function written in `jnp`, whatever it computes: on torch's own operations,
or in JAX through DLPack. They step any rule, a bucket at a time, and work out any method's
directions."""

import abc
import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jax_opt._for_torch import ONLY_XLA, Selection, step_scalars
from kernels_pallas.elementwise.block import Kernel
from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.indexing import Index
from kernels_pallas.elementwise.noise import cycled_count, derive_key
from kernels_pallas.elementwise.scaling import GradScaling
from kernels_pallas.formats.plain import compute_dtype
from kernels_pallas.rules.factored import Matrices
from torch_bridge._routes import buckets, exchange, factors, grid, squares
from torch_bridge._routes.devices import finish_copies, running_on, selection_for
from torch_bridge._routes.route import (
    FactoredParam,
    Gradients,
    Launch,
    LaunchedParam,
    Route,
    StepValues,
    SumLines,
    SumSquares,
    Tensors,
    UpdateFactors,
    Work,
)
from torch_bridge._routes.torch_ops import program
from torch_bridge._routes.torch_ops.graph import HOST
from torch_bridge._tensors import jax_dtype

# A call costs as much as stepping 100,000 elements. But torch writes out each intermediate value,
# and on a CPU those should stay in the cache.
_BUCKET_ELEMENTS = {"torch on a CPU": 2**17, "torch": 2**22, "JAX on a CPU": 2**20, "JAX": 2**25}


def _scalars_and_keys(
    static: tuple[Step, int], numbers: jax.Array, words: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The body's scalars, and the two words of the key at each of so many positions. `numbers` and
    the seed in `words` are a group's in `StepValues`, but that the recent rate comes first. The
    last two words are the count of steps."""
    (body, position_count), count = static, Index(words[2], words[3])
    hyper = dict(zip(("recent_rate", *body.hyperparameters), numbers, strict=False))
    scaling = GradScaling(numbers[-1], True)
    scalars = step_scalars(body, hyper, cycled_count(count), scaling, numbers.dtype)
    keys = derive_key(body.key_words(words, count, jnp.arange(position_count)))
    keys = jnp.broadcast_to(keys, (position_count, keys.shape[-1]))
    return scalars, jax.lax.bitcast_convert_type(keys[:, :2], jnp.int32)


@dataclasses.dataclass(frozen=True)
class TracedRoute(Route):
    device: torch.device
    selection: Selection  # the back ends that the function may use

    @abc.abstractmethod
    def run(
        self, function: Callable[..., Any], static: Hashable, *trees: Any, elementwise: bool = False
    ) -> Any:
        """`function(static, *trees)`, from tensors on this route's device and NumPy's arrays to
        tensors. Call `finish` after their last use, while they are still held."""

    def finish(self) -> None:
        """Waits if the memory of results is not torch's own."""

    @property
    @abc.abstractmethod
    def bucket_elements(self) -> int: ...

    def supports(self, work: Work) -> bool:
        return True

    def _for_scalars(self) -> "TracedRoute":
        return self

    def prepare(self, work: Work, members: Sequence[LaunchedParam]) -> Launch:
        precision = compute_dtype(jax_dtype(work.dtypes.model))
        # Keys are made for a round number of positions, so that few sizes are traced.
        static = work.body, 1 << max(max(x.position for x in members).bit_length(), 10)

        def launch(step: StepValues, tensors: Tensors) -> None:
            alike = collections.defaultdict(list)
            for member in members:
                kernel = Kernel(work.body, member.place.gaps, member.place.huge)
                past = (
                    step.counts[member.row],
                    step.recent_rates[member.row] if step.recent_rates else 0,
                )
                alike[kernel, step.groups[member.group], *past].append(member)
            for (kernel, (low, high, *numbers), count, recent_rate), same in alike.items():
                words = np.array([low, high, *Index.of(count)], np.uint32)
                arrays = np.array([recent_rate, *numbers], precision), words
                shared = self._for_scalars().run(
                    _scalars_and_keys, static, *arrays, elementwise=True
                )
                scalars, keys = (x.cpu().numpy() for x in shared)
                # A Pallas kernel takes one key, and so one chunk at a time.
                lists = [[x] for x in same] if self.selection.name == "pallas" else [same]
                for some in lists:
                    for bucket in buckets.fill(some, self.bucket_elements, grid.ROW):
                        grid.step(self, kernel, scalars, keys, bucket, tensors, step.written)

        return launch

    def prepare_lines(self, grads: Gradients, matrices: Sequence[Matrices]) -> SumLines:
        return functools.partial(factors.sum_lines, self, grads, matrices)

    def prepare_factors(self, params: Sequence[FactoredParam], like: torch.Tensor) -> UpdateFactors:
        return functools.partial(factors.update, params)


@dataclasses.dataclass(frozen=True)
class TorchOperations(TracedRoute):
    rewrite: program.Rewrite | None = None

    name: ClassVar[str] = "torch"
    backends: ClassVar[tuple[str, ...]] = ("triton", "cpu", "torch")
    purpose: ClassVar[str] = "torch's own operations run on any device, a bucket at a time"

    @classmethod
    def open(cls, backend: str, device: torch.device) -> Self | None:
        if device.type == "meta":
            raise ValueError("a tensor on the meta device has no values; move it to a real one")
        return cls(device, ONLY_XLA)

    @property
    def bucket_elements(self) -> int:
        return _BUCKET_ELEMENTS["torch on a CPU" if self.device == HOST else "torch"]

    @property
    def needs_trial(self) -> bool:
        return self.device != HOST or self.rewrite is not None

    def _for_scalars(self) -> TracedRoute:
        return dataclasses.replace(self, device=HOST)

    def run(
        self, function: Callable[..., Any], static: Hashable, *trees: Any, elementwise: bool = False
    ) -> Any:
        how: Any = {"as_the_cpu_kernel": elementwise, "rewrite": self.rewrite}
        return program.run(function, static, self.device, *trees, **how)

    def prepare_squares(self, grads: Gradients, dtype: np.dtype) -> SumSquares | None:
        return functools.partial(squares.in_torch, self, grads, dtype)


@functools.cache
def _jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function, static_argnums=0)


@dataclasses.dataclass(frozen=True)
class DLPack(TracedRoute):
    name: ClassVar[str] = "xla"
    backends: ClassVar[tuple[str, ...]] = ("pallas", "xla")
    purpose: ClassVar[str] = "it reaches any device that JAX has, through DLPack"

    @classmethod
    def open(cls, backend: str, device: torch.device) -> Self | None:
        return cls(device, selection_for("pallas" if backend == "pallas" else "xla", device))

    @property
    def bucket_elements(self) -> int:
        return _BUCKET_ELEMENTS["JAX on a CPU" if self.device == HOST else "JAX"]

    def run(
        self, function: Callable[..., Any], static: Hashable, *trees: Any, elementwise: bool = False
    ) -> Any:
        wide = any(x.dtype in (torch.float64, np.float64) for x in jax.tree.leaves(trees))
        with running_on(self.device, wide):
            arrays = exchange.call(functools.partial(_jitted(function), static), *trees)
            return jax.tree.map(exchange.borrow, arrays)

    def finish(self) -> None:
        finish_copies(self.device)

    def prepare_squares(self, grads: Gradients, dtype: np.dtype) -> SumSquares | None:
        add_up = squares.in_torch if grads.format else squares.in_jax
        return functools.partial(add_up, self, grads, dtype)
