"""What happens between `optimizer.step()` and a launch.

optimizer    the base class: groups, state and checkpoints
settings     a group's settings, checked once
checks       what a parameter and its gradient must be
elementwise  the optimizers that are a rule, and `plan`, their cached launches
watch        what tells a plan that its tensors have changed
whole        the optimizers that need watch        what tells a plan that its tensors have changed
whole tensors
norm         clipping and skipping
overlap, swaps, interrupts    parameters that share memory or are replaced, and Ctrl-C
"""
