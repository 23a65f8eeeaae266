"""Seeded sequences of ordinary events, in bfloat16 beside float32.

Faults hide between two ordinary things in a row. The steps are far below one ulp, so whatever loses
an update, or its stochastic rounding, shows in the mean movement.
"""

import contextlib
import functools
import io
import random
import signal

import pytest
import torch
from torch import nn

import torch_bridge as ours

RATE, STEPS = 1e-3, 3  # after each event
LARGE_EPS = {"eps": 0.1}  # so that the gradients' size shows too
ADAMW = functools.partial(torch.optim.AdamW, **LARGE_EPS)


def wrapped(params, lr):
    return ours.with_stochastic_rounding(ADAMW(params, lr))


def adamw(**options):
    return functools.partial(ours.SRAdamW, **LARGE_EPS, **options)


# Ours, and its counterpart. Where torch has none, that is the same optimizer in float32.
OPTIMIZERS = {
    "sgd": [functools.partial(x, momentum=0.5) for x in (ours.SRSGD, torch.optim.SGD)],
    "adam": [functools.partial(x, amsgrad=True) for x in (ours.SRAdam, torch.optim.Adam)],
    "adamw": [adamw(), ADAMW],
    "int8": [adamw(state_dtype="int8", grad_dtype="int8"), ADAMW],
    "factored": [adamw(factored=True), ADAMW],
    "offload": [adamw(offload=True), ADAMW],
    "in backward": [adamw(grad_dtype="int8"), ADAMW],
    "wrapped": [wrapped, ADAMW],
    "wrapped in backward": [wrapped, ADAMW],
    "lion": [ours.SRLion] * 2,
    "muon": [functools.partial(ours.SRMuon, adjust_lr_fn="match_rms_adamw")] * 2,
    "kron": [ours.PSGDKron] * 2,
}
EVENTS = [
    "freeze",
    "unfreeze",
    "add_a_group",
    "rebuild",
    "save_and_load",
    "accumulate",
    "clip",
    "skip_a_parameter",
    "interrupt",
]


class Run:
    def __init__(self, make, dtype, in_backward):
        self.make, self.in_backward = make, in_backward
        self.params = [nn.Parameter(torch.full((64, 128), 1.5, dtype=dtype)) for _ in range(3)]
        self.params[1].requires_grad_(False)
        self.groups, self.noise = [[0, 1]], torch.Generator().manual_seed(0)
        self.slopes = torch.randn(3, 64, 128, generator=self.noise).sign()
        self.rebuild(0)

    def freeze(self, which):
        self.params[which].requires_grad_(False)

    def unfreeze(self, which):
        self.params[which].requires_grad_()

    def add_a_group(self, _):
        if len(self.groups) == 1:
            self.groups.append([2])
            self.params[2].grad = None
            self.optimizer.add_param_group({"params": self.params[2:]})

    def rebuild(self, _):
        groups = [{"params": [self.params[i] for i in group]} for group in self.groups]
        self.optimizer = self.make(groups, RATE)
        self.handle = ours.step_in_backward(self.optimizer) if self.in_backward else None

    def save_and_load(self, which):
        torch.save(self.optimizer.state_dict(), file := io.BytesIO())
        self.rebuild(which)
        self.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    def backward(self, but=None, share=1.0):
        noise = torch.randn(self.slopes.shape, generator=self.noise)
        grads = share * 0.1 * self.slopes * (1 + 0.3 * noise)
        used = [i for group in self.groups for i in group if i != but]
        if terms := [
            (self.params[i] * grads[i]).sum() for i in used if self.params[i].requires_grad
        ]:
            sum(terms).backward()

    def finish(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def accumulate(self, which):
        count = [2, 5, 40][which]
        with self.handle.accumulating() if self.handle else contextlib.nullcontext():
            for _ in range(count - 1):
                self.backward(share=1 / count)
        self.backward(share=1 / count)
        self.finish()

    def clip(self, _):
        self.backward()
        nn.utils.clip_grad_norm_(self.params, 3.0)
        self.finish()

    def skip_a_parameter(self, which):
        self.backward(but=which)
        self.finish()

    def interrupt(self, _):
        """Ctrl-C comes as the step ends, and the loop goes on with another batch."""
        self.backward()
        hook = self.optimizer.register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGINT))
        with hook, pytest.raises(KeyboardInterrupt):
            self.optimizer.step()
        self.optimizer.zero_grad()

    def movement(self):
        return (
            ((1.5 - torch.stack(self.params).detach().float()) * self.slopes).mean((1, 2)).tolist()
        )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_movement_is_float32s(name, seed):
    draw, in_backward = random.Random(f"{name} {seed}"), "backward" in name
    # Stepping in backward refuses to clip.
    events = [x for x in EVENTS if not (in_backward and x == "clip")] * 2
    draw.shuffle(events)
    with torch.device("cpu"):
        runs = [
            Run(OPTIMIZERS[name][0], torch.bfloat16, in_backward),
            Run(OPTIMIZERS[name][1], torch.float32, False),
        ]
        for event, which in [(x, draw.randrange(3)) for x in events]:
            for run in runs:
                getattr(run, event)(which)
                for _ in range(STEPS):
                    run.skip_a_parameter(None)
    assert max(runs[1].movement()) > 0
    assert runs[0].movement() == pytest.approx(runs[1].movement(), rel=0.02, abs=3e-4), events
