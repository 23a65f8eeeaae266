"""The classes behind the public optimizers.

groups       groups, and the state of each parameter
checkpoints  adds saving, loading and master weights to that
base         adds the course of a step
elementwise  the subclass for a rule
matrix       the subclass for a method
roles        what a model's parameters do in it, which `role_guesses` corrects
role_groups  a method's groups for those roles
scaling      the loss scale, clipping and skipping
swaps        parameters that a trainer replaces
wrappers     optimizers that a trainer wraps
"""
