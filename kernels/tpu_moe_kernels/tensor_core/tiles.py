"""Chooses the grouped matmul's tiles with a small cost model: the fastest of those that fit VMEM."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from tpu_moe_kernels.operands import Weight
from tpu_moe_kernels.sizes import bits, round_up
from tpu_moe_kernels.tensor_core.chip import LANES, block_bytes, row_multiple, vmem_budget
from tpu_moe_kernels.tensor_core.decode import slab_depth
from tpu_moe_kernels.tensor_core.layout import columns_per_scale, rows_per_scale
from tpu_moe_kernels.tensor_core.visits import most_visits

ROW_ALIGNMENT = 32  # the rows of an 8-bit vector register, and so a whole number of every wider one
BIAS_ROWS = 32  # experts whose biases are fetched together, since a block cannot be one row of a matrix

_STEP_SECONDS = 0.4e-6  # the assumed cost of a grid step, which keeps tiles from being needlessly small
_FLOAT32_PASSES = 6  # bfloat16 passes in a full-precision product
_UNHIDDEN_SHARE = 0.1  # of the shorter of transfers and arithmetic, since they never overlap perfectly


@dataclass(frozen=True)
class Tiles:
    rows: int
    depth: int
    columns: int
    pass_rows: tuple[int, ...]  # the heights, ascending, in which a visit may multiply its rows

    def __str__(self) -> str:
        passes = " or ".join(map(str, self.pass_rows))
        return f"tiles of {self.rows} x {self.depth} x {self.columns}, {passes} rows a pass"


@dataclass(frozen=True)
class Problem:
    """The sizes of one call. Only the shapes and types of the weights' arrays are read."""

    rows: int
    groups: int
    weights: tuple[Weight, ...]
    lhs_dtype: DTypeLike
    out_dtype: DTypeLike
    chip: pltpu.TpuInfo
    column_multiple: int = LANES
    lhs_parts: int = 1  # the runs of lhs's columns, if each weight has its own

    @property
    def depth(self) -> int:
        return self.weights[0].depth

    @property
    def width(self) -> int:
        return self.weights[0].width


def choose_tiles(problem: Problem) -> Tiles:
    """Splits the depth only if it must: with the whole depth in VMEM, each expert's weights are read once."""
    for depth in _depths(problem):
        fitting = [t for t in _tiles(problem, depth) if vmem_bytes(problem, t) <= vmem_budget(problem.chip)]
        if fitting:
            return min(fitting, key=lambda tiles: _seconds(problem, tiles))
    raise ValueError(
        f"no tile of a [{problem.depth}, {problem.width}] weight with block_shape="
        f"{problem.weights[0].block_shape} fits the chip's VMEM; use scale blocks of fewer rows"
    )


