"""What the bridge uses of torch that is not public. The code that uses each says why.

The tests here watch the names whose loss would go unnoticed. The others fail the tests of their
own features if they move. This is the whole list:

- torch's optimizers: `_step_supports_amp_scaling`, the calling frames of `GradScaler` and
  `ZeroRedundancyOptimizer`, and, while a handle of `step_in_backward` lives, wrappers around
  `GradScaler.scale` and `Optimizer.add_param_group`.
- torch's tensors: `TorchDispatchMode`, `_schema`, `_make_wrapper_subclass`, `_to_copy`,
  `DisableTorchFunctionSubclass`, `_has_compatible_shallow_copy_type`,
  `_amp_foreach_non_finite_check_and_unscale_`, `_version`, `_post_accumulate_grad_hooks`,
  `_foreach_norm`, `_foreach_copy_`, `_assert_async`, `TensorGuards`, `queue_callback`,
  `_current_autograd_node`, `set_code_exec_strategy`, `_forward_hooks`, `_backward_hooks`,
  `_is_param`, `_pin_memory` and `GOMP_parallel`.
- `torch.distributed`: `_ddp_params_and_buffers_to_ignore`, `_is_flat_param`, `_fsdp_flattened`,
  `split_factor`, `_c10d_functional.wait_tensor`, a DTensor's constructor and `_spec`, and FSDP2's
  `_module_state_mapping`, `_get_fsdp_state`, `_fsdp_param_group(s)`, their records of parameters,
  and `_partial_reduce_output`.
- Hugging Face: `_accelerate_step_called`, `_attn_implementation`, `_keep_in_fp32_modules`,
  `_keep_in_fp32_modules_strict`, `_has_mixed_mesh_grads`, `_loss_function` and
  `_load_from_checkpoint`.
- JAX and optax: `DotAlgorithm._convert_to_hlo_attr`, and the local variables of optax's calling
  frames.
- Python: `_signal`.
"""

import ctypes
import importlib
import inspect
import sys

import pytest
import torch


@pytest.mark.parametrize(
    ("module", "name", "user"),
    [
        ("torch.amp.grad_scaler", "_step_supports_amp_scaling", "_optimizer/scaling.py"),
        ("torch.amp.grad_scaler", "optimizer.grad_scale", "_optimizer/scaling.py"),
        ("torch.amp.grad_scaler", "optimizer.found_inf", "_optimizer/scaling.py"),
        (
            "torch.nn.parallel.distributed",
            "_execution_engine.queue_callback",
            "_gradients/hooks.py",
        ),
        ("torch.nn.parallel.distributed", "_ddp_params_and_buffers_to_ignore", "hf/_choice.py"),
        ("torch.distributed.fsdp._flat_param", "_is_flat_param", "_step/checks.py"),
        ("torch.distributed.fsdp._common_utils", '"_fsdp_flattened"', "_step/checks.py"),
        ("torch.distributed._composable_state", "_module_state_mapping", "_distributed/fsdp.py"),
        (
            "torch.distributed.fsdp._fully_shard._fsdp_param_group",
            "self._partial_reduce_output",
            "_distributed/fsdp.py",
        ),
        ("torch.distributed.tensor.placement_types", "split_factor", "_distributed/dtensor.py"),
    ],
)
def test_it_is_still_there(module, name, user):
    source = inspect.getsource(importlib.import_module(module))
    assert name in source, f"{module} no longer has {name}; update torch_bridge/{user}"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the kernel starts its own threads")
def test_torchs_openmp_can_be_found():
    assert hasattr(ctypes.CDLL(None), "GOMP_parallel"), (
        "update TorchTeam in jax_opt/_backends/cpu/entry_points.cc"
    )


def test_the_guards_that_watch_a_plan_see_each_change():
    from torch._C._dynamo.guards import TensorGuards

    x, leaf = torch.zeros(4, 4), torch.ones(4, 4, requires_grad=True)
    guards = TensorGuards(x, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    (without_memory,) = torch.autograd.grad(leaf.sgn().sum(), leaf)
    changed = [x.T, x.half(), x[:2], x._neg_view(), x.to("meta"), without_memory, None]
    assert guards.check(torch.ones(4, 4))
    assert not any(map(guards.check, changed)), "update torch_bridge/_step/changes.py"
