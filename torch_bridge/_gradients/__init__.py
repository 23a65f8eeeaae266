"""What happens during the backward pass.

sums       notices a long sum of micro-batches, and has it go on with stochastic rounding
stored     the gradient that takes such a sum's place
packer     packs a new gradient in 8 bits, for `grad_dtype`
packed     the gradient that then takes its place
unsharded  finds the whole weights in which FSDP2 sums gradients while it does not synchronise
backward   steps each parameter as soon as its gradient is ready
spent      the gradient without memory that is left after that
streams    waits for the streams that make those gradients
observers  tells `backward` of a `GradScaler` or of another optimizer
"""
