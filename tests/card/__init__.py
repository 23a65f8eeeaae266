"""A stand-in for an H100, on which Triton's own JIT, compiler and launcher run on CPU tensors.

It runs the compiled PTX, so it sees arguments, alignment, masks, shuffles and shared memory. It is
no GPU: it has no streams or graphs, runs none of the machine code, and tells nothing of speed.

libcuda.c     takes the place of NVIDIA's driver
driver        plugs that into Triton
ptx           reads a kernel and runs its warps
instructions  what each instruction does
"""
