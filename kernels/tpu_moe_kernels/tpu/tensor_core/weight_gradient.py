"""The grouped matmul's weight gradient on a TensorCore. For each part of rhs's columns, in float32:

    out[g] = lhs[rows of g].T @ rhs[rows of g]

The grid is (tile of the result, visit), where a visit is one group's share of one row tile, as in `gmm`.
A group's sum stays in VMEM while its visits pass, and is written once. An empty group has one idle visit,
which writes its zeros. The two cores of a v5p take different tiles of the result.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.sizes import bits, round_up
from tpu_moe_kernels.tpu.tensor_core import tiles
from tpu_moe_kernels.tpu.tensor_core.chip import (
    LANES,
    Ref,
    block_bytes,
    launch,
    precision,
    row_multiple,
    vmem_budget,
)
from tpu_moe_kernels.tpu.tensor_core.row_formats import columns_from, load_columns
from tpu_moe_kernels.tpu.tensor_core.visits import Visits, plan_visits

NAME = "tensor_core_weight_gradient"

_TILE_ROWS = 1024
_MOST_TILE_COLUMNS = 4096


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything static about a call. Pairs are for (lhs, one part of rhs)."""

    chip: pltpu.TpuInfo
    rows: int
    groups: int
    widths: tuple[int, int]
    packing: tuple[int, int]  # the columns in each element of the array
    parts: int
    dtype: DTypeLike
    out_dtype: DTypeLike
    tile: tuple[int, int] = (LANES, LANES)

    @property
    def tile_rows(self) -> int:
        return min(_TILE_ROWS, round_up(self.rows, tiles.ROW_ALIGNMENT))

    @property
    def pass_rows(self) -> int:
        return min(self.tile_rows, 128 if self.rows <= 128 * self.groups else 256)

    @property
    def grid(self) -> tuple[int, int]:
        return pl.cdiv(self.widths[0], self.tile[0]), pl.cdiv(self.widths[1], self.tile[1])

    def __str__(self) -> str:
        return f"tiles of {self.tile[0]} x {self.tile_rows} x {self.tile[1]}, {self.pass_rows} rows a pass"


def plan_weight_gradient(**sizes: Any) -> Plan:
    """The `Plan` with the fastest tile of those that fit VMEM."""
    plan = Plan(**sizes)
    plans = (replace(plan, tile=tile) for tile in itertools.product(_columns(plan, 0), _columns(plan, 1)))
    return min((p for p in plans if _vmem_bytes(p) <= vmem_budget(plan.chip)), key=_seconds)


def _columns(plan: Plan, side: int) -> Iterator[int]:
    width, step = plan.widths[side], LANES * plan.packing[side]
    for columns in range(step, min(round_up(width, step), _MOST_TILE_COLUMNS) + 1, step):
        # Each part is read in place if it starts at a whole number of tiles.
        if side == 0 or plan.parts == 1 or width % step or width % columns == 0:
            yield columns


def _vmem_bytes(plan: Plan) -> int:
    """Two buffers for each block, the accumulators, and the values that are alive during a pass."""
    across = plan.tile[0] + plan.parts * plan.tile[1]
    blocks = block_bytes(plan.tile_rows, across, plan.dtype) + plan.parts * block_bytes(
        *plan.tile, plan.out_dtype
    )
    sums = (plan.parts + 1) * block_bytes(*plan.tile, jnp.float32)
    return 2 * blocks + sums + 2 * block_bytes(plan.pass_rows, across, jnp.float32)


def _seconds(plan: Plan) -> float:
    """A figure for ranking tiles. It predicts no real time."""
    chip, (down, across) = plan.chip, plan.tile
    moved_bits = plan.rows * (down + plan.parts * across) * bits(plan.dtype)
    moved_bits += plan.groups * plan.parts * down * across * bits(plan.out_dtype)
    rows = plan.rows + plan.groups * plan.pass_rows / 2
    products = rows * down * plan.parts * round_up(across, chip.mxu_column_size)
    steps = plan.rows / plan.tile_rows + plan.groups
    tiles_a_core = pl.cdiv(plan.grid[0] * plan.grid[1], chip.num_cores)
    return tiles_a_core * tiles.pipeline_seconds(chip, moved_bits / 8, products, plan.dtype, steps)


