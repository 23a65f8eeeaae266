import pytest
import torch

from torch_bridge import reduced_precision_reduction

MATMUL = torch.backends.cuda.matmul


def flags():
    names = [
        f"allow_{t}_reduced_precision_reduction{end}"
        for end in ("", "_split_k")
        for t in ("fp16", "bf16")
    ]
    return [getattr(MATMUL, name) for name in (*names, "allow_fp16_accumulation")]


def test_it_nests_and_restores_every_flag():
    original = flags()
    with reduced_precision_reduction(True):
        assert flags() == [True, True, True, True, False]
        MATMUL.allow_bf16_reduced_precision_reduction = False, False
        MATMUL.allow_fp16_accumulation = True
        with reduced_precision_reduction(False):
            assert flags() == [False, False, True, False, False]
        with pytest.raises(KeyError), reduced_precision_reduction(False):
            raise KeyError
        assert flags() == [True, False, True, False, True]
    assert flags() == original


@pytest.mark.gpu  # the flags govern cuBLAS alone
def test_a_long_float16_sum_does_not_overflow():
    terms = torch.tensor([100, -100], dtype=torch.float16, device="cuda")
    terms = terms.repeat_interleave(4096).repeat(2, 1)
    with reduced_precision_reduction(False):
        assert (terms @ torch.ones_like(terms).T == 0).all()
        assert (terms @ terms.new_ones(8192, 2) == 0).all()
