"""A parameter group's settings. They may change at any step, and are checked only when they do."""

import dataclasses
import math
import numbers
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from jax_opt._for_torch import arguments
from kernels_pallas.formats import weights
from kernels_pallas.formats.coded import Format
from kernels_pallas.rules.factored import Matrices, factored
from torch_bridge._routes.devices import is_capturing
from torch_bridge._routes.packing import is_quantized
from torch_bridge._state.layout import (
    WEIGHT_ERROR,
    BufferLayout,
    Group,
    Layout,
    format_for,
    plain_layout,
    rule_layout,
)
from torch_bridge._tensors import dtype_name

FOR_ALL_GROUPS = ("max_grad_norm", "skip_nonfinite")
SHARED_OPTIONS = ("state_dtype", "seed", "backend", *FOR_ALL_GROUPS)

OMITTED_AT_DEFAULT: Group = {
    "factored": False,
    "error_feedback": None,
    "stacked": None,
    "split": None,
    "adam_lr": None,
    "adam_betas": (0.9, 0.95),
    "adam_eps": 1e-8,
}
"""A group has these settings only when they differ from these values. torch.distributed.checkpoint
demands that a checkpoint have every key of the group that it is loaded into, and older ones lack
these."""

_FLOATS = {float}
_MOST_REMEMBERED = 4096


def plain(value: Any) -> Any:
    """A setting as Python's own numbers and tuples. torch allows tensors, and configuration
    libraries bring NumPy numbers and sequences of their own."""
    if isinstance(value, torch.Tensor) and value.is_cuda and is_capturing():
        raise RuntimeError("in a CUDA graph only lr may be a tensor on the GPU; pass numbers")
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.item() if math.prod(value.shape) == 1 else value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return tuple(map(plain, value))
    if isinstance(value, numbers.Real) and not isinstance(value, int):
        return float(value)
    return dtype_name(value)


def setting(group: Group, name: str) -> Any:
    """The plain value of a setting that the group may lack."""
    return plain(group.get(name, OMITTED_AT_DEFAULT.get(name)))


def for_checkpoint(value: Any, is_setting: bool) -> Any:
    """A group's value in a form that `weights_only=True` loads. Of what others have put in the
    group, only NumPy numbers change, which a scheduler may leave there."""
    if type(value) in (list, tuple):
        return type(value)(for_checkpoint(each, is_setting) for each in value)
    converts = isinstance(value, np.generic) or (is_setting and not torch.is_tensor(value))
    return plain(value) if converts else value


class Rates(NamedTuple):
    """Each group's learning rate."""

    numbers: list[float]
    on_device: Sequence[torch.Tensor | None] = ()  # where one of these is given, the number is 0


def learning_rates(rates: list[Any], devices: Collection[torch.device]) -> Rates:
    """A tensor on one of `devices` is not read, which would make the host wait."""
    if _FLOATS.issuperset(map(type, rates)) and math.isfinite(sum(rates)):
        return Rates(rates)
    tensors: list[torch.Tensor | None] = []
    if devices:
        for i, rate in enumerate(rates):
            stays = torch.is_tensor(rate) and rate.device in devices and rate.numel() == 1
            tensors.append(rate.detach().float() if stays else None)
            rates[i] = 0.0 if stays else rate
    try:
        numbers = list(map(float, rates))
        if math.isfinite(sum(numbers)):
            return Rates(numbers, tensors)
    except (TypeError, ValueError, RuntimeError):
        pass
    for rate in rates:  # a scheduler may end a rounding error below zero
        arguments.check_number("lr", plain(rate), signed=True)
    raise ValueError("lr must be finite in every group")


def constructor_arguments(constructor_locals: dict[str, Any]) -> Group:
    """A constructor's arguments, as the defaults of its groups."""
    return {k: v for k, v in constructor_locals.items() if k not in ("self", "params", "__class__")}


