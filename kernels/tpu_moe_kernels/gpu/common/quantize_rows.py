"""Quantises activations to fp8, with a scale for each row and 128 columns.

    scale = max(max(|block|) / 448, 2**-126)
    values = block / scale

A warp takes one row's block at a time, so the maximum needs no SMEM.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from tpu_moe_kernels.gpu.common import lanes, ptx
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.launch import launch
from tpu_moe_kernels.gpu.common.ptx import Layout
from tpu_moe_kernels.interface.operands import ROW_SCALE_WIDTH, ScaledRows
from tpu_moe_kernels.interface.rows import FP8, FP8_MAX, SMALLEST_SCALE

NAME = "hopper_quantize_rows"


def scaled_rows_type(rows: int, columns: int) -> Any:
    values: Any = jax.ShapeDtypeStruct((rows, columns), FP8)
    scale: Any = jax.ShapeDtypeStruct((rows, pl.cdiv(columns, ROW_SCALE_WIDTH)), jnp.float32)
    return ScaledRows(values, scale)


def quantize_block(block: Array, layout: Layout, first_column: Array, width: int) -> tuple[Array, Array]:
    """The values and scales of a float32 block of 128 columns, of which those from `width` on are ignored."""
    if width % ROW_SCALE_WIDTH:
        block = jnp.where(first_column + lanes.iota(block.shape, 1, layout) < width, block, 0.0)
    # Magnitudes order as their bits do, and integers have a one-instruction warp maximum.
    magnitudes = lax.bitcast_convert_type(block, jnp.int32) & 0x7FFFFFFF
    largest = lax.bitcast_convert_type(magnitudes.max(axis=1), jnp.float32)
    scale = jnp.maximum(largest / FP8_MAX, SMALLEST_SCALE)
    # A division in three instructions. It must be exact, as bfloat16 inputs often land on fp8's ties.
    divisor, inverse = (lax.broadcast_in_dim(s, block.shape, (0,)) for s in (scale, 1 / scale))
    estimate = block * inverse
    residual = ptx.multiply_add(estimate, -divisor, block, layout)
    return ptx.multiply_add(residual, inverse, estimate, layout).astype(FP8), scale


def store_quantized(
    out: ScaledRows, block: Array, rows: Array, first_column: Array, width: int, layout: Layout
) -> None:
    """Writes `block[r]` to row `rows[r]` of `out`."""
    values, scale = quantize_block(block, layout, first_column, width)
    index = (lax.broadcast_in_dim(rows, block.shape, (0,)), first_column + lanes.iota(block.shape, 1, layout))
    lanes.store(out.values, index, values, layout, runs=True)
    lanes.store(out.scale, (rows, first_column >> 7), scale, layout.reduce(1))


@jax.jit
def quantize_rows(x: Array) -> ScaledRows:
    rows, columns = x.shape
    shape = (lanes.WARPS * min(pl.cdiv(rows, 256), 8), ROW_SCALE_WIDTH)
    layout = lanes.row_per_warp(lanes.widest_vector(columns, jnp.float32))
    column_blocks = pl.cdiv(columns, ROW_SCALE_WIDTH)

    def body(x_ref: Ref, out: ScaledRows) -> None:
        row_block, column_block = lanes.block_position(column_blocks)
        first_column = column_block * ROW_SCALE_WIDTH
        row = row_block * shape[0] + lanes.iota(shape[:1], 0, layout.reduce(1))
        index = (lax.broadcast_in_dim(row, shape, (0,)), first_column + lanes.iota(shape, 1, layout))
        block = lanes.load(x_ref, index, layout).astype(jnp.float32)
        store_quantized(out, block, row, first_column, columns, layout)

    blocks = pl.cdiv(rows, shape[0]) * column_blocks
    return launch(body, x, name=NAME, out_type=scaled_rows_type(rows, columns), blocks=blocks)
