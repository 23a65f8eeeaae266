"""Runs a function that is written in `jnp` on torch's own operations.

JAX only traces the function, which starts no client. The trace becomes a list of torch calls, and
those run on the tensors' own device and stream. Whatever follows from the host's numbers alone,
such as a step's scalars and keys, is worked out on the host, so no tensor is ever read back.

graph       the list of calls: where each value lives, and when its memory is free again
primitives  what each of JAX's primitives is in torch
program     from a function and its arguments to a graph, which is kept and run
"""
