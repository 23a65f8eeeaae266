import importlib.util

# The JAX side is also tested where torch is not installed.
collect_ignore = [] if importlib.util.find_spec("torch") else ["torch_bridge", "tests/torch_bridge"]
