"""Quantized weights under DDP and FSDP2. Each rank has the same batch, so the mean is exact."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_bridge
from tests.torch_bridge.helpers import assert_same_tensors
from torch_bridge import SRAdamW, quantize_weights
from torch_bridge._distributed import dtensor
from torch_bridge._routes.packing import is_quantized


class Model(torch.nn.Module):
    """The second matrix has uneven shards."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            *(torch.nn.Linear(*x, dtype=torch.bfloat16) for x in ((64, 128), (128, 65), (65, 3)))
        )

    def forward(self, x):
        return self.layers(x).float().square().mean()


def sharded(mesh, **options):
    for layer in (model := quantize_weights(Model())).layers:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def fitted(model, optimizer, steps=2):
    for _ in range(steps):
        model(torch.linspace(-1, 1, 128, dtype=torch.bfloat16).view(2, 64)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert sum(map(is_quantized, model.parameters())) == 2
    return list(map(dtensor.whole, model.state_dict().values()))


@pytest.mark.parametrize("how", ["ddp", "fsdp2", "fsdp2 in backward"])
def test_it_gives_the_bits_of_one_process(mesh, how):
    whole = quantize_weights(Model())
    model = DistributedDataParallel(quantize_weights(Model())) if how == "ddp" else sharded(mesh)
    ours, theirs = (SRAdamW(x.parameters(), state_dtype="int8") for x in (model, whole))
    if "backward" in how:
        torch_bridge.step_in_backward(ours)
    assert_same_tensors(fitted(model, ours), fitted(whole, theirs))


def test_a_sharded_checkpoint_resumes_bit_for_bit(mesh, folder):
    def start():
        options = {"state_dtype": "int8", "grad_dtype": "int8", "factored": True}
        return (model := sharded(mesh)), SRAdamW(model.parameters(), max_grad_norm=1.0, **options)

    first, second, path = start(), start(), f"{folder}/quantized"
    fitted(*first)
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=path)
    dcp.load(state := dict(zip("mo", get_state_dict(*second), strict=True)), checkpoint_id=path)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_same_tensors(fitted(*second), fitted(*first))


def test_what_cannot_work_is_refused(mesh):
    with pytest.raises(ValueError, match="call quantize_weights before that"):
        quantize_weights(fully_shard(Model(), mesh=mesh))
    model = sharded(mesh, mp_policy=MixedPrecisionPolicy(torch.float32))
    with pytest.raises(ValueError, match="param_dtype"):
        model(torch.ones(64))
