"""The stand-in fails where a card would, and wherever it cannot tell what a card would do."""

import numpy as np
import pytest
import torch

from tests.card import driver, ptx

HEADING = """.visible .entry kernel(.param .u64 kernel_param_0) {
.reg .pred %p<9>; .reg .b32 %r<9>; .reg .b64 %rd<9>;
ld.param.b64 %rd1, [kernel_param_0]; mov.u32 %r1, %tid.x;
mad.wide.u32 %rd2, %r1, 4, %rd1; shl.b32 %r2, %r1, 2;
"""


def run(text):
    """Each of 64 threads has the address of its own result in %rd2."""
    results = np.zeros(64, np.uint32)
    ptx.run(
        ptx.parse(f"{HEADING}{text} ret;}}"), {"kernel_param_0": results.ctypes.data}, 1, 64, 256
    )
    return results.tolist()


@pytest.mark.parametrize("opcode", ["sin.approx.f32", "add.rz.f32", "fma.rn.f32", "add.sat.s32"])
def test_an_unknown_instruction_or_modifier_fails_even_if_it_is_never_reached(opcode):
    with pytest.raises(NotImplementedError, match=opcode):
        run(f"ret; {opcode} %r3, %r1, %r1;")


def test_a_misaligned_access_fails():
    with pytest.raises(RuntimeError, match="misaligned"):
        run("st.global.b32 [%rd2 + 2], %r1;")


@pytest.mark.parametrize("barrier", ["bar.sync 0;", ""])
def test_warps_see_each_others_stores_only_after_a_barrier(barrier):
    got = run(f"""st.shared.b32 [%r2], %r1; {barrier} xor.b32 %r3, %r2, 128;
        ld.shared.b32 %r4, [%r3]; st.global.b32 [%rd2], %r4;""")
    assert (got == [i ^ 32 for i in range(64)]) == bool(barrier)


def test_lanes_leave_a_loop_each_in_its_own_time():
    got = run("""mov.u32 %r3, 0; $loop: add.s32 %r3, %r3, 3; setp.lt.u32 %p1, %r3, %r1;
        @%p1 bra $loop; st.global.b32 [%rd2], %r3;""")
    assert got == [max(3, i + -i % 3) for i in range(64)]


@pytest.mark.skipif(not driver.IS_AVAILABLE, reason="needs triton, and no NVIDIA driver")
def test_an_unknown_instruction_fails_a_launch_of_tritons():

    import triton
    import triton.language as tl

    @triton.jit
    def sine(pointer):
        x = tl.load(pointer)
        x = tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
        tl.store(pointer, x)

    with driver.plugged_in(), pytest.raises(NotImplementedError, match="sin"):
        sine[(1,)](torch.ones(1))
