"""X·Xᵀ on the tensor cores, computing only the tiles on and below the diagonal."""
