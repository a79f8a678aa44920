"""Brings a matmul's operands into the form that the kernel reads, and picks its tiles."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tpu_moe_kernels.hopper import packing
from tpu_moe_kernels.hopper.gmm import kernel, tiles
from tpu_moe_kernels.hopper.gmm.weights import as_operand, smem_bytes
from tpu_moe_kernels.operands import Rows, ScaledRows, Weight
from tpu_moe_kernels.xla import FP8, decode, dequantize_rows

Report = Callable[[str, str], None]


def readable_weight(weight: Weight, dtype: Any, report: Report) -> Weight:
    if packing.is_packed(weight):
        return weight
    if packing.can_pack(weight):
        report("weight_copy", "the weights are packed on every call; call Experts.pack() once")
        return packing.pack(weight)
    assert weight.scale is not None and weight.block_shape is not None
    report("weight_copy", f"scale blocks of {weight.block_shape[0]} rows are decoded on every call; use a multiple of 8")
    values = decode(weight.values, weight.scale, weight.zero_point, weight.global_scale, weight.block_shape)
    fields = {name: getattr(weight, name) for name in ("bias", "first_expert", "depth", "width", "first_column")}
    return packing.pack(Weight(values=values.astype(dtype), **fields))


def row_dtype(lhs: Rows, weights: tuple[Weight, ...]) -> Any:
    """The 16-bit dtype in which the matmul runs if it cannot run in fp8."""
    if not isinstance(lhs, ScaledRows):
        return lhs.dtype
    return next((weight.values.dtype for weight in weights if weight.scale is None), jnp.bfloat16)


def readable_rows(lhs: Rows, row_scale: Any, weights: tuple[Weight, ...], report: Report) -> tuple[Rows, Any]:
    suits_fp8_units = all(w.values.dtype == FP8 and packing.scale_kind(w) != "group" for w in weights)
    if isinstance(lhs, ScaledRows) and not suits_fp8_units:
        report("xla_dequantize_rows", "the fp8 matrix units need fp8 weights, scaled by column or in whole blocks")
        lhs = dequantize_rows(lhs).astype(row_dtype(lhs, weights))

    def in_whole_vectors(values: jax.Array) -> jax.Array:
        return packing.pad_to(values, packing.round_up(values.shape[1], 16 // values.dtype.itemsize))

    if isinstance(lhs, ScaledRows):
        return ScaledRows(in_whole_vectors(lhs.values), lhs.scale), row_scale
    return in_whole_vectors(lhs), row_scale


def choose_tiles(inputs: kernel.Inputs, out_dtype: Any, sm_count: int) -> tiles.Tiles:
    operands = inputs._replace(weights=jax.eval_shape(lambda weights: tuple(map(as_operand, weights)), inputs.weights))
    problem = tiles.Problem(
        rows=inputs.rows,
        groups=len(inputs.group_sizes),
        depth=inputs.weights[0].depth,
        width=inputs.weights[0].width,
        weights=len(inputs.weights),
        weight_bits=min(jax.dtypes.itemsize_bits(packing.code_dtype(weight)) for weight in inputs.weights),
        fp8_rows=isinstance(inputs.lhs, ScaledRows),
        fp8_out=out_dtype == FP8,
        sm_count=sm_count,
    )
    return tiles.choose(problem, lambda candidate: smem_bytes(kernel.scratch_types(operands, candidate, out_dtype)))
