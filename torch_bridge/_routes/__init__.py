"""The ways from torch's memory to a kernel: the back ends, as torch sees them.

route      what a route is
selection  their one ordered list
triton     one GPU kernel over the tensors' own memory, which `table` describes
cpu        the CPU kernel, likewise
pallas     the Mosaic kernel, on the tensors' own memory
dlpack     any back end of JAX, on `buckets` that `exchange` moves and `devices` places
trial      tries a GPU route before it is trusted
"""
