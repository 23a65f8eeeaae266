"""What happens to one element or tile, and the GPU kernels that do it.

Nothing here is public: use `jax_opt` or `torch_bridge`.
"""
