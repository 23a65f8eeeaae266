"""Each token's log-probability under a causal language model, without its logits."""

import functools
from typing import Any

import torch

from jax_opt._for_torch import arguments
from torch_bridge.hf._takeover import causal_lm_in, replaced, run_fused

_DECIDED_HERE = ("labels", "shift_labels", "logits_to_keep", "ignore_index")


def token_log_probs(
    model: torch.nn.Module,
    input_ids: torch.Tensor,
    *,
    mask: torch.Tensor | None = None,
    temperature: float = 1.0,
    **inputs: Any,
) -> torch.Tensor:
    """The float32 log-probability of each id after the first, of shape (batch, length - 1).

    The model's own forward pass runs, so its caps, scales and adapters count, and DDP and FSDP2
    see an ordinary call. No logits are made.

    Args:
      model: a causal language model of transformers, in any wrappers.
      input_ids: of shape (batch, length).
      mask: of the same shape. It marks the tokens to score, and the rest give 0. By default, all.
      temperature: divides the model's logits.
      **inputs: further arguments of the model, such as `attention_mask`.
    """
    inner = causal_lm_in(model)
    arguments.check_number("temperature", temperature, positive=True)
    if not torch.is_tensor(input_ids) or input_ids.ndim != 2 or input_ids.is_floating_point():
        found = getattr(input_ids, "shape", type(input_ids).__name__)
        raise ValueError(
            f"input_ids must be an integer tensor of shape (batch, length), got {found}"
        )
    if mask is not None and mask.shape != input_ids.shape:
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; give it the shape of input_ids, "
            f"{tuple(input_ids.shape)}, with a 1 for each token to score"
        )
    if given := [name for name in _DECIDED_HERE if name in inputs]:
        raise TypeError(f"leave {given[0]} out, and choose the tokens to score with mask")
    labels = input_ids.long() if mask is None else input_ids.long().masked_fill(mask == 0, -100)
    forward = inner.forward

    # The labels are read here, since prompt tuning lengthens them on their way to the model.
    def scoring(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(forward, *args, **kwargs)
        return run_fused(inner, call, kwargs, float(temperature))

    with replaced(inner, "forward", scoring):
        inputs = {"use_cache": False, **inputs, "return_dict": True}
        output = model(input_ids=input_ids, labels=labels, **inputs)
    return output["loss"][:, -input_ids.shape[1] : -1]
