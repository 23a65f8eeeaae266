"""What happens between `optimizer.step()` and a launch.

checks      what a parameter and its gradient must be
jobs        what an optimizer hands down for each parameter that it has checked
changes     tells cheaply whether checked tensors have changed
plan        the launches for a set of jobs, kept from step to step, and a step by those
factors     the first pass of a factored step
pieces      cuts a method's matrices into pieces, which `matrix` steps
norm        the gradients' norm over devices and ranks
interrupts  keeps Ctrl-C out of a step
"""
