"""The optimizers that are a rule: SGD, Adam and Lion."""

from typing import Any, ClassVar

from jax_opt._for_torch import arguments
from kernels_pallas.elementwise.body import Step
from kernels_pallas.rules.rule import Rule
from torch_bridge._optimizer.base import HalfstepOptimizer
from torch_bridge._state import counterpart
from torch_bridge._state.layout import Group
from torch_bridge._state.settings import Settings, SettingsReader
from torch_bridge._tensors import jax_dtype

_BETAS = {"b1": "betas[0]", "b2": "betas[1]"}


def checked_hyper(rule: Rule, group: Group) -> dict[str, Any]:
    """The rule's hyperparameters, from a group's plain values."""
    if "betas" in group:
        if not isinstance(betas := group["betas"], tuple) or len(betas) != len(_BETAS):
            raise ValueError(f"betas must be a pair such as (0.9, 0.999), got {betas!r}")
        group = {**group, **dict(zip(_BETAS, betas, strict=True))}
    hyper = {name: group[name] for name in Step(rule).hyperparameters if name != "learning_rate"}
    arguments.check_number("weight_decay", hyper["weight_decay"])  # here it is no schedule
    arguments.check_hyper(rule, hyper, _BETAS)
    return hyper


class ElementwiseOptimizer(HalfstepOptimizer):
    """A subclass names its settings, and makes a rule of them."""

    _has_counterpart = True
    _counterpart_counts_steps: ClassVar[bool] = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in (self.defaults, *self.param_groups):  # older pickles lack them
            group.setdefault("capturable", False)
            group.setdefault("offload", False)

    @staticmethod
    def _rule(group: Group) -> Rule:
        """Makes the rule from the plain values of `_setting_names`."""
        raise NotImplementedError

    @classmethod
    def _parse(cls, group: Group) -> Settings:
        hyper = checked_hyper(rule := cls._rule(group), group)
        arguments.check_flag("offload", group["offload"])
        return Settings(group, hyper, rule, ("triton", "torch"))

    @classmethod
    def _new_reader(cls) -> SettingsReader:
        return SettingsReader((*cls._setting_names, "offload", "capturable"), cls._parse)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group and creates its state."""
        if self.param_groups and isinstance(param_group, dict):
            wanted = param_group.get("capturable", self.defaults["capturable"])
            if bool(wanted) != self._is_capturable():
                raise ValueError(
                    "capturable applies to all groups at once; give them all one value"
                )
        super().add_param_group(param_group)
        settings = self._settings_reader.read(group := self.param_groups[-1])
        dtypes = {jax_dtype(param.dtype) for param in group["params"]}
        arguments.warn_of_formats(settings.rule, settings.hyper, settings.options, dtypes)

    def torch_state_dict(self) -> dict[str, Any]:
        """A copy of the state that this optimizer's counterpart in torch.optim can load."""
        return counterpart.torch_state_dict(
            self.state_dict(), self._settings_reader, self._counterpart_counts_steps
        )
