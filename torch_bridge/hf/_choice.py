"""Which optimizer a Trainer is to have, from `configure`'s arguments and the training arguments."""

import ast
import contextlib
import inspect
import re
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_bridge._adam import SRAdamW
from torch_bridge._lion import SRLion
from torch_bridge._optimizer import role_groups
from torch_bridge._optimizer.base import HalfstepOptimizer
from torch_bridge._psgd_presets import PSGDKron
from torch_bridge._sgd import SRSGD
from torch_bridge._state.settings import SHARED_OPTIONS
from torch_bridge.hf._backward import uses_ddp

_COUNTERPARTS = {"adamw": SRAdamW, "lion": SRLion, "sgd": SRSGD}
_ONLY_OURS = {*SHARED_OPTIONS, "grad_dtype", "error_feedback", "factored", "offload", "overrides"}
# The Trainer's names for one algorithm differ in who implements it, and in the bits of its state.
_OPTIM = re.compile(
    r"(?:paged_)?([a-z]+)(?:_(?:torch|bnb|apex|anyprecision|xla|npu|fused|\d+bit))*"
)


def _replicas(trainer: Any) -> Any:
    """The group of all ranks, if the Trainer will give them the same gradients through DDP."""
    ignores = getattr(trainer.model, "_ddp_params_and_buffers_to_ignore", None)
    return torch.distributed.group.WORLD if uses_ddp(trainer) and not ignores else None


def _optim_args(text: str | None) -> dict[str, Any]:
    """The Trainer's "name=value, name=value". A value that is no Python literal stays text."""
    options: dict[str, Any] = {}
    for pair in re.split(r",\s*(?=\w+\s*=)", text) if text else ():
        name, equals, value = map(str.strip, pair.partition("="))
        if not equals:
            raise ValueError(f"optim_args must look like 'amsgrad=True, eps=1e-6', got {text!r}")
        options[name] = {"true": True, "false": False}.get(value, value)
        with contextlib.suppress(ValueError, SyntaxError):
            options[name] = ast.literal_eval(value)
    return options


def _name_of_optim(args: Any) -> str:
    return str(getattr(args.optim, "value", args.optim))


def _defaults_of(optimizer_cls: type) -> dict[str, Any]:
    """Each argument that the class takes, with its default."""
    defaults: dict[str, Any] = {}
    for cls in optimizer_cls.__mro__:  # a subclass may pass its arguments on
        parameters = inspect.signature(cls).parameters
        defaults = {name: each.default for name, each in parameters.items()} | defaults
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            break
    return defaults


class Choice(NamedTuple):
    """What `configure` was given. The training arguments are read when the Trainer would."""

    optimizer_cls: type[torch.optim.Optimizer]
    options: dict[str, Any]
    is_trainers_own: bool = False  # if so, `options` has all that the Trainer would give it

    @classmethod
    def of(cls, trainer: Any, optimizer_cls: Any, options: dict[str, Any]) -> "Choice":
        """Without a class, it is the one that the Trainer was told to use, or its counterpart."""
        is_repeated = "create_optimizer" in vars(trainer)
        if trainer.optimizer_cls_and_kwargs and not is_repeated:
            theirs, kwargs = trainer.optimizer_cls_and_kwargs
            if optimizer_cls not in (None, theirs):
                raise ValueError(
                    f"the Trainer's optimizer_cls_and_kwargs names {theirs.__name__}, which would "
                    "be replaced; leave it out, and give the class and its options to configure"
                )
            optimizer_cls, options = theirs, kwargs | options
        if optimizer_cls is None:
            known = _OPTIM.fullmatch(optim := _name_of_optim(trainer.args))
            if not (optimizer_cls := _COUNTERPARTS.get(known[1] if known else "")):
                theirs, kwargs = trainer.get_optimizer_cls_and_kwargs(trainer.args, trainer.model)
                is_plain = kwargs.keys().isdisjoint({"params", "model", "optimizer_dict"})
                if not (is_plain and issubclass(theirs, torch.optim.Optimizer)):
                    raise ValueError(
                        f"optim={optim!r} makes groups of its own; build that optimizer yourself, "
                        "and give with_stochastic_rounding of it to the Trainer as `optimizers`"
                    )
                return cls(theirs, kwargs | options, True)
        if not (
            isinstance(optimizer_cls, type) and issubclass(optimizer_cls, torch.optim.Optimizer)
        ):
            raise TypeError(
                "optimizer_cls must be an optimizer's class, such as torch_bridge.SRAdamW, got "
                f"{optimizer_cls!r}"
            )
        return cls(optimizer_cls, options)

    def max_grad_norm(self, args: Any) -> float | None:
        limit = args.max_grad_norm or 0
        return self.given(args).get("max_grad_norm", limit if limit > 0 else None)

    def given(self, args: Any) -> dict[str, Any]:
        return ({} if self.is_trainers_own else _optim_args(args.optim_args)) | self.options

    def sorting(self, trainer: Any) -> contextlib.AbstractContextManager[None]:
        """The context in which Muon or PSGD splits the Trainer's groups by role. PSGD needs roles
        only for `stacked`."""
        given = self.given(trainer.args).keys() & {"stacked", "overrides"}
        is_told = issubclass(self.optimizer_cls, PSGDKron) and given == {"stacked"}
        return role_groups.read_from(None if is_told else trainer.model)

    def settings(self, trainer: Any) -> dict[str, Any]:
        args = trainer.args
        betas, eps = (args.adam_beta1, args.adam_beta2), args.adam_epsilon
        defaults = _defaults_of(self.optimizer_cls)
        offered = {
            "lr": args.learning_rate,
            # Without these, transformers' Adafactor would choose a rate of its own.
            "relative_step": False,
            "scale_parameter": False,
        }
        # Some optimizers give these names to other things, such as Adafactor's two epsilons.
        if np.shape(defaults.get("betas", 0)) == (2,):
            offered["betas"] = betas
        if np.shape(defaults.get("eps", 0)) == ():
            offered["eps"] = eps
        if issubclass(self.optimizer_cls, HalfstepOptimizer):
            offered |= {
                "betas": betas,
                "adam_betas": betas,
                "adam_eps": eps,
                "adjust_lr_fn": "match_rms_adamw",  # so that Muon can take AdamW's rate
                "max_grad_norm": None if trainer.is_deepspeed_enabled else self.max_grad_norm(args),
                "process_group": _replicas(trainer),
            }
            if re.search(r"_[48]bit", _name_of_optim(args)):
                offered["state_dtype"] = "int8"
        elif ours := self.given(args).keys() & _ONLY_OURS - defaults.keys():
            raise TypeError(
                f"{', '.join(sorted(ours))} is for halfstep's own optimizers, and "
                f"{self.optimizer_cls.__name__} is not one; leave it out, or use SRAdamW, which "
                "with factored=True is about as small as Adafactor"
            )
        taken = {k: x for k, x in offered.items() if k in defaults and not self.is_trainers_own}
        return taken | self.given(args)
