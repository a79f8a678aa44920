"""Chooses the grouped matmul's tiles with a small cost model: the fastest of those that fit VMEM."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.formats import Format
from tpu_moe_kernels.interface.operands import ROW_SCALE_WIDTH
from tpu_moe_kernels.interface.sizes import bits, round_up
from tpu_moe_kernels.interface.weight import Weight
from tpu_moe_kernels.tpu.layout import TpuLayout, aligned_blocks, columns_per_scale, rows_per_scale
from tpu_moe_kernels.tpu.tensor_core import one_hot, weight_ring
from tpu_moe_kernels.tpu.tensor_core.chip import LANES, SUBLANES, block_bytes, row_multiple, vmem_budget
from tpu_moe_kernels.tpu.tensor_core.decode import slab_depth
from tpu_moe_kernels.tpu.tensor_core.visits import most_visits

ROW_ALIGNMENT = 32  # the rows of an 8-bit vector register, and so a whole number of every wider one
BIAS_ROWS = 32  # experts whose biases are fetched together, since a block cannot be one row of a matrix

_STEP_SECONDS = 0.4e-6  # the assumed cost of a grid step, which keeps tiles from being needlessly small
_FLOAT32_PASSES = 6  # bfloat16 passes in a full-precision product
# Of the shorter of transfers and arithmetic, which never overlap perfectly; by the weights' buffers.
_UNHIDDEN_SHARE = {2: 0.1, weight_ring.BUFFERS: 0.05}
_LEAST_RING_BYTES = 256 << 10  # a smaller block arrives within a grid step's own cost


@dataclass(frozen=True)
class Tiles:
    rows: int
    depth: int
    columns: int
    pass_rows: tuple[int, ...]  # the heights, ascending, in which a visit may multiply its rows
    weight_buffers: int = 2

    def __str__(self) -> str:
        passes = " or ".join(map(str, self.pass_rows))
        size = f"{self.rows} x {self.depth} x {self.columns}"
        return f"tiles of {size}, {passes} rows a pass, {self.weight_buffers} weight buffers"


@dataclass(frozen=True)
class Matmul:
    """The sizes of one call. Only the shapes and types of the weights' arrays are read."""

    rows: int
    groups: int
    weights: tuple[Weight, ...]
    lhs_dtype: DTypeLike
    out_dtype: DTypeLike
    chip: pltpu.TpuInfo
    column_multiple: int = LANES
    lhs_parts: int = 1  # the runs of lhs's columns, if each weight has its own
    transposed: bool = False
    lhs_block: int = ROW_SCALE_WIDTH  # the columns that share a scale, in fp8 rows
    out_block: int = ROW_SCALE_WIDTH
    moved_routes: tuple[int, int] | None = None  # (T, K), if it gathers or reduces its rows; see `one_hot`

    @property
    def depth(self) -> int:
        return self.weights[0].depth

    @property
    def width(self) -> int:
        return self.weights[0].width


def choose_tiles(matmul: Matmul, extra_dtypes: tuple[DTypeLike, ...] = ()) -> Tiles | None:
    """`extra_dtypes` are those of further blocks of the result's shape: pre-activations and addends.

    The depth is split only if it must be: with all of it in VMEM, each expert's weights are read once.
    There is no tile only if the matmul has no room to move its rows, or to round a wide block to fp8.
    """
    depth = depth_in_vmem(replace(matmul, out_block=ROW_SCALE_WIDTH, moved_routes=None))
    assert depth is not None
    if matmul.moved_routes and depth < matmul.depth:
        return None
    budget = vmem_budget(matmul.chip)
    fitting = [t for t in _tiles(matmul, depth) if vmem_bytes(matmul, t, extra_dtypes) <= budget]
    return min(fitting, key=lambda tiles: _seconds(matmul, tiles), default=None)


def depth_in_vmem(matmul: Matmul) -> int | None:
    """The depth of a tile, or None if none fits. It leaves room for any epilogue's blocks.

    The order of the sum follows from it, so the result's bits must not depend on what is saved.
    """
    largest_epilogue = (jnp.float32,) * 2 * len(matmul.weights)
    for depth in _depths(matmul):
        if vmem_bytes(matmul, next(_tiles(matmul, depth)), largest_epilogue) <= vmem_budget(matmul.chip):
            return depth
    return None


