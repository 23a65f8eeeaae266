"""One Triton kernel over a table of pointers, on the `triton` package that torch ships for GPUs.

    route     the host's side: tables, uploads and launches
    layout    where things stand in a table
    kernels   the walk over the tensors, the norm and the counts
    source    prints each rule's arithmetic into a kernel that takes that walk
    loss_kernels  the two kernels of the losses
    fusion    joins the elementwise calls of Muon and PSGD, each run of which `fused` prints

Only the kernels and the printed source import triton, and they are loaded at first use.
"""