def vmem_bytes(problem: Problem, tiles: Tiles) -> int:
    """Two buffers for each block, the accumulators, and the values that are alive during a pass."""
    blocks = problem.lhs_parts * block_bytes(tiles.rows, tiles.depth, problem.lhs_dtype)
    blocks += block_bytes(tiles.rows, tiles.columns, problem.out_dtype)
    blocks += 2 * block_bytes(tiles.rows, 1, jnp.float32)  # row_scale, and the output's scales
    if bits(problem.lhs_dtype) == 8:
        blocks += block_bytes(tiles.rows, -(-problem.depth // LANES), jnp.float32)
    product = block_bytes(tiles.pass_rows[-1], tiles.columns, jnp.float32)
    held = product
    for weight in problem.weights:
        blocks += block_bytes(tiles.depth, tiles.columns, weight.values.dtype)
        if weight.bias is not None:
            blocks += block_bytes(BIAS_ROWS, tiles.columns, weight.bias.dtype)
        for array in (weight.scale, weight.zero_point):
            if array is not None:
                down, across = scale_block(weight, tiles)
                blocks += block_bytes(down, across, array.dtype)
                held += block_bytes(down, tiles.columns, jnp.float32)
        slab = min(tiles.depth, slab_depth(weight, problem.lhs_dtype, problem.chip))
        held += product + block_bytes(tiles.pass_rows[-1], slab, jnp.float32)
        if weight.values.dtype != jnp.bfloat16:  # decoded, or split into bfloat16 terms
            held += block_bytes(slab, tiles.columns, jnp.float32)
        if tiles.depth < problem.depth:
            held += block_bytes(tiles.rows, tiles.columns, jnp.float32)
    return 2 * blocks + held


def scale_block(weight: Weight, tiles: Tiles) -> tuple[int, int]:
    """The scales that a visit fetches. Of blocks wider than a column there are few, so it takes them all."""
    assert weight.scale is not None
    down = -(-tiles.depth // (rows_per_scale(weight) or tiles.depth))
    return down, tiles.columns if columns_per_scale(weight) == 1 else weight.scale.shape[2]


def _depths(problem: Problem) -> Iterator[int]:
    yield problem.depth
    # A part of the depth must be whole vector registers of packed fp8 rows, and of the scales too.
    multiple = 4 * LANES
    for weight in problem.weights:
        for array in (weight.scale, weight.zero_point):
            if array is not None and (block_rows := rows_per_scale(weight)):
                multiple = math.lcm(multiple, block_rows * row_multiple(array.dtype))
    depth = problem.depth
    while depth > multiple:
        depth = round_up(-(-depth // 2), multiple)
        yield depth


def _tiles(problem: Problem, depth: int) -> Iterator[Tiles]:
    all_rows = round_up(problem.rows, ROW_ALIGNMENT)
    heights = (32, 128) if problem.rows <= 32 * problem.groups else (128, 256)
    step = problem.column_multiple
    for rows in sorted({min(rows, all_rows) for rows in (128, 256, 512, 1024)}):
        pass_rows = tuple(sorted({min(height, rows) for height in heights}))
        for columns in range(step, round_up(problem.width, step) + 1, step):
            # A block starts at a multiple of its own width.
            if all(weight.first_column % columns == 0 for weight in problem.weights):
                yield Tiles(rows, depth, columns, pass_rows)


def _seconds(problem: Problem, tiles: Tiles) -> float:
    """A figure for ranking tiles, with the rows spread evenly over the groups. It predicts no real time."""
    chip = problem.chip
    visits = most_visits(problem.rows, problem.groups, tiles.rows)
    depth_steps = -(-problem.depth // tiles.depth)
    weight_block = sum(tiles.depth * tiles.columns * bits(w.values.dtype) / 8 for w in problem.weights)
    lhs_block = problem.lhs_parts * tiles.rows * tiles.depth * bits(problem.lhs_dtype) / 8
    if depth_steps == 1:
        fetched = (
            min(problem.groups, problem.rows) * weight_block + -(-problem.rows // tiles.rows) * lhs_block
        )
    else:
        fetched = visits * depth_steps * (weight_block + lhs_block)
    stored = problem.rows * tiles.columns * bits(problem.out_dtype) / 8

    multiplied_rows = problem.rows + visits * tiles.pass_rows[0] / 2
    columns = round_up(tiles.columns, chip.mxu_column_size) * len(problem.weights)
    products = multiplied_rows * problem.depth * columns
    column_tile = pipeline_seconds(chip, fetched + stored, products, problem.lhs_dtype, visits * depth_steps)
    column_tiles_a_core = -(-problem.width // (tiles.columns * chip.num_cores))
    first_fetch = (weight_block + lhs_block) / chip.mem_bw_bytes_per_second
    return first_fetch + column_tiles_a_core * column_tile


def pipeline_seconds(
    chip: pltpu.TpuInfo, moved_bytes: float, products: float, dtype: DTypeLike, steps: float
) -> float:
    """For grid steps whose transfers overlap their multiply-adds of `dtype`."""
    transfers = moved_bytes / chip.mem_bw_bytes_per_second
    arithmetic = 2 * (_FLOAT32_PASSES if bits(dtype) == 32 else 1) * products / chip.bf16_ops_per_second
    return max(transfers, arithmetic) + _UNHIDDEN_SHARE * min(transfers, arithmetic) + steps * _STEP_SECONDS
