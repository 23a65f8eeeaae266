"""Control of the precision in which cuBLAS sums 16-bit products."""

import contextlib
from collections.abc import Iterator

import torch

from jax_opt._for_torch import arguments

_FLAGS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")


@contextlib.contextmanager
def reduced_precision_reduction(allow: bool) -> Iterator[None]:
    """Says whether cuBLAS may sum 16-bit products in fewer than 32 bits.

    False guarantees float32 sums. True, torch's default, permits narrower ones and never
    forces them. The flags are global to the process, and are read when a product runs, so
    call `backward` inside the block too. It nests.
    """
    arguments.check_flag("allow", allow)
    matmul = torch.backends.cuda.matmul
    # Setting one of these flags also resets its companion, which permits split sums.
    saved = {flag: (getattr(matmul, flag), getattr(matmul, f"{flag}_split_k")) for flag in _FLAGS}
    saved["allow_fp16_accumulation"] = matmul.allow_fp16_accumulation
    try:
        for flag in _FLAGS:
            setattr(matmul, flag, (bool(allow), bool(allow) or saved[flag][1]))
        matmul.allow_fp16_accumulation = bool(allow) and matmul.allow_fp16_accumulation
        yield
    finally:
        for flag, value in saved.items():
            setattr(matmul, flag, value)
