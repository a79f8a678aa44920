"""`out[i] = x[indices[i]]` for `start <= i < end`, with the indices clamped to x's rows.

A block copies 1 KiB of 16 rows, a row at a time for each warp. Blocks go down the rows before they
go across, so the part of x that they read, often many times over, stays in L2.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from tpu_moe_kernels.gpu.common import lanes
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.launch import launch
from tpu_moe_kernels.interface.sizes import pad_to, round_up

NAME = "hopper_ragged_gather"
ROWS = 16


@jax.jit
def ragged_gather(x: Array, indices: Array, start: Array, end: Array) -> Array:
    bits = jax.dtypes.itemsize_bits(x.dtype)
    if bits == 4:
        pairs = pad_to(x, round_up(x.shape[1], 2)).reshape(len(x), -1, 2)
        gathered = ragged_gather(lax.bitcast_convert_type(pairs, jnp.uint8), indices, start, end)
        return lax.bitcast_convert_type(gathered, x.dtype).reshape(len(indices), -1)[:, : x.shape[1]]

    vector = lanes.widest_vector(x.shape[1], x.dtype)
    shape, layout = (ROWS, 2 * lanes.WARP * vector), lanes.row_per_warp(vector)
    row_blocks = pl.cdiv(len(indices), ROWS)

    def body(x_ref: Ref, indices_ref: Ref, start_ref: Ref, end_ref: Ref, out_ref: Ref) -> None:
        column_block, row_block = lanes.block_position(row_blocks)
        start, end, first_row = start_ref[0], end_ref[0], row_block * ROWS
        rows = first_row + lanes.iota((ROWS,), 0, layout.reduce(1))
        listed = lanes.load(indices_ref, (rows,), layout.reduce(1))  # in flight together with the bounds

        @pl.when((first_row + ROWS > start) & (first_row < end))
        def _() -> None:
            wanted = (rows >= start) & (rows < end)
            sources, targets = (
                lax.broadcast_in_dim(jnp.where(wanted, r, -1), shape, (0,))
                for r in (listed.clip(0, len(x) - 1), rows)
            )
            columns = column_block * shape[1] + lanes.iota(shape, 1, layout)
            lanes.store(
                out_ref,
                (targets, columns),
                lanes.load(x_ref, (sources, columns), layout),
                layout,
                runs=True,
                streaming=True,
            )

    return launch(
        body,
        x,
        indices,
        start.reshape(1),
        end.reshape(1),
        name=NAME,
        out_type=jax.ShapeDtypeStruct((len(indices), x.shape[1]), x.dtype),
        blocks=row_blocks * pl.cdiv(x.shape[1], shape[1]),
    )
