"""Casts a model's weights to 16 bits, and leaves what 16 bits would spoil."""

import collections
import inspect
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from torch_bridge._distributed import dtensor
from torch_bridge._tensors import TRAINABLE

_Model = TypeVar("_Model", bound=nn.Module)

_LAZY = nn.UninitializedParameter, nn.UninitializedBuffer  # torch 2.11 cannot compile is_lazy
_NARROW = (torch.bfloat16, torch.float16)
# Buffers that stand for weights or multiply them: those of frozen norms, losses, pruning and
# spectral norm. Masks are exact in any dtype, and would only widen what they are added to.
_WEIGHT_LIKE = re.compile(r"^(weight|pos_weight|bias|(weight)?_[uv])$|mask")
_FREQUENCIES = re.compile(r"(^|_)(inv_freq|freqs)$")
_ROUTER = re.compile(r"gate|rout|expert|balanc|correction", re.IGNORECASE)
_FOURIER = re.compile(r"Fourier|Sinusoid")
_ROTARY = re.compile(r"cos|sin|rope|rot|freq")
_PRODUCTS = (
    nn.functional.scaled_dot_product_attention,
    torch.matmul,
    torch.bmm,
    torch.einsum,
    torch.Tensor.matmul,
    torch.Tensor.bmm,
)
# The layers that raise if their input is wider than their weights.
_STRICT_LAYERS = (
    nn.Linear,
    nn.Bilinear,
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.PReLU,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.LayerNorm,
    nn.GroupNorm,
    nn.RMSNorm,
)
_RUNNING_NORMS = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.SyncBatchNorm,
    nn.InstanceNorm1d,
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
)