def fits(format: Format, depth: int, dtype: DTypeLike, chip: pltpu.TpuInfo) -> bool:
    """Whether a gated matmul of this format has any tile. Only very tall scale blocks prevent it."""
    if not format.is_quantized:
        return True
    layout = TpuLayout(aligned_blocks(format, depth, LANES))
    blocks = 1, -(-depth // layout.blocks[0]), LANES
    arrays: dict[str, Any] = {
        "values": jax.ShapeDtypeStruct((1, depth, LANES), format.codes),
        "scale": jax.ShapeDtypeStruct(blocks, format.scale),
        "zero_point": None if format.zero_point is None else jax.ShapeDtypeStruct(blocks, format.zero_point),
        "bias": jax.ShapeDtypeStruct((1, LANES), jnp.float32),
    }
    weight = Weight(**arrays, depth=depth, width=LANES, format=format, layout=layout)
    return depth_in_vmem(Matmul(2**20, 1, (weight, weight), dtype, jnp.float32, chip)) is not None


def vmem_bytes(matmul: Matmul, tiles: Tiles, extra_dtypes: tuple[DTypeLike, ...] = ()) -> int:
    """The buffers of each block, the accumulators, and the values that are alive during a pass."""
    blocks = matmul.lhs_parts * block_bytes(tiles.rows, tiles.depth, matmul.lhs_dtype)
    blocks += sum(block_bytes(tiles.rows, tiles.columns, t) for t in (matmul.out_dtype, *extra_dtypes))
    blocks += 2 * block_bytes(tiles.rows, 1, jnp.float32)  # row_scale, and the output's scales
    if bits(matmul.lhs_dtype) == 8:
        blocks += block_bytes(tiles.rows, -(-matmul.depth // LANES), jnp.float32)
    product = block_bytes(tiles.pass_rows[-1], tiles.columns, jnp.float32)
    held = product
    if matmul.moved_routes:
        tokens, top_k = matmul.moved_routes
        sources = one_hot.source_rows(tokens)
        blocks += block_bytes(sources, tiles.depth, matmul.lhs_dtype) + block_bytes(
            sources, tiles.columns, jnp.float32
        )
        held += one_hot.vmem_bytes(round_up(tokens, SUBLANES) * top_k, tiles.rows)
    for weight in matmul.weights:
        held += tiles.weight_buffers * block_bytes(tiles.depth, tiles.columns, weight.values.dtype)
        if weight.bias is not None:
            blocks += block_bytes(BIAS_ROWS, tiles.columns, weight.bias.dtype)
        for array in (weight.scale, weight.zero_point):
            if array is not None:
                down, across = scale_block(weight, tiles)
                blocks += block_bytes(down, across, array.dtype)
                held += block_bytes(down, tiles.columns, jnp.float32)
        slab = min(tiles.depth, slab_depth(weight, matmul.lhs_dtype, matmul.lhs_block, matmul.chip))
        held += product + block_bytes(tiles.pass_rows[-1], slab, jnp.float32)
        if weight.values.dtype != jnp.bfloat16:  # decoded, or split into bfloat16 terms
            held += block_bytes(slab, tiles.columns, jnp.float32)
        if tiles.depth < matmul.depth:
            held += block_bytes(tiles.rows, tiles.columns, jnp.float32)
    return 2 * blocks + held


def scale_block(weight: Weight, tiles: Tiles) -> tuple[int, int]:
    """The scales that a visit fetches. Of blocks wider than a column there are few, so it takes them all."""
    assert weight.scale is not None
    down = -(-tiles.depth // (rows_per_scale(weight) or tiles.depth))
    return down, tiles.columns if columns_per_scale(weight) == 1 else weight.scale.shape[2]


def _depths(matmul: Matmul) -> Iterator[int]:
    yield matmul.depth
    # A part of the depth must be whole vector registers of packed fp8 rows, and of the scales too.
    multiple = 4 * LANES
    for weight in matmul.weights:
        for array in (weight.scale, weight.zero_point):
            if array is not None and (block_rows := rows_per_scale(weight)):
                multiple = math.lcm(multiple, block_rows * row_multiple(array.dtype))
    depth = matmul.depth
    while depth > multiple:
        depth = round_up(-(-depth // 2), multiple)
        yield depth


def _tiles(matmul: Matmul, depth: int) -> Iterator[Tiles]:
    """The first is the smallest."""
    all_rows = round_up(matmul.rows, ROW_ALIGNMENT)
    row_counts = sorted({min(rows, all_rows) for rows in (128, 256, 512, 1024)})
    if matmul.moved_routes:  # one tile holds them all
        row_counts = [round_up(all_rows, min(all_rows, one_hot.CHUNK_ROWS))]
    # On an expert shard most rows are other shards', so there is always a short pass.
    heights = (32, 128) if matmul.rows <= 64 * matmul.groups else (32, 128, 256)
    step = matmul.column_multiple
    for rows, columns in itertools.product(row_counts, range(step, round_up(matmul.width, step) + 1, step)):
        # A block starts at a multiple of its own width, and holds all the columns that share a scale.
        is_aligned = all(weight.first_column % columns == 0 for weight in matmul.weights)
        if is_aligned and (columns % matmul.out_block == 0 or columns >= matmul.width):
            tiles = Tiles(rows, depth, columns, tuple(sorted({min(height, rows) for height in heights})))
            yield tiles
            if _suits_the_ring(matmul, tiles):
                yield replace(tiles, weight_buffers=weight_ring.BUFFERS)


def _suits_the_ring(matmul: Matmul, tiles: Tiles) -> bool:
    """Its copies cannot overhang the array, and one core must take all the column tiles in order."""
    is_whole = tiles.depth == matmul.depth and matmul.depth % LANES == 0 and matmul.width % tiles.columns == 0
    is_large = block_bytes(tiles.depth, tiles.columns, matmul.weights[0].values.dtype) >= _LEAST_RING_BYTES
    return is_whole and is_large and matmul.chip.num_cores == 1 and not matmul.transposed


def _seconds(matmul: Matmul, tiles: Tiles) -> float:
    """A figure for ranking tiles, with the rows spread evenly over the groups. It predicts no real time."""
    chip = matmul.chip
    visits = most_visits(matmul.rows, matmul.groups, tiles.rows)
    depth_steps = -(-matmul.depth // tiles.depth)
    weight_block = sum(tiles.depth * tiles.columns * bits(w.values.dtype) / 8 for w in matmul.weights)
    lhs_block = matmul.lhs_parts * tiles.rows * tiles.depth * bits(matmul.lhs_dtype) / 8
    if depth_steps == 1:
        fetched = min(matmul.groups, matmul.rows) * weight_block + -(-matmul.rows // tiles.rows) * lhs_block
    else:
        fetched = visits * depth_steps * (weight_block + lhs_block)
    stored = matmul.rows * tiles.columns * bits(matmul.out_dtype) / 8

    multiplied_rows = matmul.rows + visits * tiles.pass_rows[0] / 2
    columns = round_up(tiles.columns, chip.mxu_column_size) * len(matmul.weights)
    products = multiplied_rows * matmul.depth * columns
    column_tile = pipeline_seconds(
        chip, fetched + stored, products, matmul.lhs_dtype, visits * depth_steps, tiles.weight_buffers
    )
    column_tiles_a_core = -(-matmul.width // (tiles.columns * chip.num_cores))
    first_fetch = (weight_block + lhs_block) / chip.mem_bw_bytes_per_second
    return first_fetch + column_tiles_a_core * column_tile


def pipeline_seconds(
    chip: pltpu.TpuInfo, moved_bytes: float, products: float, dtype: DTypeLike, steps: float, buffers: int = 2
) -> float:
    """For grid steps whose transfers overlap their multiply-adds of `dtype`."""
    transfers = moved_bytes / chip.mem_bw_bytes_per_second
    arithmetic = 2 * (_FLOAT32_PASSES if bits(dtype) == 32 else 1) * products / chip.bf16_ops_per_second
    unhidden = _UNHIDDEN_SHARE[buffers] * min(transfers, arithmetic)
    return max(transfers, arithmetic) + unhidden + steps * _STEP_SECONDS