@functools.partial(jax.jit, static_argnames="plan")
def weight_gradient(
    lhs: Array, rhs: Array, group_sizes: Array, first_row: Array | None = None, *, plan: Plan
) -> tuple[Array, ...]:
    """`Backend.weight_gradient`. Either side may be packed, and padded in rows and columns."""
    start, no_experts = 0 if first_row is None else first_row, jnp.zeros(1, jnp.int32)
    visits, visit_count = plan_visits(
        group_sizes, start, no_experts, plan.rows, plan.tile_rows, empty_too=True
    )

    def position(tile: Array, side: int) -> Array:
        return (lax.div, lax.rem)[side](tile, jnp.int32(plan.grid[1]))

    def rows_of(array: Array, side: int, part: int = 0) -> tuple[Array, pl.BlockSpec]:
        columns, width = plan.tile[side] // plan.packing[side], plan.widths[side]
        array, first_block = columns_from(array, part * width, width, columns)
        return array, pl.BlockSpec(
            (plan.tile_rows, columns),
            lambda tile, visit, visits: (visits.tile[visit], first_block + position(tile, side)),
        )

    out = jax.ShapeDtypeStruct((plan.groups, *plan.widths), plan.out_dtype)
    out_block = pl.BlockSpec(
        (None, *plan.tile),
        lambda tile, visit, visits: (visits.group[visit], position(tile, 0), position(tile, 1)),
    )
    return tuple(
        launch(
            functools.partial(_kernel, plan),
            name=NAME,
            chip=plan.chip,
            grid=(plan.grid[0] * plan.grid[1], visit_count),
            scalars=(visits,),
            inputs=[rows_of(lhs, 0), *(rows_of(rhs, 1, part) for part in range(plan.parts))],
            outputs=[(out, out_block)] * plan.parts,
            scratch=[pltpu.VMEM(plan.tile, jnp.float32)] * plan.parts,
            cost=pl.CostEstimate(
                flops=2 * plan.rows * plan.parts * plan.widths[0] * plan.widths[1],
                bytes_accessed=lhs.nbytes + rhs.nbytes + plan.parts * out.size * out.dtype.itemsize,
                transcendentals=0,
            ),
        )
    )


def _kernel(plan: Plan, visits: Visits, lhs: Ref, *refs: Ref) -> None:
    rhs, outs, sums = (refs[i * plan.parts : (i + 1) * plan.parts] for i in range(3))
    visit = pl.program_id(1)
    group, first_row = visits.group[visit], visits.tile[visit] * plan.tile_rows
    group_start, group_end = visits.bounds[group] - first_row, visits.bounds[group + 1] - first_row
    start, end = jnp.maximum(group_start, 0), jnp.minimum(group_end, plan.tile_rows)
    alignment, height = row_multiple(plan.dtype), plan.pass_rows
    aligned_start = start & -alignment

    @pl.when(group_start >= 0)
    def _() -> None:
        for total in sums:
            total[...] = jnp.zeros_like(total)

    @pl.loop(jnp.int32(0), jnp.where(start < end, pl.cdiv(end - aligned_start, jnp.int32(height)), 0))
    def _(index: Array) -> None:
        first = aligned_start + index * height
        # At the tile's end the pass slides back, over rows that it then leaves out.
        top = pl.multiple_of(jnp.minimum(first, plan.tile_rows - height), alignment)

        def own_rows(ref: Ref, columns: int) -> Array:
            """Both sides are masked, since zero times another group's NaN is NaN."""
            values = load_columns(ref, pl.ds(top, height), 0, columns, plan.dtype).astype(jnp.float32)
            row = top + lax.broadcasted_iota(jnp.int32, values.shape, 0)
            return jnp.where((row >= jnp.maximum(first, start)) & (row < end), values, 0)

        left = own_rows(lhs, plan.tile[0]).T.astype(plan.dtype)
        for part, total in zip(rhs, sums, strict=True):
            right = own_rows(part, plan.tile[1]).astype(plan.dtype)
            total[...] += jnp.dot(
                left, right, precision=precision(plan.dtype), preferred_element_type=jnp.float32
            )

    @pl.when(group_end <= plan.tile_rows)
    def _() -> None:
        for out, total in zip(outs, sums, strict=True):
            out[...] = total[...].astype(out.dtype)
