"""Mosaic on Ampere and Ada. It keeps to one card in a process, so each gets its own process."""

import pytest

import jax_opt
from tests import h100
from tests.jax_opt.test_backends import abstract_step


@pytest.mark.parametrize("card", h100.OLDER_CARDS)
@pytest.mark.parametrize(
    ("make", "dtype"), [(jax_opt.sr_adamw, "bfloat16"), (jax_opt.sr_lion, "float16")]
)
def test_a_step(card, make, dtype):
    step, args = abstract_step(
        make(1e-3, backend="pallas", skip_nonfinite=True), [(999, 4099)], dtype
    )
    program = h100.compile_for(card, step, *args, donate=(0, 1))
    (ptx,) = program.kernels
    assert "mosaic" in program.hlo
    assert f".target {card}" in ptx
    assert h100.spilled_bytes(ptx) == 0
    assert h100.load_widths(ptx).count(128) >= 3
