"""Runs torch's 16-bit arithmetic in float32, and rounds each result stochastically.

A dispatch mode sees every operation. It widens the 16-bit operands, runs the operation, and rounds
whatever that wrote or returned. The noise follows from a seed and the operation's number in the
block, so replicas that run the same operations stay identical.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from jax_opt._for_torch import arguments
from torch_bridge._coded.stand_in import StandIn, written_by
from torch_bridge._distributed import dtensor
from torch_bridge._distributed.dtensor import Place
from torch_bridge._routes.devices import refuse_in_capture
from torch_bridge._routes.launch import launcher
from torch_bridge._routes.packing import elements_at_once
from torch_bridge._state.settings import plain
from torch_bridge._tensors import times_repeated

try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:  # It is private, and all the rest of halfstep works without it.
    TorchDispatchMode = object  # type: ignore[assignment, misc]

NARROW = (torch.bfloat16, torch.float16)

_aten = torch.ops.aten
# Arithmetic that torch does not tag as pointwise. Their in-place forms end in an underscore.
_SUMS = frozenset(
    "addbmm addmm addmv addr baddbmm bmm cumprod cumsum dot index_add index_put index_reduce "  # noqa: SIM905
    "linalg_vector_norm mean mm mv nansum prod scatter_add scatter_reduce std sum var vdot".split()
)
# These pick or compare values, and mean something else in float32: there 0.1 is another number.
_EXACT = frozenset(
    "abs clamp clamp_max clamp_min clone eq ge gt isfinite isinf isnan le lt masked_fill "  # noqa: SIM905
    "nan_to_num ne neg nextafter sign where zero".split()
)
_MOVES = re.compile(r"c10d|^fsdp|^symm_mem")  # the operations of collectives
_SALT = 0xA0761D6478BD642F

_entries = itertools.count(1)


class _Operation(NamedTuple):
    is_pointwise: bool
    is_over_lists: bool  # as are the `foreach` and `fused` forms


def address_of(tensor: torch.Tensor) -> int | None:
    """That of its storage. None for a tensor that has none of its own."""
    has_storage = _is_plain(shard := dtensor.local(tensor)) and shard.layout == torch.strided
    return shard.untyped_storage().data_ptr() if has_storage else None


@functools.cache
def _arithmetic(func: Any, takes_custom: bool) -> _Operation | None:
    """None for whatever only moves, views, makes or draws values."""
    name = func.overloadpacket.__name__
    is_pointwise = torch.Tag.pointwise in func.tags
    is_over_lists = name.startswith(("_foreach_", "_fused_ada", "_fused_sgd"))
    computes = is_pointwise or is_over_lists or name.rstrip("_") in _SUMS
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    is_exact = name.removeprefix("_foreach_").rstrip("_") in _EXACT
    if func.namespace != "aten":
        is_ours_to_round = takes_custom and func._schema.is_mutable and not _MOVES.search(str(func))
        return _Operation(False, False) if is_ours_to_round else None
    if not computes or is_random or is_exact:
        return None
    return _Operation(is_pointwise, is_over_lists)


def _is_narrow(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in NARROW


def _flat(values: Any) -> list[Any]:
    return [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]


def _mapped(function: Any, value: Any) -> Any:
    return list(map(function, value)) if isinstance(value, list | tuple) else function(value)


def _result_dtype(tensors: list[torch.Tensor]) -> torch.dtype:
    """By torch's rule, in which a tensor without axes does not widen one that has some."""
    floats = [x for x in tensors if x.is_floating_point() or x.is_complex()]
    return functools.reduce(
        torch.promote_types, (x.dtype for x in [x for x in floats if x.ndim] or floats)
    )


def _is_partial(x: torch.Tensor) -> bool:
    return any(each.is_partial() for each in getattr(x, "placements", ()))


def _is_plain(x: torch.Tensor) -> bool:
    return type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


