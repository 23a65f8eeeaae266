import importlib.util

collect_ignore = ["bench", "torch_bridge/demo"]
# The JAX side is also tested where torch is not installed.
if not importlib.util.find_spec("torch"):
    collect_ignore += ["torch_bridge", "tests/torch_bridge", "tests/card"]
