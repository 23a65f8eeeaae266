"""The ways from torch's memory to the arithmetic: the back ends, as torch sees them.

launch     runs a rule on any tensors, of which `overlap` finds those that share memory
route      what a route is
selection  their one ordered list
triton     one GPU kernel over the tensors' own memory, which `table` describes
cpu        the CPU kernel, likewise
traced     any function in `jnp`: on `torch_ops`, or in JAX, which `exchange` and `devices` reach
grid       a rule's step on those two routes; `directions` is a method's, `squares` the norm,
           and `factors` the first pass of a factored step
buckets    cuts and packs tensors, for whatever steps copies of them
packing    the kernels of a gradient that is held as codes
offload    a step on the host for weights on a device
trial      tries a device's kernel before it is trusted
"""
