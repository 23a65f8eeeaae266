"""What the bridge uses of torch that is not public. docs/architecture.md says why."""

import ctypes
import importlib
import inspect
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "name", "user"),
    [
        ("torch.amp.grad_scaler", "_step_supports_amp_scaling", "_step/optimizer.py"),
        ("torch.amp.grad_scaler", "optimizer.grad_scale", "_step/optimizer.py"),
        ("torch.amp.grad_scaler", "optimizer.found_inf", "_step/optimizer.py"),
        ("torch.distributed.fsdp._flat_param", "_is_flat_param", "_step/checks.py"),
        ("torch.distributed.fsdp._common_utils", '"_fsdp_flattened"', "_step/checks.py"),
        ("torch.distributed.tensor.placement_types", "split_factor", "_distributed/dtensor.py"),
    ],
)
def test_it_is_still_there(module, name, user):
    source = inspect.getsource(importlib.import_module(module))
    assert name in source, f"{module} no longer has {name}; update torch_bridge/{user}"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the kernel starts its own threads")
def test_torchs_openmp_can_be_found():
    importlib.import_module("torch")
    assert hasattr(ctypes.CDLL(None), "GOMP_parallel"), (
        "update TorchTeam in jax_opt/_backends/cpu/entry_points.cc"
    )
