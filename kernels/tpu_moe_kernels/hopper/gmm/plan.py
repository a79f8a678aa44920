"""Brings a matmul's operands into the form that the kernel reads, and picks its tiles."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.hopper import packing
from tpu_moe_kernels.hopper.gmm import kernel, tiles
from tpu_moe_kernels.hopper.gmm.weights import as_operand
from tpu_moe_kernels.hopper.packing import SLAB, SLICE
from tpu_moe_kernels.operands import Choices, Rows, ScaledRows, Transposed, Weight
from tpu_moe_kernels.sizes import pad_to, round_up
from tpu_moe_kernels.xla import FP8, decode, dequantize_rows

Report = Callable[[str, str], None]


def readable(lhs: Rows, weights: tuple[Any, ...], report: Report) -> tuple[Rows, tuple[Any, ...]]:
    """Copies whichever operands the kernel cannot read as they are, and reports the costly copies."""
    if isinstance(weights[0], Transposed):
        assert not isinstance(lhs, ScaledRows)
        parts = [_readable_weight(part, lhs.dtype, report) for part in weights[0].parts]
        whole_slabs = tuple(dataclasses.replace(part, width=round_up(part.width, SLAB)) for part in parts)
        return pad_parts(lhs, len(parts)), (Transposed(whole_slabs),)

    # The dtype that the matmul runs in, unless that is fp8.
    float_dtypes = [weight.values.dtype for weight in weights if weight.scale is None]
    dtype = [*float_dtypes, jnp.bfloat16][0] if isinstance(lhs, ScaledRows) else lhs.dtype
    weights = tuple(_readable_weight(weight, dtype, report) for weight in weights)
    if not isinstance(lhs, ScaledRows):
        return _in_whole_vectors(lhs), weights
    if all(weight.values.dtype == FP8 and packing.scale_kind(weight) != "group" for weight in weights):
        return ScaledRows(_in_whole_vectors(lhs.values), lhs.scale), weights
    report(
        "xla_dequantize_rows", "the fp8 matrix units need fp8 weights, scaled by column or in whole blocks"
    )
    return _in_whole_vectors(dequantize_rows(lhs).astype(dtype)), weights


def pad_parts(rows: Array, parts: int) -> Array:
    """Pads each of `parts` equal runs of columns to whole slabs."""
    width = rows.shape[1] // parts
    return pad_to(rows.reshape(len(rows), parts, width), round_up(width, SLAB)).reshape(len(rows), -1)


def _in_whole_vectors(rows: Array) -> Array:
    return pad_to(rows, round_up(rows.shape[1], 16 // rows.dtype.itemsize))


def _readable_weight(weight: Weight, dtype: Any, report: Report) -> Weight:
    if packing.is_packed(weight):
        return weight
    if packing.can_pack(weight):
        report("weight_copy", "the weights are packed on every call; call Experts.pack() once")
        return packing.pack(weight)
    assert weight.scale is not None and weight.block_shape is not None
    report(
        "weight_copy",
        f"blocks of {weight.block_shape[0]} rows are decoded on every call; use a multiple of 8",
    )
    values = decode(weight.values, weight.scale, weight.zero_point, weight.global_scale, weight.block_shape)
    unscaled: Any = dict.fromkeys(("scale", "zero_point", "global_scale", "block_shape"))
    return packing.pack(dataclasses.replace(weight, values=values.astype(dtype), **unscaled))


def choose_tiles(inputs: kernel.Inputs, out_dtype: Any, sm_count: int) -> tiles.Tiles:
    first = inputs.weights[0]
    stored: Any = first.parts if isinstance(first, Transposed) else inputs.weights
    bits = [jax.dtypes.itemsize_bits(packing.code_dtype(weight)) for weight in stored]
    # Past the end of 8-bit codes TMA finds the next expert, where for other weights it gives zeros.
    whole_steps = round_up(first.depth, SLICE) if 8 in bits else None
    problem = tiles.Problem(
        rows=inputs.rows,
        groups=inputs.experts,
        depth=first.depth,
        width=first.width,
        weights=len(inputs.weights),
        weight_bits=min(bits),
        fp8_rows=isinstance(inputs.lhs, ScaledRows),
        fp8_out=out_dtype == FP8,
        row_shares=_row_shares(inputs.groups),
        whole_steps=stored[0].width if isinstance(first, Transposed) else whole_steps,
        sm_count=sm_count,
    )
    operands = inputs._replace(weights=jax.eval_shape(lambda w: tuple(map(as_operand, w)), inputs.weights))
    return tiles.choose(
        problem, lambda candidate: _smem_bytes(kernel.scratch_types(operands, candidate, out_dtype))
    )


def _row_shares(groups: Array | Choices) -> tuple[float, ...]:
    """On an expert shard most rows belong to others. Many tokens' groups are random, so they get a range."""
    if isinstance(groups, Choices):
        return (1,) if groups.expert_offset is None else (0.25, 0.125)
    return 1, 0.9, 0.8, 0.125


def _smem_bytes(types: Any) -> int:
    """Each SMEM allocation starts at a multiple of 1024 bytes."""
    buffers = [t for t in jax.tree.leaves(types) if not isinstance(t, plgpu.Barrier)]
    return sum(round_up(t.inner_aval.size * t.dtype.itemsize, 1024) for t in buffers)
