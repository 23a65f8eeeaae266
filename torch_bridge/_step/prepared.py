"""What an optimizer's base class knows of a step, whichever kind it is."""

from collections.abc import Collection
from typing import Any, Protocol

import torch

from kernels_pallas.elementwise.verdict import Verdict
from torch_bridge._routes.route import Tensors
from torch_bridge._state.settings import Rates
from torch_bridge._step.norm import Norm


class PreparedStep(Protocol):
    """A step whose every input has been checked, and that has written nothing yet."""

    params: list[torch.Tensor]  # those with gradients
    meshes: list[Any]  # of all the optimizer's parameters
    devices: Collection[torch.device]  # where every launch can read a rate or a verdict
    counts_on_device: bool

    def norm(self) -> Norm: ...

    def gradients(self) -> Tensors:
        """Addressable, at the rows that the norm expects."""

    def run(self, rates: Rates, verdict: Verdict) -> None:
        """Steps and counts. If it raises, each parameter's count agrees with its weights."""
