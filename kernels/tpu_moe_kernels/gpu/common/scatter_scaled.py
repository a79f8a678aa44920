"""`out[rows[t, j]] = x[t] * multipliers[t, j]`, where `rows[t, j] >= 0`.

There is one block for each SM, and each token is read once. Reads that trickle into a stream of writes
keep turning HBM's bus around, so the blocks work in phases: each fills its SMEM and registers with
chunks of tokens, and then writes them all out. With no `out` to update, one more warpgroup zeroes the rows
that no route names, so that none is written twice.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common import lanes
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.launch import in_place, launch
from tpu_moe_kernels.gpu.common.sort_routes import count_keys
from tpu_moe_kernels.interface.rows import saturate
from tpu_moe_kernels.interface.sizes import round_up

NAME = "hopper_scatter_scaled"
WRITERS = 3  # warpgroups
IN_SMEM = 35  # chunks of up to 2 KiB that each holds there
IN_REGISTERS = 12  # and how many more it holds as they were loaded
MOST_ROWS_COUNTED = 2048  # at a time


@functools.partial(jax.jit, static_argnames=("out_dtype", "sm_count"))
def scatter_scaled(
    x: Array, rows: Array, multipliers: Array | None, out: Array | None, *, out_dtype: Any, sm_count: int
) -> Array:
    (tokens, width), top_k = x.shape, rows.shape[1]
    chunks = lanes.RowChunks(width, lanes.widest_vector(width, x.dtype, out_dtype))
    writers = min(WRITERS, pl.cdiv(tokens * chunks.count, sm_count))
    turns = pl.cdiv(tokens * chunks.count, sm_count * writers)
    phases = pl.cdiv(turns, IN_SMEM + IN_REGISTERS)
    held = pl.cdiv(turns, phases)
    parked = held - min(held, IN_REGISTERS)
    span = min(pl.cdiv(rows.size, sm_count), MOST_ROWS_COUNTED)

    def scatter(x_ref: Ref, rows_ref: Ref, multipliers_ref: Ref, out_ref: Ref, holding: Ref) -> None:
        warpgroup, own = lax.axis_index("warpgroup"), chunks.columns(0)

        def place(turn: Array) -> tuple[Array, Array]:
            number = (turn * sm_count + lax.axis_index("block")) * writers + warpgroup
            token, chunk = lanes.divide(number, chunks.count)
            return token, chunks.columns(chunk)

        def read(first_turn: Array, count: int) -> list[Array]:
            return [lanes.load(x_ref, place(first_turn + i), chunks.layout) for i in range(count)]

        def write(turn: Array, values: Array) -> None:
            token, columns = place(turn)

            @pl.loop(0, jnp.where(token < tokens, top_k, 0))
            def _(j: Array) -> None:
                row, factor = (
                    rows_ref[token * top_k + j],
                    1.0 if multipliers_ref is None else multipliers_ref[token, j],
                )
                scaled = saturate(values.astype(jnp.float32) * factor, out_dtype)
                lanes.store(out_ref, (row, columns), scaled, chunks.layout, runs=True, streaming=True)

        @pl.loop(0, phases * held, step=held)
        def _(start: Array) -> None:
            for first in range(0, parked, IN_REGISTERS):
                for i, values in enumerate(read(start + first, min(IN_REGISTERS, parked - first)), first):
                    lanes.store(holding, (warpgroup, i, own), values, chunks.layout, runs=True)
            for i, values in enumerate(read(start + parked, held - parked), parked):
                write(start + i, values)
            pl.loop(0, parked)(
                lambda i: write(start + i, lanes.load(holding, (warpgroup, i, own), chunks.layout))
            )

    def zero_unnamed(rows_ref: Ref, out_ref: Ref, named: Ref) -> None:
        @pl.loop(lax.axis_index("block") * span, rows.size, step=sm_count * span)
        def _(first: Array) -> None:
            lanes.clear(named)
            count_keys(rows_ref, named, lambda _, row: (row - first,))
            lanes.sync()

            @pl.loop(0, span)
            def _(i: Array) -> None:
                @pl.loop(0, jnp.where(named[i] == 0, chunks.count, 0))
                def _(chunk: Array) -> None:
                    columns = chunks.columns(chunk)
                    zeros = plgpu.layout_cast(jnp.zeros(columns.shape, jnp.float32), chunks.layout)
                    lanes.store(
                        out_ref, (first + i, columns), zeros.astype(out_dtype), chunks.layout, runs=True
                    )

            lanes.sync()

    def body(
        x_ref: Ref, rows_ref: Ref, multipliers_ref: Ref, out_ref: Ref, *, holding: Ref, named: Ref
    ) -> None:
        is_writer = lax.axis_index("warpgroup") < writers
        pl.when(is_writer)(lambda: scatter(x_ref, rows_ref, multipliers_ref, out_ref, holding))
        if out is None:
            pl.when(~is_writer)(lambda: zero_unnamed(rows_ref, out_ref, named))

    scratch = {
        "holding": plgpu.SMEM((writers, max(parked, 1), lanes.THREADS * chunks.vector), x.dtype),
        "named": plgpu.SMEM((round_up(span, lanes.THREADS),), jnp.int32),
    }
    options: dict[str, Any] = {
        "name": NAME,
        "blocks": sm_count,
        "warpgroups": writers + (out is None),
        "scratch": scratch,
    }
    run = functools.partial(launch, body, x, rows.ravel(), multipliers, **options)
    return (
        run(out_type=jax.ShapeDtypeStruct((rows.size, width), out_dtype))
        if out is None
        else in_place(run, out)
    )