class RoundingMode(TorchDispatchMode):
    """`written` has the address of each storage that an operation has written to."""

    takes_custom_operations = False  # those of other libraries that write to their arguments
    may_repeat = False  # whether the same seed may come again for the same tensors

    def __init__(self, seed: int, *words: int) -> None:
        """`words` tell this block from others of the same seed."""
        if TorchDispatchMode is object:
            raise RuntimeError(f"this needs a newer halfstep with torch {torch.__version__}")
        super().__init__()
        self._seed = functools.reduce(lambda x, word: (x + word + 1) * _SALT % 2**64, words, seed)
        self._count = 0
        self.written: set[int | None] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in _flat([*args, *kwargs.values()]) if isinstance(x, torch.Tensor)]
        if not all(
            _is_plain(x) or dtensor.is_sharded(x) or isinstance(x, StandIn) for x in tensors
        ):
            return NotImplemented  # The subclass goes first, and its own operations come here.
        self.written.update(
            map(address_of, filter(torch.is_tensor, _flat(written_by(func, args, kwargs))))
        )
        # A sparse gradient may be added to a dense weight, but no sparse tensor is rounded.
        is_sparse = any(
            x.layout != torch.strided for x in tensors[: 1 if func._schema.is_mutable else None]
        )
        if is_sparse or any(x.is_meta for x in tensors):
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # in which torch leaves composite operations whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        operation = _arithmetic(func, self.takes_custom_operations)
        with torch.no_grad():
            if operation and any(map(_is_narrow, tensors)):
                run = self._over_lists if operation.is_over_lists else self._run
                return run(func, operation, args, kwargs)
            if func is _aten.copy_.default and _narrows(args[1], args[0].dtype):
                return self._copy(*args[:2])
            if func is _aten._to_copy.default and _narrows(args[0], kwargs.get("dtype")):
                # It is rounded where it is, since a copy to another device may arrive late.
                return func(self._rounded(args[0].float(), kwargs["dtype"]), **kwargs)
        return func(*args, **kwargs)

    def _write(self, target: Any, values: Any, place: Place | None = None) -> None:
        refuse_in_capture("draw new rounding noise")
        if place is None:
            place = Place(()) if _is_partial(target) else dtensor.locate(target)
            self._count += 1
        shard = dtensor.local(target)
        # The target keeps its old values to the last, so that an interrupt cannot spoil it.
        shard.copy_(self._round(dtensor.local(values), shard, place))

    def _round(self, values: torch.Tensor, old: torch.Tensor, place: Place) -> torch.Tensor:
        """The noise depends on the source's first bits, so the source is what lies beyond the
        nearest value. Then different updates of one weight get different noise from one seed."""
        rounded = values.to(old.dtype, memory_format=torch.contiguous_format, copy=True)
        beyond = rounded.float()
        torch.sub(values, beyond, out=beyond).nan_to_num_(0.0, 0.0, 0.0)
        repeats = times_repeated(old, self._count, self._seed) if self.may_repeat else 0
        seed = (self._seed + repeats * _SALT) % 2**64
        launcher().add("auto", beyond, rounded, seed, self._count, place)
        return rounded

    def _rounded(self, values: Any, dtype: torch.dtype) -> Any:
        if not (isinstance(values, torch.Tensor) and values.dtype == torch.float32):
            return values
        # `empty_like` would take a DTensor of partial sums for a replicated one.
        shard = torch.empty_like(dtensor.local(values), dtype=dtype)
        self._write(target := dtensor.with_local(values, shard), values)
        return target

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        self._write(target, torch.empty_like(target, dtype=torch.float32).copy_(source))
        return target

    def _run(self, func: Any, operation: _Operation, args: Any, kwargs: Any) -> Any:
        outputs = written_by(func, args, kwargs)
        tensors = [x for x in _flat([*args, *kwargs.values()]) if isinstance(x, torch.Tensor)]
        targets, dtype = list(filter(_is_narrow, _flat(outputs))), _result_dtype(tensors)
        # Widening a DTensor of partial sums may complete them, and they could not be written back.
        is_partial = any(map(_is_partial, targets))
        # A dtype that comes by position, as `out_dtype` does, holds for these operands alone.
        has_own_dtype = any(isinstance(x, torch.dtype) for x in args)
        if is_partial or has_own_dtype or not (outputs or "dtype" in kwargs or dtype in NARROW):
            return func(*args, **kwargs)
        if operation.is_pointwise and len(outputs) == len(targets) <= 1:
            like = targets[0] if targets else max(tensors, key=torch.Tensor.numel)
            if _can_cut(like, tensors) and (targets or _returns_floats(func, args, kwargs)):
                target = like if targets else torch.empty_like(like, dtype=dtype)
                self._in_chunks(func, args, kwargs, target)
                return target
        wide = {id(x): x.float() for x in tensors if _is_narrow(x)}
        if kwargs.get("dtype") is not None:
            dtype = kwargs["dtype"]
            kwargs = kwargs | {"dtype": torch.float32 if dtype in NARROW else dtype}
        result = _call(func, args, kwargs, lambda x: wide.get(id(x), x))
        for target in targets:
            if target.shape != wide[id(target)].shape:  # as an empty `out` is
                target.resize_(wide[id(target)].shape)
            self._write(target, wide[id(target)])
        if outputs:
            return None if result is None else outputs[0] if len(outputs) == 1 else tuple(outputs)
        if dtype not in NARROW:
            return result
        rounded = _mapped(lambda x: self._rounded(x, dtype), result)
        return tuple(rounded) if isinstance(result, tuple) else rounded

    def _in_chunks(self, func: Any, args: Any, kwargs: Any, target: torch.Tensor) -> None:
        """Bounds the float32 copies. On a CPU they then stay in the cache."""
        length, whole = elements_at_once(target.device), dtensor.locate(target)
        self._count += 1
        for start in range(0, target.numel(), length):
            wide: dict[int, torch.Tensor] = {}

            def chunk(x: Any, start: int = start, wide: Any = wide) -> Any:
                if isinstance(x, torch.Tensor) and id(x) not in wide:
                    part = x.view(-1)[start : start + length] if x.ndim else x
                    wide[id(x)] = part.float() if _is_narrow(x) else part
                return wide.get(id(x), x)

            result = _call(func, args, kwargs, chunk)
            part = target.view(-1)[start : start + length]
            self._write(part, wide.get(id(target), result), whole._replace(origin=start))

    def _over_lists(self, func: Any, operation: _Operation, args: Any, kwargs: Any) -> Any:
        """Runs it on one item of each list at a time."""
        results: list[torch.Tensor] = []

        def item(i: int, kind: Any, value: Any) -> Any:
            # Some forms take a tensor with a number for each item.
            is_list = isinstance(value, list | tuple) or (
                kind.name == "scalars" and torch.is_tensor(value)
            )
            return value[i : i + 1] if is_list else value

        for i in range(len(args[0])):
            own = list(map(functools.partial(item, i), func._schema.arguments, args))
            has_narrow = any(map(_is_narrow, _flat(own)))
            results += (
                self._run(func, operation, own, kwargs) if has_narrow else func(*own, **kwargs)
            ) or []
        return results if func._schema.returns else None


