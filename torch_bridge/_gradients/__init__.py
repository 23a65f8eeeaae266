"""What happens during the backward pass.

hooks      the one hook on each parameter
sums       counts the passes, and has a long sum go on with stochastic rounding
packer     packs a new gradient in 8 bits, for `grad_dtype`
backward   steps each parameter as soon as its gradient is ready
stand_in   the base of the two tensors that those leave in `.grad`: `packed` and `spent`
streams    waits for the streams that make gradients
observers  tells `backward` of a `GradScaler` or of another optimizer
"""
