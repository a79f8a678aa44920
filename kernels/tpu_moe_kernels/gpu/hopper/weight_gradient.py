"""The matmul that sums over each group's rows: `out[part][g] = lhs[rows of g].T @ rhs[rows of g, part]`.

Blocks are persistent, and a tile is 128 by 256 of one group's matrix. A producer warpgroup loads 64 rows
of both sides a step, and two consumers each accumulate and store half of the tile.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common import lanes
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.launch import launch
from tpu_moe_kernels.gpu.hopper import async_gather
from tpu_moe_kernels.gpu.hopper.layout import SLAB
from tpu_moe_kernels.gpu.hopper.ring import CONSUMER_REGISTERS, PRODUCER_REGISTERS, Position, Ring

NAME = "hopper_weight_gradient"
CONSUMERS = 2
TILE = (CONSUMERS * SLAB, 256)
STEP = 64
STAGES = 4
STORE_BYTES = 256  # of each row at a time


class Side(NamedTuple):
    values: Any  # an array of whole slabs; inside the kernel, its ref
    gather: Array | None = None  # row r is `values[gather[r] // top_k]`

    @property
    def suits_tma(self) -> bool:
        return self.gather is None and self.values.shape[0] % 8 == 0


class Tile(NamedTuple):
    group: Array
    start: Array  # of the group's rows
    end: Array
    part: Array
    corner: tuple[Array, Array]

    @property
    def first_row(self) -> Array:
        """Where the first step starts. TMA reads tiled rows in eights."""
        return self.start & -8

    @property
    def steps(self) -> Array:
        return jnp.where(self.end > self.start, (self.end - self.first_row + (STEP - 1)) >> 6, 0)


@functools.partial(jax.jit, static_argnames=("parts", "top_k", "out_dtype", "sm_count"))
def weight_gradient(
    lhs: Side, rhs: Side, bounds: Array, *, parts: int, top_k: int, out_dtype: Any, sm_count: int
) -> tuple[Array, ...]:
    """Group g has the rows from `bounds[g]` to `bounds[g + 1]`."""
    shape = len(bounds) - 1, lhs.values.shape[1], rhs.values.shape[1] // parts
    grid = shape[0], pl.cdiv(shape[1], TILE[0]), parts, pl.cdiv(shape[2], TILE[1])

    def body(
        sides: Sequence[Side], bounds_ref: Ref, *outs: Ref, stages: Sequence[Ref], ring: Ring, staging: Ref
    ) -> None:
        def for_each_tile(visit: Any, carry: Any) -> Any:
            def step(info: Any, carry: Any) -> Any:
                group, row, part, column = info.index
                tile = Tile(
                    group, bounds_ref[group], bounds_ref[group + 1], part, (row * TILE[0], column * TILE[1])
                )
                return visit(tile, carry)

            return plgpu.nd_loop(grid, collective_axes="block", init_carry=carry)(step)

        def produce() -> None:
            plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            ring.drain(
                for_each_tile(
                    functools.partial(_load_tile, sides, stages, ring, shape[2], top_k), Position.start()
                )
            )

        def consume() -> None:
            plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
            for_each_tile(functools.partial(_compute_tile, stages, ring, staging, outs), jnp.int32(0))
            plgpu.wait_smem_to_gmem(0)

        lax.cond(lax.axis_index("warpgroup") == CONSUMERS, produce, consume)

    def swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
        return plgpu.SMEM(shape, dtype, transforms=async_gather.swizzled(dtype))

    return launch(
        body,
        (lhs, rhs),
        bounds,
        name=NAME,
        out_type=(jax.ShapeDtypeStruct(shape, out_dtype),) * parts,
        blocks=sm_count,
        warpgroups=CONSUMERS + 1,
        scratch={
            "stages": [swizzled((STAGES, STEP, size), lhs.values.dtype) for size in TILE],
            "ring": Ring.types(STAGES, lhs.suits_tma + rhs.suits_tma, CONSUMERS),
            "staging": swizzled((CONSUMERS, SLAB, STORE_BYTES // jnp.dtype(out_dtype).itemsize), out_dtype),
        },
    )


def _load_tile(
    sides: Sequence[Side],
    stages: Sequence[Ref],
    ring: Ring,
    part_width: int,
    top_k: int,
    tile: Tile,
    position: Position,
) -> Position:
    first_columns = tile.corner[0], tile.part * part_width + tile.corner[1]
    gather = next((side.gather for side in sides if side.gather is not None), None)

    def rows_of(step: Array) -> Array:
        rows = tile.first_row + step * STEP + async_gather.row_numbers(STEP)
        return jnp.where((rows >= tile.start) & (rows < tile.end), rows, -1)

    def routes_of(step: Array) -> Array | None:
        rows = rows_of(step)
        return None if gather is None else lanes.load(gather, (rows,), lanes.strided(rows.shape))

    def load_side(
        side: Side, stage: Ref, column: Array, step: Array, routes: Any, slot: Array, barrier: Ref
    ) -> None:
        first_row = pl.multiple_of(tile.first_row + step * STEP, 8)

        def by_tma() -> None:
            window = side.values.at[
                pl.ds(first_row, STEP), pl.ds(pl.multiple_of(column, SLAB), stage.shape[2])
            ]
            plgpu.copy_gmem_to_smem(window, stage.at[slot], barrier)

        def by_rows() -> None:
            rows = rows_of(step)
            if side.gather is not None:
                rows = jnp.where(rows >= 0, lax.div(routes, jnp.int32(top_k)), -1)
            async_gather.start_rows(side.values, rows, column, stage, slot, clear=True)
            if side.suits_tma:
                plgpu.barrier_arrive(barrier)  # in TMA's place

        if side.suits_tma:
            # Other groups' rows may hold NaN, so a step that has any is zeroed on both sides.
            lax.cond((first_row >= tile.start) & (first_row + STEP <= tile.end), by_tma, by_rows)
        else:
            by_rows()

    def load_step(step: Array, state: tuple[Position, Any]) -> tuple[Position, Any]:
        position, routes = state
        next_routes = routes_of(step + 1)  # a step ahead, to hide the load

        def load(slot: Array, barrier: Ref) -> None:
            for side, stage, column in zip(sides, stages, first_columns, strict=True):
                load_side(side, stage, column, step, routes, slot, barrier)

        return ring.fill(position, load), next_routes

    return lax.fori_loop(0, tile.steps, load_step, (position, routes_of(jnp.int32(0))))[0]


def _compute_tile(
    stages: Sequence[Ref], ring: Ring, staging: Ref, outs: Sequence[Ref], tile: Tile, slot: Array
) -> Array:
    consumer = lax.axis_index("warpgroup")

    def accumulate(accumulator: Ref) -> tuple[Array, Array]:
        def use(slot: Array, _: None) -> None:
            lhs = stages[0].at[slot, :, pl.ds(consumer * SLAB, SLAB)]
            plgpu.wgmma(accumulator, lhs.transpose((1, 0)), stages[1].at[slot])
            plgpu.wgmma_wait(0)

        return ring.consume(tile.steps, slot, use, None)[0], accumulator[...]

    slot, total = pl.run_scoped(accumulate, plgpu.ACC((SLAB, TILE[1]), jnp.float32))
    buffer, rows = staging.at[consumer], pl.ds(tile.corner[0] + consumer * SLAB, SLAB)
    for column in range(0, TILE[1], buffer.shape[1]):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        buffer[...] = total[:, column : column + buffer.shape[1]].astype(buffer.dtype)
        plgpu.commit_smem()
        window = tile.group, rows, pl.ds(tile.corner[1] + column, buffer.shape[1])
        lax.switch(
            tile.part, [functools.partial(plgpu.copy_smem_to_gmem, buffer, out.at[window]) for out in outs]
        )
    return slot
