"""What happens during the backward pass.

hooks      the one hook on each parameter
sums       counts the passes, and has a long sum go on with stochastic rounding
packer     packs a new gradient in 8 bits, for `grad_dtype`
backward   steps each parameter as soon as its gradient is ready
packed     what `packer` leaves in `.grad`
spent      what `backward` leaves there
streams    waits for the streams that make gradients
observers  tells `backward` of a `GradScaler` or of another optimizer
"""
