"""PSGD and Muon in torch, a piece at a time."""

import copy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from jax_opt._matrix import layers
from tests.helpers import ROOT, assert_same_bits
from tests.torch_bridge.graphs import Recorder
from tests.torch_bridge.helpers import MAKERS, parameters, params_of, set_grads, snapshot, train
from torch_bridge._distributed import owners
from torch_bridge._routes import directions
from torch_bridge._routes.torch_ops import program

each_method = pytest.mark.parametrize("name", ["kron", "muon"])


def weights(name, shapes, dtype="float32", **options):
    return params_of(train(MAKERS[name](parameters(shapes, dtype), **options), range(2)))


def assert_near(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-5)


@each_method
def test_the_size_of_a_piece_does_not_change_the_result(name, monkeypatch):
    shapes = [(8, 8), (8, 16)] * 3
    expected = weights(name, shapes)
    monkeypatch.setitem(directions.PIECE_ELEMENTS, "cpu", 2 * 64)
    with mock.patch.object(directions, "compute", wraps=directions.compute) as spy:
        assert_near(weights(name, shapes), expected)
    assert [len(call.args[1]) for call in spy.mock_calls] == [2, 1, 1, 1, 1] * 2


@pytest.mark.parametrize(("stacked", "state_dtype"), [(True, "int8"), ((1, 2), None)])
def test_a_large_stack_goes_through_some_layers_at_a_time(monkeypatch, stacked, state_dtype):
    options = {"shapes": [(5, 3, 6, 64)], "stacked": stacked, "state_dtype": state_dtype}
    expected = weights("kron", **options)
    monkeypatch.setitem(directions.PIECE_ELEMENTS, "cpu", 2400)
    with mock.patch.object(program, "run", wraps=program.run) as spy:
        assert_near(weights("kron", **options), expected)
    assert spy.call_count > 2


@each_method
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_large_embedding_goes_through_in_blocks(name, state_dtype, monkeypatch):
    options = {"shapes": [(601, 64)], "state_dtype": state_dtype}
    expected = weights(name, **options)
    monkeypatch.setattr(layers, "PIECE_ELEMENTS", 10_000)
    monkeypatch.setitem(directions.PIECE_ELEMENTS, "cpu", 10_000)
    assert_near(weights(name, **options), expected)


@each_method
def test_operations_grow_with_the_pieces_and_not_with_the_layers(name):
    def operations(layers):
        optimizer = train(MAKERS[name](parameters([(8, 8), (8, 16)] * layers)), [0])
        with Recorder().recording() as recorder:
            optimizer.step()
        return len(recorder.work)

    assert operations(2) == operations(12)


@each_method
def test_a_clipped_step_with_a_tensor_for_its_rate_reads_nothing_back(
    card, auto_takes_triton, name
):
    def run(backend):
        optimizer = MAKERS[name](parameters([(40, 48)]), max_grad_norm=1.0, backend=backend)
        optimizer.param_groups[0]["lr"] = torch.tensor(0.25)
        set_grads(params_of(train(optimizer, [0])), 1)
        with Recorder().recording() as recorder:
            optimizer.step()
        return params_of(optimizer), recorder

    got, recorder = run("auto")
    assert (len(recorder.launches), recorder.waits) == (3, 0)
    torch.testing.assert_close(got, run("torch")[0], rtol=2**-6, atol=1e-2)


@each_method
@pytest.mark.parametrize("failing", [1, 2])
def test_a_step_that_ran_out_of_memory_and_is_tried_again_takes_each_gradient_once(name, failing):
    shapes, compute, calls = [(8, 8), (8, 16), (4, 4)], directions.compute, []

    def short_of_memory(*args):
        calls.append(args)
        if len(calls) == failing:
            raise torch.OutOfMemoryError
        return compute(*args)

    optimizer, expected = (train(MAKERS[name](parameters(shapes)), [0]) for _ in range(2))
    set_grads(params_of(optimizer), 1)
    with mock.patch.object(directions, "compute", short_of_memory):
        with pytest.raises(torch.OutOfMemoryError):
            optimizer.step()
        optimizer.step()
    assert_same_bits(snapshot(optimizer), snapshot(train(expected, [1])))
    for each in (optimizer, expected):
        each.step()
    assert_same_bits(snapshot(optimizer), snapshot(expected))


def test_new_gradients_after_a_failed_step_reach_every_parameter():
    optimizer = MAKERS["muon"](params := parameters([(8, 8), (8, 16)]))
    set_grads(params, 0)
    results = [[torch.zeros(1, 8, 8)], torch.OutOfMemoryError]
    with (
        mock.patch.object(directions, "compute", side_effect=results),
        pytest.raises(torch.OutOfMemoryError),
    ):
        optimizer.step()
    params[0].grad.neg_()
    optimizer.step()
    assert [optimizer.state[p]["step"] for p in params] == [2, 1]


@each_method
def test_the_process_group_is_checked_and_is_not_saved(name):
    with pytest.raises(TypeError, match="process_group must be None, or the group"):
        MAKERS[name](parameters([(4, 4)]), process_group="world")
    optimizer = MAKERS[name](parameters([(4, 4)]), process_group=mock.Mock(dist.ProcessGroup))
    assert "process_group" not in optimizer.state_dict()["param_groups"][0]
    train(copy.deepcopy(optimizer), [0])  # alone, as the group could take no collective


def test_replicas_meet_on_their_parameters_device_and_not_on_the_current_one(monkeypatch):
    monkeypatch.setattr(dist, "all_reduce", all_reduce := mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        owners.check_replicas(None, [torch.empty(4, 4, device="meta")])
    assert all_reduce.call_args.args[0].is_meta


def test_a_profile_names_the_phases():
    optimizer = MAKERS["muon"](parameters(), max_grad_norm=1.0)
    with torch.profiler.profile() as profile:
        train(optimizer, [0])
    phases = [event.name for event in profile.events() if event.name.startswith("halfstep_")]
    assert phases[:4] == [f"halfstep_{x}" for x in ("norm", "momentum", "directions", "weights")]


def test_a_warm_step_enters_few_files():
    optimizer = train(MAKERS["muon"](parameters([(8, 8), (8, 16), (8,)] * 3)), range(2))
    paths = set()
    sys.setprofile(lambda frame, *_: paths.add(Path(frame.f_code.co_filename)))
    try:
        optimizer.step()
    finally:
        sys.setprofile(None)
    packages = [ROOT / name for name in ("torch_bridge", "jax_opt", "kernels_pallas")]
    assert 10 < sum(any(map(path.is_relative_to, packages)) for path in paths) <= 20