class DitheringMode(RoundingMode):
    """Rounds to nearest after adding noise, which a second block can take away again. If that
    undoes the first one's arithmetic, the old values come back wherever 16 bits can tell them."""

    undoes = False

    def _round(self, values: torch.Tensor, old: torch.Tensor, place: Place) -> torch.Tensor:
        seed = (self._seed + (self._count * _SALT + place.origin) * _SALT) % 2**64
        generator = torch.Generator(values.device).manual_seed(seed >> 32)
        noise = torch.rand(values.shape, generator=generator, device=values.device).sub_(0.5)
        # The noise spans one step of the grid on which the first block's result lies.
        bits = (old.float() if self.undoes else values).view(torch.int32)
        steps = (bits & 0x7F800000).view(torch.float32).nan_to_num_(0.0, 0.0, 0.0)
        return values.addcmul(noise, steps, value=torch.finfo(old.dtype).eps * (-1) ** self.undoes)


def _narrows(source: Any, dtype: Any) -> bool:
    return (
        dtype in NARROW
        and torch.is_tensor(source)
        and source.is_floating_point()
        and source.dtype != dtype
    )


def _can_cut(target: torch.Tensor, tensors: list[torch.Tensor]) -> bool:
    is_large = target.numel() > elements_at_once(target.device)
    return is_large and all(
        _is_plain(x) and not x.is_sparse and x.is_contiguous() and x.shape in ((), target.shape)
        for x in tensors
    )


def _returns_floats(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether a pointwise operation gives one float32 tensor. It is tried on no elements."""

    def emptied(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        part = x.view(-1)[:0] if x.ndim else x
        return part.float() if _is_narrow(x) else part

    result = _call(func, args, kwargs, emptied)
    return "dtype" not in kwargs and getattr(result, "dtype", None) == torch.float32


def _call(func: Any, args: Any, kwargs: Any, replace: Any) -> Any:
    return func(
        *(_mapped(replace, x) for x in args), **{k: _mapped(replace, x) for k, x in kwargs.items()}
    )


@contextlib.contextmanager
def stochastic_rounding(seed: int | None = None) -> Iterator[None]:
    """In this block, arithmetic on bfloat16 and float16 tensors is done in float32, and each result
    is rounded stochastically. So is a cast to those dtypes.

    Use it around code that makes small changes to weights, such as another library's running
    average. Other dtypes, views, random draws and torch's generators are untouched.

    Args:
      seed: of the noise. With None, each block has new noise, which is the same in every process
        that has entered as many blocks. To resume bit for bit, pass the number of the step. A
        tensor that is changed in place under the same seed again gets new noise.

    Example:
      >>> import torch, torch_bridge
      >>> x = torch.ones(10**6, dtype=torch.bfloat16)
      >>> with torch_bridge.stochastic_rounding():
      ...     x += 0.001
      >>> f"{x.float().mean():.4f}"
      '1.0010'
    """
    arguments.seed_words(0 if seed is None else (seed := plain(seed)))
    mode = RoundingMode(0, 0, next(_entries)) if seed is None else RoundingMode(seed, 1)
    mode.may_repeat = seed is not None
    with mode:
        yield
