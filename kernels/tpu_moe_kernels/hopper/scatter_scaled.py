"""`out[rows[t, j]] = x[t] * multipliers[t, j]`, where `rows[t, j] >= 0`.

A block reads 16 bytes a thread of one token, once, and writes them to each of its rows. With no
`out` to update, the first blocks instead zero the rows that no route names, so none is written twice.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.hopper import lanes
from tpu_moe_kernels.hopper.lanes import Ref
from tpu_moe_kernels.hopper.launch import launch
from tpu_moe_kernels.hopper.packing import round_up
from tpu_moe_kernels.hopper.sort_routes import count_keys
from tpu_moe_kernels.xla.formats import saturate

NAME = "hopper_scatter_scaled"
MOST_ROWS_ZEROED = 8192  # by one block, which has a counter for each


@functools.partial(jax.jit, static_argnames=("out_dtype", "sm_count"))
def scatter_scaled(
    x: Array, rows: Array, multipliers: Array | None, out: Array | None, *, out_dtype: Any, sm_count: int
) -> Array:
    (tokens, width), top_k = x.shape, rows.shape[1]
    chunks = lanes.RowChunks(width, lanes.widest_vector(width, x.dtype, out_dtype))
    span = min(pl.cdiv(rows.size, 2 * sm_count), MOST_ROWS_ZEROED)
    zeroing_blocks = pl.cdiv(rows.size, span) if out is None else 0

    def scatter(x_ref: Ref, rows_ref: Ref, multipliers_ref: Ref, out_ref: Ref) -> None:
        token, chunk = lanes.block_position(chunks.count, first=zeroing_blocks)
        columns = chunks.columns(chunk)
        targets = [rows_ref[token * top_k + j] for j in range(top_k)]

        @pl.when(functools.reduce(jnp.maximum, targets) >= 0)
        def _() -> None:
            factors = [1.0 if multipliers_ref is None else multipliers_ref[token, j] for j in range(top_k)]
            values = lanes.load(x_ref, (token, columns), chunks.layout).astype(jnp.float32)
            for row, factor in zip(targets, factors, strict=True):
                lanes.store(
                    out_ref,
                    (row, columns),
                    saturate(values * factor, out_dtype),
                    chunks.layout,
                    runs=True,
                    streaming=True,
                )

    def zero_unnamed(rows_ref: Ref, out_ref: Ref, named: Ref) -> None:
        first = lax.axis_index("block") * span
        lanes.clear(named)
        count_keys(rows_ref, named, lambda _, row: (row - first,))
        lanes.sync()

        @pl.loop(0, span)
        def _(i: Array) -> None:
            @pl.loop(0, jnp.where(named[i] == 0, chunks.count, 0))
            def _(chunk: Array) -> None:
                columns = chunks.columns(chunk)
                zeros = plgpu.layout_cast(jnp.zeros(columns.shape, jnp.float32), chunks.layout).astype(
                    out_dtype
                )
                lanes.store(out_ref, (first + i, columns), zeros, chunks.layout, runs=True, streaming=True)

    def scatter_and_zero(
        x_ref: Ref, rows_ref: Ref, multipliers_ref: Ref, out_ref: Ref, *, named: Ref
    ) -> None:
        lax.cond(
            lax.axis_index("block") < zeroing_blocks,
            lambda: zero_unnamed(rows_ref, out_ref, named),
            lambda: scatter(x_ref, rows_ref, multipliers_ref, out_ref),
        )

    operands, blocks = (x, rows.ravel(), multipliers), zeroing_blocks + tokens * chunks.count
    if out is not None:
        return pl.run_state(lambda out_ref: launch(scatter, *operands, out_ref, name=NAME, blocks=blocks))(
            out
        )
    return launch(
        scatter_and_zero,
        *operands,
        name=NAME,
        out_type=jax.ShapeDtypeStruct((rows.size, width), out_dtype),
        blocks=blocks,
        scratch=dict(named=plgpu.SMEM((round_up(span, lanes.THREADS),), jnp.int32)),
    )
