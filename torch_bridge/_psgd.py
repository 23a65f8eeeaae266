"""What both PSGD optimizers share."""

from typing import Any, ClassVar

import numpy as np
import torch

from jax_opt._for_torch import psgd
from kernels_pallas.elementwise.noise import count_for_jax
from kernels_pallas.rules.momentum import MOMENTUM_RULE
from torch_bridge._state.layout import Group, State
from torch_bridge._step.matrix import MatrixOptimizer
from torch_bridge._step.settings import Algorithm


class PSGDOptimizer(MatrixOptimizer):
    _scale_free: ClassVar[bool]

    @classmethod
    def _parse(cls, group: Group) -> Algorithm:
        hyper = {name: group[name] for name in cls._setting_names if name != "weight_decay_method"}
        psgd.check_psgd_hyper(hyper, group["weight_decay_method"])
        return Algorithm(hyper, MOMENTUM_RULE, ("torch",))

    def _method(self, group: Group) -> psgd.Whitening:
        return psgd.Whitening(self._scale_free)

    def _is_due(self, hyper: dict[str, Any], count: int) -> bool:
        return not self._scale_free or bool(psgd.fit_is_due(hyper, count_for_jax(count), np))

    def _new_state(self, group: Group, param: torch.Tensor, name: str) -> State:
        state, plan = super()._new_state(group, param, name), self._plan(group, param, name)
        if self._is_ours(param):
            scale, bound = self._method(group).start(self._settings_reader.read(group).hyper)
            *factors, lipschitz = (state[buffer.torch_name] for buffer in plan.buffers())
            for factor, dense in zip(factors, plan.dense, strict=True):
                (factor.diagonal(dim1=-2, dim2=-1) if dense else factor).fill_(scale)
            lipschitz.fill_(bound)
        return state
