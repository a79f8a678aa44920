"""Kernels that stream blocks of rows through a TensorCore, reading and writing each element once.

add_rmsnorm     s = x + residual;  s * rsqrt(mean(s²) + eps) * (weight + offset), and s
sum_reduce      factor * the sum of x[t, :, h]
quantize_rows   fp8 values, with a scale for each block of columns
scale_rows      x[r] * multipliers[r] where filled[r], else what `out` held

All arithmetic is in float32. Pallas's pipeline moves the blocks, and a v5p's two cores share them.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.operands import ROW_SCALE_WIDTH, ScaledRows
from tpu_moe_kernels.interface.rows import FP8, saturate
from tpu_moe_kernels.interface.sizes import bits, round_up
from tpu_moe_kernels.tpu.tensor_core.chip import LANES, Ref, block_bytes, launch, vmem_budget
from tpu_moe_kernels.tpu.tensor_core.row_formats import load_columns, scale_for_fp8
from tpu_moe_kernels.tpu.tensor_core.tiles import ROW_ALIGNMENT

_BLOCK_BYTES = 2 << 20  # as float32: long enough to hide a grid step, and short enough to fill the pipeline
_LIVE_BLOCKS = 10  # two buffers each for two inputs and two outputs, and two intermediate values
_MOST_COLUMNS = 4096  # in a block, where columns are independent


def _block_rows(rows: int, row_bytes: int, chip: pltpu.TpuInfo) -> int:
    """The height of a block whose rows each take `row_bytes` as float32."""
    wanted = min(_BLOCK_BYTES, vmem_budget(chip) // _LIVE_BLOCKS) // row_bytes
    return min(max(wanted // ROW_ALIGNMENT, 1) * ROW_ALIGNMENT, round_up(rows, ROW_ALIGNMENT))


def widest_row(chip: pltpu.TpuInfo) -> int:
    """The most columns that `add_rmsnorm` and `quantize_rows` take."""
    return vmem_budget(chip) // (_LIVE_BLOCKS * ROW_ALIGNMENT * 4)


def _whole_row_blocks(x: Array, chip: pltpu.TpuInfo) -> tuple[int, pl.BlockSpec]:
    """The height and the spec of blocks that span x's width."""
    rows, width = x.shape
    height = _block_rows(rows, 4 * round_up(width, LANES), chip)
    return height, pl.BlockSpec((height, width), lambda i: (i, jnp.int32(0)))


def add_rmsnorm(
    x: Array, residual: Array, weight: Array, eps: float, weight_offset: float, *, chip: pltpu.TpuInfo
) -> tuple[Array, Array]:
    """The results take the place of `x` and `residual`; XLA copies one only if it is used afterwards."""

    def kernel(x: Ref, residual: Ref, weight: Ref, normed: Ref, summed: Ref) -> None:
        total = x[...].astype(jnp.float32) + residual[...].astype(jnp.float32)
        summed[...] = total.astype(summed.dtype)
        inverse_rms = lax.rsqrt(jnp.mean(total * total, axis=1, keepdims=True) + eps)
        gain = weight[...].astype(jnp.float32) + weight_offset
        normed[...] = (total * inverse_rms * gain).astype(normed.dtype)

    height, block = _whole_row_blocks(x, chip)
    normed, summed = launch(
        kernel,
        name="tensor_core_add_rmsnorm",
        chip=chip,
        grid=(pl.cdiv(len(x), height),),
        inputs=[(x, block), (residual, block), (weight[None], pl.BlockSpec())],
        outputs=[(jax.ShapeDtypeStruct(x.shape, x.dtype), block)] * 2,
        aliases={0: 0, 1: 1},
    )
    return normed, summed


