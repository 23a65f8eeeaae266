"""The elementwise kernel for Mosaic GPU (jax 0.11.2 and later)."""

from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from kernels_pallas.elementwise.block import Kernel, Refs, run_block
from kernels_pallas.elementwise.operands import Operands, Results
from kernels_pallas.formats.coded import GROUP
from kernels_pallas.rules.adam import in_a_kernel

plgpu: Any = mosaic_gpu  # types are checked against the oldest JAX, where this API differs


def run_blocks(
    kernel: Kernel,
    block: int,
    interpret: bool,
    scalars: jax.Array,
    keys: jax.Array,
    rows: jax.Array,
    leaves: tuple[Operands, ...],
) -> tuple[Results, ...]:
    size, in_place = leaves[0].source.size, kernel.body.overwrites_weight
    # Eight elements a thread make 128-bit loads; the default layout makes 32-bit ones.
    layout = plgpu.Layout.WG_STRIDED((block,), vec_size=8)
    if leaves[0].scales:  # that layout has no maximum by rows. Here a warp takes four groups.
        tiling = plgpu.Tiling(((16, GROUP), (4, GROUP), (8,)))
        layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)

    def load(ref: Any, window: Any) -> jax.Array:
        its_layout = layout.reduce((1,)) if ref.ndim < leaves[0].source.ndim else layout
        return plgpu.load(ref.at[window], layout=its_layout, optimized=False)

    def store(ref: Any, window: Any, value: jax.Array) -> None:
        # Newer versions refuse a store as narrow as a scale's, unless they are told not to mind.
        if ref.ndim < leaves[0].source.ndim and hasattr(plgpu, "store") and not interpret:
            plgpu.store(ref.at[window], value, optimized=False)
        else:
            ref[window] = value

    def halfstep_elementwise(scalars: Any, keys: Any, rows: Any, read: Any, written: Any) -> None:
        operands = [
            Operands(source, results.value if in_place else weight, results.moments)
            for (source, weight), results in zip(read, written, strict=True)
        ]
        refs = Refs(scalars, keys, rows, operands, written)
        run_block(
            kernel,
            refs,
            lax.axis_index("program"),
            block,
            load,
            store,
            lambda x: plgpu.layout_cast(x, layout),
        )

    launch = plgpu.kernel(
        halfstep_elementwise,
        grid=(len(leaves) * (size // block),),
        grid_names=("program",),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )
    dtype = leaves[0].weight.dtype
    only_read = [(leaf.source, None if in_place else leaf.weight) for leaf in leaves]
    to_write = tuple(
        leaf.kept._replace(value=leaf.weight if in_place else lax.empty(leaf.source.shape, dtype))
        for leaf in leaves
    )

    # `jax.new_ref` would leak an effect that custom_jvp and custom_vmap cannot discharge.
    @pl.run_state
    def write(refs: Any) -> None:
        launch(scalars, keys, rows, only_read, refs)

    with in_a_kernel(True):
        return write(to_write)
