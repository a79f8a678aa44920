"""The two forms of rows besides plain ones, as a kernel reads and writes them.

Packed rows hold p = 32 / bits columns to an int32, so that a SparseCore can move one row alone: word
`g * 128 + j` has column `(g * p + i) * 128 + j` in its i-th field. Fields are whole vector registers
apart, so packing moves nothing between lanes.

Scaled rows are fp8, with a float32 scale for each 128 columns. To share a gather with the values, the scales
are joined to the rows' ends, as further columns that pack into one word each.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.operands import ROW_SCALE_WIDTH, ScaledRows
from tpu_moe_kernels.interface.rows import FP8_MAX, SMALLEST_SCALE
from tpu_moe_kernels.interface.sizes import bits, pad_to, round_up
from tpu_moe_kernels.tpu.sparse_core.words import unpack_columns
from tpu_moe_kernels.tpu.tensor_core.chip import LANES, Ref


def columns_from(array: Array, first: int, width: int, block_width: int) -> tuple[Array, int]:
    """An array that holds `width` columns from `first`, and the block that they start at.

    It is a copy only if they would start inside a block.
    """
    if first % block_width:
        return array[..., first : first + width], 0
    return array, first // block_width


def load_columns(ref: Ref, rows: object, start: int, stop: int, dtype: DTypeLike) -> Array:
    """Columns `start` (a multiple of 128) to `stop` of rows of `dtype`, which `ref` may hold packed."""
    if ref.dtype == dtype:
        return ref[rows, start:stop]
    field_bits = bits(dtype)
    strips = []
    for column in range(start, stop, LANES):
        group, field = divmod(column // LANES, 32 // field_bits)
        words = ref[rows, group * LANES : (group + 1) * LANES] >> (field * field_bits)
        strips.append(pltpu.bitcast(words.astype(f"int{field_bits}"), dtype))
    return jnp.concatenate(strips, axis=1)[:, : stop - start]


def pack_bfloat16(values: Array) -> Array:
    """float32 `[R, C]` as packed bfloat16, int32 `[R, C / 2]`. C is a multiple of 256."""
    halves = pltpu.bitcast(values.astype(jnp.bfloat16), jnp.int16).astype(jnp.int32)
    strips = [halves[:, column : column + LANES] for column in range(0, halves.shape[1], LANES)]
    words = [(low & 0xFFFF) | (high << 16) for low, high in zip(strips[::2], strips[1::2], strict=True)]
    return jnp.concatenate(words, axis=1)


def scale_for_fp8(values: Array, block: int) -> tuple[Array, Array]:
    """float32 `[R, C]` divided into fp8's range, still in float32, and the scales `[R, ceil(C / 128)]`."""
    rows, width = values.shape
    scales = jnp.zeros((rows, -(-width // ROW_SCALE_WIDTH)), jnp.float32)
    column_of_scale = lax.broadcasted_iota(jnp.int32, scales.shape, 1) * ROW_SCALE_WIDTH
    strips = []
    for column in range(0, width, block):
        strip = values[:, column : column + block]
        scale = jnp.maximum(jnp.abs(strip).max(axis=1, keepdims=True) / FP8_MAX, SMALLEST_SCALE)
        strips.append(jnp.clip(strip / scale, -FP8_MAX, FP8_MAX))
        scales = jnp.where(column_of_scale >= column, scale, scales)
    return jnp.concatenate(strips, axis=1), scales


def scale_words(width: int) -> tuple[int, int]:
    """For packed, joined rows of `width` values: the width and the index of the scales' block."""
    words = round_up(-(-width // ROW_SCALE_WIDTH), LANES)
    return words, -(-width // (4 * words))


def join_scales(rows: ScaledRows) -> Array:
    """The bytes of the values and then of the scales, as int8."""
    words, index = scale_words(rows.values.shape[1])
    scales = unpack_columns(pad_to(rows.scale.view(jnp.int32), words), jnp.int8, 4 * words)
    return jnp.concatenate([pad_to(rows.values.view(jnp.int8), 4 * words * index), scales], axis=1)
