"""What happens during the backward pass.

backward  steps each parameter as soon as its gradient is ready
streams   waits for the streams that make those gradients
"""
