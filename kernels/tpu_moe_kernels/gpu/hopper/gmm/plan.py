"""Pads a matmul's rows as the kernel reads them, and picks its tiles."""

import dataclasses
from typing import Any

import jax
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.hopper.gmm import kernel, tiles
from tpu_moe_kernels.gpu.hopper.gmm.weights import as_operand
from tpu_moe_kernels.gpu.hopper.layout import SLAB, SLICE
from tpu_moe_kernels.interface.operands import OneToken, Rows, ScaledRows
from tpu_moe_kernels.interface.rows import FP8
from tpu_moe_kernels.interface.sizes import bits, pad_to, round_up
from tpu_moe_kernels.interface.weight import Transposed, Weights


def padded(lhs: Rows, weights: Weights) -> tuple[Rows, Weights]:
    """Rows in whole vectors of 16 bytes, or in whole slabs for each part of a `Transposed`."""
    if isinstance(lhs, ScaledRows):
        return ScaledRows(_in_whole_vectors(lhs.values), lhs.scale), weights
    if not isinstance(weights[0], Transposed):
        return _in_whole_vectors(lhs), weights
    parts = tuple(part.replace(width=round_up(part.width, SLAB)) for part in weights[0].parts)
    return pad_parts(lhs, len(parts)), (Transposed(parts),)


def pad_parts(rows: Array, parts: int) -> Array:
    """Pads each of `parts` equal runs of columns to whole slabs."""
    width = rows.shape[1] // parts
    return pad_to(rows.reshape(len(rows), parts, width), round_up(width, SLAB)).reshape(len(rows), -1)


def _in_whole_vectors(rows: Array) -> Array:
    return pad_to(rows, round_up(rows.shape[1], 16 // rows.dtype.itemsize))


def choose_tiles(inputs: kernel.Inputs, sm_count: int) -> tiles.Tiles:
    first = inputs.weights[0]
    stored: Any = first.parts if isinstance(first, Transposed) else inputs.weights
    widths = [bits(weight.format.codes) if weight.format.is_quantized else 16 for weight in stored]
    # Past the end of 8-bit codes TMA finds the next expert, where for other weights it gives zeros.
    whole_steps = round_up(first.depth, SLICE) if 8 in widths else None
    matmul = tiles.Matmul(
        rows=inputs.rows,
        groups=inputs.experts,
        depth=first.depth,
        width=first.width,
        weights=len(inputs.weights),
        weight_bits=min(widths),
        fp8_rows=isinstance(inputs.lhs, ScaledRows),
        fp8_out=inputs.epilogue.out_dtype == FP8,
        row_shares=_row_shares(inputs.groups),
        whole_steps=stored[0].width if isinstance(first, Transposed) else whole_steps,
        sm_count=sm_count,
    )
    operands = inputs._replace(weights=jax.eval_shape(lambda w: tuple(map(as_operand, w)), inputs.weights))

    def best(operands: kernel.Inputs, sums_like: tiles.Tiles | None = None) -> tiles.Tiles:
        return tiles.choose(matmul, lambda t: _smem_bytes(kernel.scratch_types(operands, t)), sums_like)

    # Saving the pre-activations may take SMEM, and must change no bit of the result.
    plain = best(operands._replace(epilogue=dataclasses.replace(inputs.epilogue, saved_dtype=None)))
    return plain if inputs.epilogue.saved_dtype is None else best(operands, plain)


def _row_shares(groups: Array | OneToken) -> tuple[float, ...]:
    """On an expert shard most rows belong to others. Many tokens' groups are random, so they get a range."""
    if isinstance(groups, OneToken):
        return (1,) if groups.expert_offset is None else (0.25, 0.125)
    return 1, 0.9, 0.8, 0.125


def _smem_bytes(types: Any) -> int:
    """Each SMEM allocation starts at a multiple of 1024 bytes."""
    buffers = [t for t in jax.tree.leaves(types) if not isinstance(t, plgpu.Barrier)]
    return sum(round_up(t.inner_aval.size * t.dtype.itemsize, 1024) for t in buffers)
