"""The moments that a group's settings give a parameter: plain, coded or factored."""

import torch

from torch_bridge._state import factoring, recoding
from torch_bridge._state.layout import Layout, State, plain_layout, rule_layout
from torch_bridge._state.settings import Settings


def layout_of(settings: Settings, param: torch.Tensor, name: str) -> Layout:
    rule, on_host = settings.rule_for(param), settings.offload
    factors = matrices.buffers() if (matrices := settings.matrices(param)) else ()
    moments = rule_layout(rule, param, name, settings.options, on_host)
    return moments | plain_layout(factors, param, None, on_host)


def in_layout(
    settings: Settings, name: str, state: State, wanted: Layout, param: torch.Tensor
) -> State:
    """The same state, with its moments in the form that `wanted` has."""
    state = factoring.in_layout(name, settings.rule, state, wanted, param)
    return recoding.in_layout(name, settings.rule_for(param), state, wanted, param)
