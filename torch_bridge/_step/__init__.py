"""What happens between `optimizer.step()` and a launch.

stateful     the first base class: groups, state and checkpoints
optimizer    the second: the course of a step
settings     a group's settings, checked once
checks       what a parameter and its gradient must be
elementwise  the optimizers that are a rule, and `plan`, their cached launches
passes       a rule on any tensors, by those launches
whole        the optimizers that need whole tensors
matrix       PSGD and Muon, and `readings`, what they keep between steps
watch        what tells a plan or the readings that their tensors have changed
backward     stepping during the backward pass, and `streams`, its wait for the gradients
counterpart  the checkpoints of an optimizer's counterpart in torch.optim
norm, scaling                 clipping, skipping and GradScaler
overlap, swaps, interrupts    parameters that share memory or are replaced, and Ctrl-C
"""
