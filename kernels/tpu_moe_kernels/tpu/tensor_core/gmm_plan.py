"""What is decided about a grouped matmul before it is traced."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.operands import ROW_SCALE_WIDTH, Epilogue
from tpu_moe_kernels.interface.rows import FP8
from tpu_moe_kernels.interface.weight import Transposed, Weight, Weights
from tpu_moe_kernels.tpu.tensor_core.chip import LANES
from tpu_moe_kernels.tpu.tensor_core.tiles import Matmul, Tiles, choose_tiles

NAME = "tensor_core_gmm"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything static about a call."""

    chip: pltpu.TpuInfo
    tiles: Tiles
    rows: int
    lhs_dtype: DTypeLike
    lhs_block: int
    name: str
    out_words: int | None  # the width of the result, if it is packed bfloat16
    transposed: bool


def plan_gmm(
    groups: int,
    weights: Weights,
    epilogue: Epilogue,
    *,
    chip: pltpu.TpuInfo,
    rows: int,
    lhs_dtype: DTypeLike,
    lhs_block: int = ROW_SCALE_WIDTH,
    out_words: int | None = None,
    moved_routes: tuple[int, int] | None = None,
) -> Plan | None:
    """None if no tile fits; see `choose_tiles`. The options are those of `Matmul` and `Plan`."""
    lhs_dtype, out_dtype = jnp.dtype(lhs_dtype), jnp.dtype(epilogue.out_dtype)
    column_multiple = LANES if out_words is None else 2 * LANES
    transposed, matrices = isinstance(weights[0], Transposed), as_multiplied(weights)
    matmul = Matmul(
        *(rows, groups, matrices, lhs_dtype, out_dtype, chip, column_multiple),
        lhs_parts=len(matrices) if transposed else 1,
        transposed=transposed,
        lhs_block=lhs_block,
        out_block=epilogue.out_block if out_dtype == FP8 else ROW_SCALE_WIDTH,
        moved_routes=moved_routes,
    )
    saved = () if epilogue.saved_dtype is None else (epilogue.saved_dtype,) * len(weights)
    tiles = choose_tiles(matmul, (*saved, *(addend.dtype for addend in epilogue.addends or ())))
    if tiles is None:
        return None
    return Plan(
        chip=chip,
        tiles=tiles,
        lhs_block=lhs_block,
        rows=rows,
        lhs_dtype=lhs_dtype,
        name=NAME if epilogue.activation is None else f"{NAME}_activation",
        out_words=out_words,
        transposed=transposed,
    )


def as_multiplied(weights: Any) -> tuple[Weight, ...]:
    """Transposed weights get the depth and width of their transposes. Their arrays stay as they are."""
    if not isinstance(weights[0], Transposed):
        return weights
    return tuple(
        replace(w, depth=w.width, width=w.depth, first_column=0, bias=None) for w in weights[0].parts
    )
