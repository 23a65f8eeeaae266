import importlib.util

collect_ignore = ["bench", "torch_bridge/demo"]
if not importlib.util.find_spec("jax.experimental.pallas.triton"):  # which jax 0.12.2 removed
    collect_ignore += ["kernels_pallas/elementwise/triton.py"]
# The JAX side is also tested where torch is not installed.
if not importlib.util.find_spec("torch"):
    collect_ignore += ["torch_bridge", "tests/torch_bridge", "tests/card"]
