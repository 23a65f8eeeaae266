"""The step of one element, and the ways to run it over arrays.

body      what is done to an element: a step of some rule
scaling   how gradients are scaled, and whether the step is taken
noise     an element's random bits
indexing  an element's index in the whole array, on which those depend
xla       runs a body as plain JAX
launch    runs it as a Pallas kernel, through `mosaic` or `triton`, which share `block`
printer   writes it out in another language, for compilers that JAX does not drive
trial     the sample on which a GPU's kernel is tried at its first use
"""
