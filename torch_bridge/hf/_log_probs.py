"""Each token's log-probability under a causal language model, without its logits."""

import functools
import inspect
import re
from typing import Any

import jax
import torch

from jax_opt._for_torch import arguments
from torch_bridge.hf._head import Scoring
from torch_bridge.hf._takeover import language_model_in, replaced, run_fused

_DECIDED_HERE = ("labels", "shift_labels", "logits_to_keep", "ignore_index")
# With one of these, the caller has placed the tokens.
_PLACING = ("position_ids", "past_key_values", "cache")
# These are not by token, whatever their shape happens to be.
_OF_OTHER_INPUTS = re.compile(r"^(pixel|encoder|aspect|input_features|feature)|(_thw|_sizes)$")


def _check_temperature(temperature: Any, rows: int) -> float | torch.Tensor:
    if not torch.is_tensor(temperature):
        arguments.check_number("temperature", temperature, positive=True)
        return float(temperature)
    if temperature.shape not in ((), (rows,), (rows, 1)) or temperature.requires_grad:
        raise ValueError(
            f"temperature has shape {tuple(temperature.shape)}; give a number, or one for each of "
            f"the {rows} rows, with no gradient"
        )
    # NaN, because raising would make the host wait for the GPU.
    return temperature.float().where(temperature > 0, torch.nan)


def _rolled(x: torch.Tensor, by: torch.Tensor) -> torch.Tensor:
    """Each row, moved to the left by its own number of places."""
    places = (torch.arange(x.shape[1], device=x.device) + by.to(x.device)[:, None]) % x.shape[1]
    return x[torch.arange(len(x), device=x.device)[:, None], places]


def _takes_labels(model: torch.nn.Module) -> bool:
    """DDP and `torch.compile` pass on whatever they are given."""
    if inner := dict(model.named_children()).keys() & {"module", "_orig_mod"}:
        return _takes_labels(model.get_submodule(inner.pop()))
    taken = inspect.signature(model.forward).parameters
    return "labels" in taken or any(x.kind is x.VAR_KEYWORD for x in taken.values())


def token_log_probs(
    model: torch.nn.Module,
    input_ids: torch.Tensor,
    *,
    mask: torch.Tensor | None = None,
    temperature: float | torch.Tensor = 1.0,
    entropy: bool = False,
    **inputs: Any,
) -> Any:
    """The float32 log-probability of each id after the first, of shape (batch, length - 1).

    The model's own forward pass runs, so its caps, scales and adapters count, and DDP and FSDP2
    see an ordinary call. No logits are made. A row that is padded on the left scores as it would
    unpadded.

    Args:
      model: a causal language model of transformers, in any wrappers.
      input_ids: of shape (batch, length).
      mask: of the same shape. It marks the tokens to score, and the rest give 0. By default, all.
      temperature: divides the model's logits. It may be a tensor with a number for each row.
      entropy: whether to return the log-probabilities and, likewise, each position's entropy.
      **inputs: further arguments of the model, such as `attention_mask`. With `inputs_embeds`,
        the ids serve only as the labels.
    """
    if (inner := language_model_in(model)).config.is_encoder_decoder:
        raise TypeError("model must be a causal language model, and this is an encoder-decoder")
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
    how = Scoring(_check_temperature(temperature, len(input_ids)), bool(entropy))
    if (embeds := inputs.get("inputs_embeds")) is None:
        inputs["input_ids"] = input_ids
    elif embeds.shape[:2] != input_ids.shape:
        raise ValueError(
            f"inputs_embeds has shape {tuple(embeds.shape)}; give input_ids an id for each of its "
            "positions, and leave out with mask those that are not to be scored"
        )
    # Models count positions in many ways, and all are right for a row that starts at once. So its
    # padding goes to the end, where no token can see it.
    attended, pads = inputs.get("attention_mask"), None
    is_placed = any(inputs.get(name) is not None for name in _PLACING)
    if attended is not None and attended.shape == input_ids.shape and not is_placed:
        is_pad = attended.cumsum(1) == 0
        labels = _rolled(labels.masked_fill(is_pad.to(labels.device), -100), pads := is_pad.sum(1))
        for name, x in inputs.items():
            is_by_token = torch.is_tensor(x) and x.shape[:2] == input_ids.shape
            if is_by_token and not _OF_OTHER_INPUTS.search(name):
                inputs[name] = _rolled(x, pads)
    forward, outputs = inner.forward, []

    # The labels are read here, since prompt tuning lengthens them on their way to the model.
    def scoring(*args: Any, **kwargs: Any) -> Any:
        kwargs = {"labels": labels, "use_cache": False, **kwargs, "return_dict": True}
        outputs.append(run_fused(inner, functools.partial(forward, *args, **kwargs), kwargs, how))
        return outputs[-1]

    with replaced(inner, "forward", scoring):
        output = model(**inputs, **({"labels": labels} if _takes_labels(model) else {}))
    # DDP's copy of the result is preferred, since it must see the backward pass.
    own, returned = (
        outputs[-1]["loss"],
        list(output.values()) if isinstance(output, dict) else output,
    )
    copies = (x for x in jax.tree.leaves(returned) if torch.is_tensor(x) and x.shape == own.shape)
    found = next(copies, own)[..., -input_ids.shape[1] :]
    losses, *entropies = ((x if pads is None else _rolled(x, -pads))[:, :-1] for x in found)
    return (-losses, *entropies) if entropy else -losses
