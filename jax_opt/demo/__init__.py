"""`python -m jax_opt.demo` trains a small transformer in fp32 and in 16 bits, and compares."""
