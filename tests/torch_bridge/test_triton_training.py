"""The main job, on the compiled kernels: a transformer learns English with int8 state."""

import torch
from torch import nn

import torch_bridge
from tests.helpers import ROOT
from tests.torch_bridge.graphs import Recorder
from tests.torch_bridge.helpers import CPU, assert_same_tensors

WIDTH, LENGTH, STEPS = 64, 32, 10


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 128, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, ids):
        hidden = self.tokens(ids) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, dtype=hidden.dtype)
        return self.head(self.layer(hidden, mask, is_causal=True))


def trained(backend):
    torch.manual_seed(0)
    text = torch.tensor(list(" ".join((ROOT / "LICENSE").read_text().split()).encode()))
    batches = text.unfold(0, LENGTH + 1, LENGTH)[: 16 * STEPS].view(16, STEPS, -1).unbind(1)
    model, losses = torch_bridge.cast_model(Transformer()), []
    optimizer = torch_bridge.SRAdamW(
        model.parameters(), 1e-2, state_dtype="int8", max_grad_norm=1.0, backend=backend
    )
    for batch in batches:
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).float().mT, batch[:, 1:])
        loss.backward()
        with Recorder().recording() as recorder:
            optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return list(model.parameters()), losses, recorder.launches


def test_a_transformer_trains_on_text(card):
    weights, losses, launches = trained("triton")
    assert losses[0] > 4.5
    assert losses[-1] < 3.2
    # The matrices have int8 moments, and the vectors bfloat16.
    assert launches == ["halfstep_squares", "halfstep_kernel", "halfstep_kernel"]
    if card == CPU:
        assert_same_tensors(weights, trained("cpu")[0])