def quantize_rows(x: Array, scale_columns: int, *, chip: pltpu.TpuInfo) -> ScaledRows:
    def kernel(x: Ref, values: Ref, scales: Ref) -> None:
        scaled, scales[...] = scale_for_fp8(x[...].astype(jnp.float32), scale_columns)
        values[...] = scaled.astype(FP8)

    height, block = _whole_row_blocks(x, chip)
    across = pl.cdiv(x.shape[1], ROW_SCALE_WIDTH)
    scale_block = pl.BlockSpec((height, across), block.index_map)
    values, scales = launch(
        kernel,
        name="tensor_core_quantize_rows",
        chip=chip,
        grid=(pl.cdiv(len(x), height),),
        inputs=[(x, block)],
        outputs=[
            (jax.ShapeDtypeStruct(x.shape, FP8), block),
            (jax.ShapeDtypeStruct((len(x), across), jnp.float32), scale_block),
        ],
    )
    return ScaledRows(values, scales, scale_columns)


def sum_reduce(x: Array, factor: float | Array, *, chip: pltpu.TpuInfo) -> Array:
    """The rows to sum are adjacent, so this needs no gather."""

    def kernel(factor: Ref, x: Ref, out: Ref) -> None:
        out[...] = (x[...].astype(jnp.float32).sum(axis=1) * factor[0]).astype(out.dtype)

    tokens, top_k, width = x.shape
    strip_bytes = block_bytes(top_k, LANES, jnp.float32)
    columns = min(max(_BLOCK_BYTES // (ROW_ALIGNMENT * strip_bytes), 1) * LANES, round_up(width, LANES))
    height = _block_rows(tokens, strip_bytes * columns // LANES, chip)
    (out,) = launch(
        kernel,
        name="tensor_core_sum_reduce",
        chip=chip,
        grid=(pl.cdiv(tokens, height), pl.cdiv(width, columns)),
        scalars=[jnp.asarray(factor, jnp.float32).reshape(1)],
        inputs=[(x, pl.BlockSpec((height, top_k, columns), lambda i, j, _: (i, jnp.int32(0), j)))],
        outputs=[
            (
                jax.ShapeDtypeStruct((tokens, width), x.dtype),
                pl.BlockSpec((height, columns), lambda i, j, _: (i, j)),
            )
        ],
    )
    return out


def scale_rows(
    x: Array,
    dtype: DTypeLike,
    filled: Array,
    multipliers: Array,
    out: Array | None,
    result: jax.ShapeDtypeStruct,
    *,
    chip: pltpu.TpuInfo,
) -> Array:
    """`x` holds rows of `dtype`, plain or packed. Blocks of `out` with no filled row are left untouched."""
    rows, width = result.shape
    columns = min(_MOST_COLUMNS, round_up(width, 2 * LANES))
    height = _block_rows(rows, 4 * columns, chip)
    tiles = jnp.arange(pl.cdiv(rows, height), dtype=jnp.int32)
    tile_count: int | Array = len(tiles)
    if out is not None:
        is_idle = ~jnp.pad(filled, (0, -rows % height)).reshape(-1, height).any(axis=1)
        tiles = jnp.argsort(is_idle, stable=True).astype(jnp.int32)
        tile_count = jnp.maximum((~is_idle).sum(dtype=jnp.int32), 1)

    def kernel(_: Ref, x: Ref, factors: Ref, earlier: Ref | None, out: Ref) -> None:
        values = load_columns(x, slice(None), 0, columns, dtype).astype(jnp.float32) * factors[:, :1]
        kept = 0.0 if earlier is None else earlier[...].astype(jnp.float32)
        is_filled = jnp.broadcast_to(factors[:, 1:], values.shape) > 0
        out[...] = saturate(jnp.where(is_filled, values, kept), out.dtype)

    def block(block_width: int) -> pl.BlockSpec:
        return pl.BlockSpec((height, block_width), lambda j, i, tiles: (tiles[i], j))

    factors = jnp.stack([multipliers, filled.astype(jnp.float32)], axis=1)
    (out,) = launch(
        kernel,
        name="tensor_core_scale_rows",
        chip=chip,
        grid=(pl.cdiv(width, columns), tile_count),
        scalars=[tiles],
        inputs=[
            (x, block(columns * bits(dtype) // bits(x.dtype))),
            (factors, pl.BlockSpec((height, 2), lambda j, i, tiles: (tiles[i], jnp.int32(0)))),
            (out, None if out is None else block(columns)),
        ],
        outputs=[(result, block(columns))],
        aliases={} if out is None else {2: 0},
    )
    return out
