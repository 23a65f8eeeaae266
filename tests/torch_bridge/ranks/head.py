"""Four ranks, which take the losses of a sharded head."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from tests.loss_cases import EVERY_OPTION
from torch_bridge import _token_losses, losses
from torch_bridge._distributed.dtensor import whole

ALL, ROWS, COLUMNS = Replicate(), Shard(0), Shard(1)


def inputs(classes):
    torch.manual_seed(0)
    floats = [torch.randn(shape) for shape in [(4, 5, 8), (classes, 8), (classes,)]]
    return *floats, torch.randint(classes, (4, 5)).index_fill(1, torch.tensor(1), -100)


def loss_and_grads(hidden, weight, bias, labels):
    floats = [x.detach().requires_grad_() for x in (hidden, weight, bias)]
    loss = losses.linear_cross_entropy(*floats[:2], labels, bias=floats[2], **EVERY_OPTION)
    loss.backward()
    return [loss, *(whole(x.grad) for x in floats)]


@pytest.fixture(scope="module")
def meshes(mesh):
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    return {"line": mesh, "square": square}


@pytest.mark.parametrize(
    ("kind", "classes", "tokens", "head", "rows_on_rank_0"),
    [
        ("line", 1101, [ALL], [ROWS], 276),
        ("line", 5, [ALL], [ROWS], 2),  # the last rank has no class
        ("line", 1101, [COLUMNS], [ROWS], 276),
        ("line", 1101, [COLUMNS], None, 1101),
        ("line", 1101, [Shard(2)], [COLUMNS], 1101),
        ("line", 1101, None, [ROWS], 1101),
        ("square", 1101, [ROWS, ALL], [ALL, ROWS], 551),
        ("square", 1101, [ROWS, ALL], [ROWS, ROWS], 276),
    ],
    ids=str,
)
def test_one_batch_for_the_mesh(meshes, kind, classes, tokens, head, rows_on_rank_0):
    """None stands for a plain tensor."""
    mesh, plain = meshes[kind], inputs(classes)
    of_bias = head and [x if x == ROWS else ALL for x in head]
    of_labels = tokens and [ALL if x == Shard(2) else x for x in tokens]
    pairs = zip(plain, (tokens, head, of_bias, of_labels), strict=True)
    placed = [x if to is None else distribute_tensor(x, mesh, to) for x, to in pairs]
    with mock.patch.object(_token_losses, "spans", wraps=_token_losses.spans) as spans:
        got = loss_and_grads(*placed)
    assert dist.get_rank() or {len(call.args[1]) for call in spans.mock_calls} == {rows_on_rank_0}
    torch.testing.assert_close(got, loss_and_grads(*plain))


@pytest.mark.parametrize("kind", ["line", "square"])
def test_fsdp2(meshes, kind):
    """Each rank has its own tokens, and the head's weight is used outside its forward."""
    hidden, weight, bias, labels = inputs(1101)
    head = torch.nn.Linear(8, 1101)
    head.load_state_dict({"weight": weight, "bias": bias})
    fully_shard(head, mesh=meshes[kind])
    own = hidden[dist.get_rank()], head.weight, labels[dist.get_rank()]
    losses.linear_cross_entropy(*own, bias=head.bias, **EVERY_OPTION).backward()
    assert head.weight.grad.placements == head.weight.placements
    got = [whole(x.grad) for x in head.parameters()]
    torch.testing.assert_close(got, loss_and_grads(hidden, weight, bias, labels)[2:])


@pytest.mark.parametrize("teachers", [[ALL, ROWS], [ROWS, COLUMNS], None], ids=str)
@pytest.mark.parametrize("reverse", [False, True])
def test_entropy_and_divergence(meshes, teachers, reverse):
    def results(hidden, weight, bias, labels, *teacher):
        floats = [x.detach().requires_grad_() for x in (hidden, weight, bias)]
        _, entropy = losses.linear_token_log_probs(
            *floats[:2], labels, bias=floats[2], entropy=True
        )
        divergence = losses.linear_token_kl(*floats[:2], *teacher, reverse=reverse)
        (entropy + divergence).mean().backward()
        return [entropy, divergence, *(whole(x.grad) for x in floats)]

    plain = *inputs(1101), torch.randn(4, 5, 12), torch.randn(1101, 12)
    placements = [ROWS, ALL], [ALL, ROWS], [ALL, ROWS], None, [ROWS, ALL], teachers
    pairs = zip(plain, placements, strict=True)
    placed = [x if to is None else distribute_tensor(x, meshes["square"], to) for x, to in pairs]
    torch.testing.assert_close(results(*placed), results(*plain))
