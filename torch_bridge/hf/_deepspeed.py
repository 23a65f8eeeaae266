"""What a Trainer's DeepSpeed configuration must be for its weights to stay in 16 bits."""

from typing import Any

from torch_bridge._optimizer import swaps


def check(trainer: Any, optimizer_cls: Any, settings: dict[str, Any], in_backward: bool) -> None:
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    zero = config.get("zero_optimization", {})
    if not all(
        config.get("bf16", {}).get(flag) is True for flag in ("enabled", *swaps.DEEPSPEED_FLAGS)
    ):
        raise ValueError(
            f"DeepSpeed would keep float32 master weights; pass bf16=True, and "
            f"{swaps.DEEPSPEED_CURE}"
        )
    if (
        zero.get("stage") not in (1, 2)
        or zero.get("offload_optimizer", {}).get("device", "none") != "none"
    ):
        raise ValueError(
            "under DeepSpeed, halfstep needs ZeRO stage 1 or 2 without offload_optimizer; "
            "otherwise use FSDP2"
        )
    if "optimizer" in config:
        raise ValueError(
            "DeepSpeed would build an optimizer of its own; remove 'optimizer' from its "
            "configuration"
        )
    if in_backward:
        raise ValueError(
            "DeepSpeed takes the gradients itself; leave out step_in_backward, or use FSDP2"
        )
    needs_shapes = getattr(optimizer_cls, "_needs_shapes", False)
    swaps.refuse_what_needs_shapes(settings, optimizer_cls.__name__ if needs_shapes else None)
