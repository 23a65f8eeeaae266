"""What happens between `optimizer.step()` and a launch.

prepared     what every kind of step offers its optimizer
checks       what a parameter and its gradient must be
changes      tells cheaply whether checked tensors have changed
plan         the launches of an optimizer's parameters, kept from step to step
elementwise  a rule's step, by such a plan
factors      the first pass of a factored step
whole        what the steps on whole tensors share
matrix       a method's step, in `pieces`
norm         the gradients' norm over devices and ranks
interrupts   keeps Ctrl-C out of a step
"""
