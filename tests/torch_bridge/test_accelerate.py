"""Accelerate builds FSDP2 around an optimizer that already exists, and swaps its parameters."""

import pytest

from tests.helpers import run_python

PROGRAM = """
import gc, weakref, torch, torch_bridge
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
accelerator = Accelerator(cpu=True)
# Accelerate chooses FSDP only where there is an accelerator, though it runs on a CPU.
accelerator.state.distributed_type = DistributedType.FSDP
accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2)

model = torch.nn.Sequential(torch.nn.Linear(4, 6, dtype=torch.bfloat16))
optimizer = torch_bridge.SRAdamW(model.parameters(), lr=0.1)
whole = [weakref.ref(x) for p in model.parameters() for x in (p, optimizer.state[p]["exp_avg"])]
model, optimizer = accelerator.prepare(model, optimizer)
gc.collect()
assert [ref() for ref in whole] == [None] * 4
assert get_optimizer_state_dict(model, optimizer.optimizer)["state"]["0.weight"]["step"] == 0

accelerator.backward(model(torch.ones(2, 4, dtype=torch.bfloat16)).sum())
optimizer.step()
states = optimizer.state_dict()["state"].values()
print([(state["step"], type(state["exp_avg"]).__name__) for state in states], len(optimizer.state))
"""


@pytest.mark.slow
def test_fsdp2_saves_and_keeps_nothing_unsharded():
    pytest.importorskip("accelerate")
    output = run_python("-c", PROGRAM, GLOO_SOCKET_IFNAME="lo").stdout
    assert output.endswith("[(1, 'DTensor'), (1, 'DTensor')] 2\n")