class Settings:
    """All of a group's settings but its rate, checked."""

    def __init__(
        self,
        group: Group,
        hyper: dict[str, Any],
        rule: Any = None,
        more_backends: tuple[str, ...] = (),
        method: Any = None,
    ) -> None:
        """`hyper` has the optimizer's own numbers, under their names in `jax_opt`. With a `method`,
        the rule is that of its momentum. `more_backends` are those that JAX does not have."""
        arguments.check_backend(backend := group["backend"], more_backends)
        for_jax = {**group, "backend": "auto" if backend in more_backends else backend}
        self.options = arguments.SharedOptions(
            **{name: for_jax[name] for name in SHARED_OPTIONS},
            error_feedback=group["error_feedback"],
        )
        self.decay_method = group.get("weight_decay_method", "decoupled")
        if method and self.decay_method != "l2":  # the momentum's pass then reads no weight
            rule = dataclasses.replace(rule, decay="decoupled")
        if rule:
            self.options.check_format(rule)
            if not (method and method.leaves_some_to_adamw):
                self.options.check_feedback(rule, hyper)
        self.hyper, self.rule, self.method, self.backend = hyper, rule, method, backend
        self.numbers = [hyper[x] for x in ("weight_decay", *rule.hyperparameters)] if rule else []
        self.seed = tuple(map(int, arguments.seed_words(self.options.seed)))
        self.sign = -1 if group["maximize"] else 1
        self.offload, self.factored = bool(group.get("offload")), bool(group.get("factored"))
        self.capturable = bool(group.get("capturable"))
        flags: Any = self.offload, self.factored, self.capturable, self.options.error_feedback
        # Those on which a plan depends.
        flags += (rule and rule.why_no_feedback(hyper),)
        self.structure = rule, method, self.decay_method, self.options.state_dtype, backend, flags

    def matrices(self, param: torch.Tensor) -> Matrices | None:
        """None unless the parameter's second moment is factored."""
        return Matrices.of(tuple(param.shape)) if self.factored else None

    def rule_for(self, param: torch.Tensor) -> Any:
        return factored(self.rule) if self.matrices(param) else self.rule

    def format_for(self, param: torch.Tensor) -> Format | None:
        return format_for(self.options, self.rule_for(param).buffers, param)

    def feedback_for(self, param: torch.Tensor) -> str | None:
        """Where this parameter's rounding errors wait."""
        if is_quantized(param):
            return "momentum"
        setting = self.options.error_feedback if param.itemsize == 2 else None
        return None if self.method and setting == "momentum" else setting

    def layout(self, param: torch.Tensor, name: str) -> Layout:
        """That of a parameter's moments: plain, coded or factored."""
        if is_quantized(param) and (obstacle := self.rule.why_no_feedback(self.hyper)):
            raise weights.refusal(name, obstacle)
        factors = matrices.buffers() if (matrices := self.matrices(param)) else ()
        moments = rule_layout(self.rule_for(param), param, name, self.options, self.offload)
        if self.feedback_for(param) == "int8":
            byte = BufferLayout(tuple(param.shape), torch.uint8, True, self.offload, is_coded=True)
            moments |= {WEIGHT_ERROR: byte}
        return moments | plain_layout(factors, param, None, self.offload)


class SettingsReader:
    def __init__(self, names: Sequence[str], parse: Callable[[Group], Settings]) -> None:
        """`parse` gets the plain values of `names`, and of those that all optimizers have."""
        always = [x for x in (*SHARED_OPTIONS, "maximize", *names) if x not in OMITTED_AT_DEFAULT]
        self._optional = [x for x in ("error_feedback", *names) if x in OMITTED_AT_DEFAULT]
        self._defaults = [OMITTED_AT_DEFAULT[name] for name in self._optional]
        self._names = (*always, *self._optional)
        self._values, self._parse = operator.itemgetter(*always), parse
        self._known: dict[tuple[Any, ...], Settings] = {}

    def read(self, group: Group) -> Settings:
        values = (*self._values(group), *map(group.get, self._optional, self._defaults))
        try:
            return self._known[values]
        except (KeyError, TypeError):  # only plain values are kept, as they cannot change in place
            values = tuple(map(plain, values))
        try:
            return self._known[values]
        except (KeyError, TypeError):
            settings = self._parse(dict(zip(self._names, values, strict=True)))
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        self._known[values] = settings
        return settings

    def read_all(self, groups: Sequence[Group]) -> list[Settings]:
        settings = list(map(self.read, groups))
        if len(settings) > 1 and len(distinct := set(settings)) > 1:
            for name in FOR_ALL_GROUPS:
                if len({getattr(each.options, name) for each in distinct}) > 1:
                    raise ValueError(
                        f"{name} applies to all groups at once; give them all one value"
                    )
        return settings
