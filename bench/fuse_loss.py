"""One training step of SmolLM2-135M, with and without `hf.fuse_loss`."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import torch_bridge
from bench._memory import torch_peak_bytes
from bench._options import Options
from bench._table import Table
from bench._timing import Contender, race, rows, torch_device
from jax_opt.demo import _text

_MODEL = "HuggingFaceTB/SmolLM2-135M"


def _contender(pretrained: Any, ids: torch.Tensor, fuses: bool, checkpoints: bool) -> Contender:
    model = copy.deepcopy(pretrained).train()
    if fuses:
        torch_bridge.hf.fuse_loss(model)
    if checkpoints:
        model.gradient_checkpointing_enable()
    optimizer, facts = torch_bridge.SRAdamW(model.parameters(), lr=1e-5), dict[str, Any]()

    def step() -> None:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        facts.setdefault("first loss", f"{loss.item():.5f}")

    held = [*model.parameters(), *(x for each in optimizer.state.values() for x in each.values())]
    resting = sum(x.nbytes for x in held if isinstance(x, torch.Tensor))
    facts["peak MB"] = (resting + torch_peak_bytes(step)) / 1e6
    return Contender(step, facts=facts)


def run(options: Options) -> Iterator[Table]:
    text = _text.load(options.text).train[:20_000]
    if options.small:
        config = transformers.AutoConfig.for_model("gpt2", n_embd=8, n_layer=1, n_head=1)
        model: Any = transformers.AutoModelForCausalLM.from_config(config)
        tokens = text[:16].tolist()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(_MODEL)
        tokens = tokenizer.encode(text.tobytes().decode(errors="replace"))[:2048]
    ids = torch.tensor([tokens], device=torch_device())
    make = functools.partial(_contender, torch_bridge.cast_model(model).to(ids.device), ids)
    for checkpoints in (False, True):
        makers: Any = {
            name: functools.partial(make, fuses, checkpoints)
            for name, fuses in [("all the logits", False), ("halfstep fuse_loss", True)]
        }
        title = f"{_MODEL} in bf16, {ids.numel()} tokens{', checkpointed' * checkpoints}"
        yield Table(title, rows(race(makers, rounds=2), "all the logits"))
