"""Corrects the roles that modules' types give, by names, shapes and neighbours.

A hidden matrix that gets AdamW by mistake still trains, but a head or a router that is
orthogonalized trains badly. So these rules lean toward AdamW. `describe` names what they change.
"""

import re
from collections.abc import Iterator

import torch
from torch import nn

from torch_bridge._optimizer.roles import EXPERTS, HEAD, KERNELS, MATRICES, OTHER, Role

_HEAD = re.compile(r"(.*_)?(head|classifier|logits|unembed)")
_EXPERTS = re.compile(r"[Ee]xperts|Mo[eEA]|MOE")
_Guesses = Iterator[tuple[torch.Tensor, Role]]


def _layers_in(module: nn.Module) -> list[nn.Linear]:
    return [x for x in module.modules() if isinstance(x, nn.Linear)]


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    """The last layer of what is called a head, and any last layers whose outputs no layer takes."""
    is_known = hasattr(model, "base_model_prefix")  # whose accessors have told of most heads
    for path, module in model.named_modules():
        *above, name = path.split(".")
        # Within a numbered block, a head is one of attention.
        if _HEAD.fullmatch(name) and not any(map(str.isdigit, above)):
            is_layer = hasattr(module, "out_features")
            yield from [module] if is_layer else [] if is_known else _layers_in(module)[-1:]
    dense = _layers_in(model)
    widths = {layer.in_features for layer in dense}
    possible = {x for x in dense if x.out_features not in widths}
    possible &= set(model.children()) if is_known else possible
    layers = [x for x in model.modules() if isinstance(x, nn.Linear) or hasattr(x, "in_channels")]
    while len(layers) > 1 and layers[-1] in possible:
        yield layers.pop()


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    for parent in model.modules():
        children = dict(parent.named_children())
        has_experts = any(map(_EXPERTS.search, (*children, type(parent).__name__)))
        for name, child in children.items():
            # A gated MLP may call its wide projection "gate" too.
            is_wide = getattr(child, "out_features", 0) > getattr(child, "in_features", 0)
            is_gate = has_experts and name in ("gate", "wg", "gating") and not is_wide
            if is_gate or name.endswith("router") or type(child).__name__.endswith("Router"):
                yield child


def _not_hidden(model: nn.Module, roles: dict[torch.Tensor, Role]) -> _Guesses:
    for name, x in model.named_parameters():
        is_one_row = roles[x].kind == MATRICES and min(x.shape) == 1  # as a shared expert's gate
        if is_one_row or (roles[x].kind == EXPERTS and name.endswith(("embed", "A_log"))):
            yield x, Role(OTHER)
    for kind, modules in ((OTHER, _routers(model)), (HEAD, _heads(model))):
        params = (param for module in modules for param in module.parameters())
        yield from ((x, Role(kind)) for x in params if roles[x].kind == MATRICES)
    for module in model.modules():
        is_depthwise = 1 < getattr(module, "in_channels", 0) == getattr(module, "groups", 0)
        kernels = module.parameters() if is_depthwise else ()
        yield from ((x, Role(OTHER)) for x in kernels if roles[x].kind == KERNELS)


def _experts(module: nn.Module, roles: dict[torch.Tensor, Role]) -> _Guesses:
    stacks = [x for x in module.parameters(recurse=False) if roles[x] == Role(EXPERTS)]
    # A fused projection to the gate and the value is twice as wide as the one back.
    if len(stacks) == 2:
        up, down = sorted(stacks, key=torch.Tensor.numel, reverse=True)
        if up.shape[1:] == (down.shape[2], 2 * down.shape[1]):
            yield from ((x, Role(EXPERTS, is_transposed=True)) for x in stacks)
    # PEFT's LoRA on a stack of experts keeps all their adapters in one pair of layers.
    if hasattr(module, "lora_A") and (count := getattr(module, "num_experts", 1)) > 1:
        for name, how in {"lora_A": (0, (count, -1)), "lora_B": (1, (-1, count))}.items():
            layers = _layers_in(module.get_submodule(name))
            yield from ((layer.weight, Role(EXPERTS, unflatten=how)) for layer in layers)


def guesses(model: nn.Module, roles: dict[torch.Tensor, Role]) -> dict[torch.Tensor, Role]:
    """The parameters whose role is not the one in `roles`."""
    experts = (guess for module in model.modules() for guess in _experts(module, roles))
    return {**dict(experts), **dict(_not_hidden(model, roles))}