def _is_wide(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype == torch.float32


def _narrowed(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A finite constant stays finite: a mask's -1e9 as -inf would make a masked row NaN. An
    activation may overflow, for a `GradScaler` to see."""
    narrow = x.to(dtype)
    if dtype not in _NARROW or x.requires_grad or isinstance(x, _LAZY):
        return narrow
    largest = torch.finfo(dtype).max
    return torch.where(x.isinf(), narrow, narrow.clamp(-largest, largest))


class _MatchedProducts(torch.overrides.TorchFunctionMode):
    """Narrows a product's float32 operands if another has 16 bits, where torch would raise."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS:
            dtypes = [x.dtype for x in args if isinstance(x, torch.Tensor) and x.dtype in _NARROW]
            args = [_narrowed(x, dtypes[0]) if dtypes and _is_wide(x) else x for x in args]
        return func(*args, **kwargs or {})


_MATCHED_PRODUCTS = _MatchedProducts()


# Pickled models name these four hooks.
def _start_matching(*_: Any) -> None:
    _MATCHED_PRODUCTS.__enter__()


def _stop_matching(*_: Any) -> None:
    _MATCHED_PRODUCTS.__exit__(None, None, None)


def _narrow_inputs(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    dtype = next((p.dtype for p in layer.parameters() if p.dtype in _NARROW), torch.float32)
    narrowed = {name: _narrowed(x, dtype) if _is_wide(x) else x for name, x in kwargs.items()}
    return tuple(_narrowed(x, dtype) if _is_wide(x) else x for x in args), narrowed


def _narrow_outputs(_: nn.Module, args: Any, output: Any) -> Any:
    """A result with an input's shape is that input, which a float32 table has widened."""
    dtypes = {x.shape: x.dtype for x in args if isinstance(x, torch.Tensor) and x.dtype in _NARROW}

    def narrow(x: Any) -> Any:
        return x.to(dtypes.get(x.shape, x.dtype)) if _is_wide(x) else x

    return type(output)(map(narrow, output)) if type(output) in (tuple, list) else narrow(output)


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(recurse=False)
    yield from module.named_buffers(recurse=False)


def _keeps_statistics(module: nn.Module) -> bool:
    """torch's kernels then need the layer's weights in the dtype of its statistics."""
    names = dict(module.named_buffers(recurse=False))
    has_weights = next(module.parameters(recurse=False), None) is not None
    return "running_mean" in names and (has_weights or isinstance(module, _RUNNING_NORMS))


def _is_quantised(module: nn.Module) -> bool:
    return any(
        p.dtype.itemsize == 1 or hasattr(p, "quant_state") for p in module.parameters(recurse=False)
    )


def _float32_paths(model: nn.Module, dtype: torch.dtype) -> Iterator[str]:
    """What a Hugging Face model itself keeps in float32 when it is loaded in `dtype`."""
    for module in model.modules():
        yield from getattr(module, "_keep_in_fp32_modules_strict", ()) or ()
        # transformers heeds this list only in float16, and diffusers in any dtype.
        if dtype == torch.float16 or not hasattr(module, "_keep_in_fp32_modules_strict"):
            yield from getattr(module, "_keep_in_fp32_modules", ()) or ()


def _is_constant(module: nn.Module, name: str, tensor: torch.Tensor) -> bool:
    """Whether a parameter is really a buffer: a frozen vector that a router keeps for its
    balancing, or whose values lie so close together that 16 bits would blur them; or frozen
    frequencies, whose small errors become large ones in a phase."""
    is_built_in = any(x.__module__.startswith("torch.") for x in type(module).__mro__[:-2])
    if tensor.requires_grad or is_built_in:
        return False
    calls = getattr(getattr(inspect.unwrap(module.forward), "__code__", None), "co_names", ())
    if _FOURIER.search(type(module).__name__) or {"sin", "cos"} <= set(calls):
        return tensor.ndim <= 2 and "mask" not in name
    if tensor.ndim > 1 or name.endswith("weight"):
        return False
    if _ROUTER.search(f"{type(module).__name__} {name}"):
        return True
    if _WEIGHT_LIKE.search(name) or not _has_values(tensor) or tensor.numel() < 2:
        return False
    return bool((tensor - tensor.bfloat16()).std() > tensor.std() / 32)


def _choose(model: nn.Module, dtype: torch.dtype) -> dict[torch.Tensor, tuple[str, torch.dtype]]:
    """The name and the new dtype of each tensor that is to change."""
    chosen: dict[torch.Tensor, tuple[str, torch.dtype]] = {}
    kept_paths = {f".{path}." for path in _float32_paths(model, dtype)}
    for prefix, module in model.named_modules():
        for name, tensor in () if _is_quantised(module) else _own_tensors(module):
            path = f"{prefix}.{name}".lstrip(".")
            if tensor.dtype not in TRAINABLE:
                continue
            if _keeps_statistics(module) or any(kept in f".{path}." for kept in kept_paths):
                chosen[tensor] = path, torch.float32
            elif _FREQUENCIES.search(name) or (
                isinstance(tensor, nn.Parameter) and _is_constant(module, name, tensor)
            ):
                continue
            elif isinstance(tensor, nn.Parameter) or _WEIGHT_LIKE.search(name):
                chosen.setdefault(tensor, (path, dtype))
    return {x: (path, new) for x, (path, new) in chosen.items() if x.dtype != new}


def _has_values(tensor: torch.Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and tensor.numel() > 0


def _check(tensor: torch.Tensor, path: str, dtype: torch.dtype) -> None:
    if dtensor.is_sharded(tensor):
        raise ValueError(f"{path} is already sharded; call cast_model before sharding the model")
    is_mask = not tensor.requires_grad and "mask" in path.rpartition(".")[2]
    if (
        dtype == torch.float16
        and isinstance(tensor, nn.Parameter)
        and _has_values(tensor)
        and not is_mask
    ):
        largest = torch.linalg.vector_norm(tensor.detach(), torch.inf)
        if largest.isfinite() and largest.to(dtype).isinf():
            raise ValueError(f"{path} holds {largest:.3g}, beyond float16; use torch.bfloat16")


def _cast_together(tensors: list[torch.Tensor], dtype: torch.dtype) -> None:
    """Tensors that share memory go on sharing it, and each remains the same object."""
    if len(tensors) == 1:
        tensors[0].data = _narrowed(tensors[0].data, dtype)
    else:
        whole = _narrowed(tensors[0].new_empty(0).set_(tensors[0].untyped_storage()), dtype)
        for x in tensors:
            x.data = whole.as_strided(x.shape, x.stride(), x.storage_offset())
    for x in tensors:
        if x.grad is not None:
            x.grad.data = x.grad.data.to(dtype)


def _wide_tables(module: nn.Module) -> list[str]:
    # Hugging Face's models already narrow what they make of their frequencies.
    is_ready = type(module).__module__.startswith("transformers")
    return [
        name
        for name, x in (() if _keeps_statistics(module) else _own_tensors(module))
        if _is_wide(x)
        and (
            not is_ready
            if _FREQUENCIES.search(name)
            else not isinstance(x, nn.Parameter) or _is_constant(module, name, x)
        )
    ]


def _narrow_activations(model: nn.Module) -> None:
    tables = {module: _wide_tables(module) for module in model.modules()}
    for module in tables if any(tables.values()) else ():
        children = list(module.children())
        # A rotation is applied by the module that has its table, or by that one's parent.
        holders = [module, *(x for x in children if next(x.children(), None) is None)]
        if vars(module).get("_halfstep_narrows"):
            continue
        if isinstance(module, _STRICT_LAYERS):
            module.register_forward_pre_hook(_narrow_inputs, with_kwargs=True)
        elif tables[module] and not children and module is not model:
            module.register_forward_hook(_narrow_outputs)
        elif any(_ROTARY.search(name) for holder in holders for name in tables[holder]):
            module.register_forward_pre_hook(_start_matching, prepend=True)
            module.register_forward_hook(_stop_matching, always_call=True)
        else:
            continue
        vars(module)["_halfstep_narrows"] = True


def accept_wide_inputs(model: nn.Module) -> None:
    """Lets a 16-bit model take a data loader's float32 images or sounds, unless it is known to take
    token ids alone. Only the layers that would raise narrow them, so labels stay as they are."""
    names = {getattr(module, "main_input_name", None) for module in model.modules()} - {None}
    for module in model.modules() if names != {"input_ids"} else ():
        is_new = isinstance(module, _STRICT_LAYERS) and not vars(module).get("_halfstep_narrows")
        if is_new and any(p.dtype in _NARROW for p in module.parameters()):
            module.register_forward_pre_hook(_narrow_inputs, with_kwargs=True)
            vars(module)["_halfstep_narrows"] = True


@torch.no_grad()
def cast_model(model: _Model, dtype: torch.dtype = torch.bfloat16) -> _Model:
    """Casts the model's weights to `dtype` in place, and returns it.

    Unlike `model.to(dtype)`, it leaves buffers as they are, but for masks and frozen weights: in
    16 bits running statistics stop moving, and rotary frequencies lose far positions. Layers such
    as BatchNorm stay float32 as a whole, and still take 16-bit inputs. Where a float32 table could
    widen the activations, hooks narrow them again. Tied weights stay tied, quantised layers are
    left alone, and PEFT's adapters are cast if they have been added.

    Args:
      model: a module that has not been sharded or wrapped in DDP.
      dtype: torch.bfloat16 or torch.float16.

    Example:
      >>> import torch, torch_bridge
      >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
      >>> model = torch_bridge.cast_model(model)
      >>> model[0].weight.dtype, model[1].running_mean.dtype
      (torch.bfloat16, torch.float32)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if dtype not in _NARROW:
        raise ValueError(f"dtype must be torch.bfloat16 or torch.float16, got {dtype!r}")
    chosen, sharing = _choose(model, dtype), collections.defaultdict(list)
    if chosen and isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError("model has its buckets already; call cast_model before wrapping it in DDP")
    for tensor, (path, new) in chosen.items():
        _check(tensor, path, new)
        memory = tensor.untyped_storage().data_ptr() if _has_values(tensor) else id(tensor)
        sharing[tensor.device, memory, tensor.dtype, new].append(tensor)
    for (*_, new), tensors in sharing.items():
        _cast_together(tensors, new)
    _narrow_activations(model)
    if any(hasattr(module, "main_input_name") for module in model.modules()):  # from transformers
        accept_wide_inputs(model)
    return model
