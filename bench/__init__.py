"""Speed, memory and convergence beside the peers. Run `python -m bench --help`."""

import os

# JAX and torch share the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
