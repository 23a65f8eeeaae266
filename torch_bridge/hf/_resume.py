"""Completes the Trainer's loading of a model from a checkpoint.

transformers saves some models, such as Qwen3-MoE and ViT, under the names that their weights were
first published with. `from_pretrained` translates those back. The Trainer does not, so it would
resume with the optimizer's state, and with those weights as they were before any training.
"""

from pathlib import Path
from typing import Any


def _saved_names(folder: str) -> set[str]:
    import safetensors  # which comes with transformers

    files = (safetensors.safe_open(x, "pt") for x in Path(folder).glob("model*.safetensors"))
    return {name for file in files for name in file.keys()}  # noqa: SIM118


def load_from_checkpoint(trainer: Any, folder: str, *args: Any, **kwargs: Any) -> None:
    dtypes = {name: param.dtype for name, param in trainer.model.named_parameters()}
    type(trainer)._load_from_checkpoint(trainer, folder, *args, **kwargs)
    for name, param in trainer.model.named_parameters():
        if dtypes.get(name, param.dtype).itemsize < param.itemsize:
            param.data = param.data.to(dtypes[name])  # PEFT widens its adapters as it loads them
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:  # these save the model themselves
        return
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    saved = _saved_names(folder)
    if hasattr(model, "from_pretrained") and saved - model.state_dict().keys():
        weights = type(model).from_pretrained(folder, dtype="auto").state_dict()
        model.load_state_dict({k: x for k, x in weights.items() if k not in saved}, strict=False)


def fit_the_scheduler(trainer: Any, optimizer: Any) -> None:
    """A checkpoint brings its own roles, and so perhaps another number of groups than the Trainer
    built its scheduler for. That gives every group the same function."""
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    functions, count = getattr(scheduler, "lr_lambdas", []), len(optimizer.param_groups)
    if functions and len(functions) != count:
        scheduler.lr_lambdas = functions[:1] * count
