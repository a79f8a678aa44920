"""Sorts the routes by expert: a stable counting sort, in one launch.

    row of a route = routes of earlier experts + earlier routes of its own expert

Each block places one span of the routes, a quarter for each warp of its first warpgroup. So that
blocks need not wait for each other, every block counts all the routes, with more warpgroups
where they are many.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common import lanes
from tpu_moe_kernels.gpu.common.lanes import EACH_THREAD, THREADS, WARP, WARPS, Ref
from tpu_moe_kernels.gpu.common.launch import launch
from tpu_moe_kernels.interface.operands import SortedRoutes, local_experts
from tpu_moe_kernels.interface.sizes import round_up

NAME = "hopper_sort_routes"
KEYS_PER_PASS = 16 * THREADS


def count_keys(
    keys_ref: Ref,
    counters: Ref,
    locate: Callable[[Array, Array], lanes.Index],
    first: Array | int = 0,
    step: int = 1,
) -> None:
    """Adds one to `counters[locate(position, key)]` for the keys in passes `first`, `first + step`, ..."""
    (length,) = keys_ref.shape
    vector = lanes.widest_vector(length, jnp.int32)
    shape = (min(KEYS_PER_PASS, round_up(length, vector * THREADS)),)
    layout = lanes.strided(shape, vector)

    @pl.loop(first * shape[0], length, step=step * shape[0])
    def _(start: Array) -> None:
        position = start + lanes.iota(shape, 0, layout)
        *others, last = locate(position, lanes.load(keys_ref, (position,), layout))
        lanes.count(counters, (*others, jnp.where(position < length, last, -1)), layout)


@functools.partial(jax.jit, static_argnames=("num_experts", "sm_count"))
def sort_routes(ids: Array, expert_offset: Array | None, *, num_experts: int, sm_count: int) -> SortedRoutes:
    routes = ids.size
    span = round_up(pl.cdiv(routes, sm_count), THREADS)
    blocks = pl.cdiv(routes, span)
    columns = round_up(num_experts, THREADS)
    # With many experts, SMEM holds the counters of fewer warpgroups.
    warpgroups = min(pl.cdiv(routes, KEYS_PER_PASS), 8 if num_experts <= 1024 else 4)

    def body(
        ids_ref: Ref,
        offset_ref: Ref,
        sizes_ref: Ref,
        route_of_row: Ref,
        row_of_route: Ref,
        *,
        in_all: Ref,  # [warpgroups, 2, experts]: counts before this block's span, and from there on
        in_span: Ref,  # [warps, experts]: counts in each quarter, and then the next row that each fills
        warp_totals: Ref,
        counted: Ref,
    ) -> None:
        warpgroup, block = lax.axis_index("warpgroup"), lax.axis_index("block")
        offset = 0 if offset_ref is None else offset_ref[0]
        thread = lanes.thread_index()
        warp = thread >> 5

        def local(ids: Array) -> Array:
            return local_experts(ids, offset, num_experts)

        def routes_of(turn: Array) -> tuple[Array, Array]:
            route = block * span + warp * (span // WARPS) + turn * WARP + (thread & (WARP - 1))
            return route, jnp.where(route < routes, local(lanes.load(ids_ref, (route,), EACH_THREAD)), -1)

        lanes.clear(in_all.at[warpgroup])
        count_keys(
            ids_ref,
            in_all.at[warpgroup],
            lambda route, ids: (jnp.where(route < block * span, 0, 1), local(ids)),
            warpgroup,
            warpgroups,
        )
        plgpu.barrier_arrive(counted)

        @pl.when(warpgroup == 0)
        def _() -> None:
            lanes.clear(in_span)
            pl.loop(0, span // THREADS)(
                lambda turn: lanes.count(in_span, (warp, routes_of(turn)[1]), EACH_THREAD)
            )
            plgpu.barrier_wait(counted)
            lanes.sync()
            _counts_to_rows(in_all, in_span, warp_totals, sizes_ref, block)

            @pl.loop(0, span // THREADS)
            def _(turn: Array) -> None:
                route, expert = routes_of(turn)
                lanes.sync()
                row = lanes.load(in_span, (warp, expert), EACH_THREAD) + lanes.rank_in_warp(expert)
                lanes.sync()
                lanes.count(in_span, (warp, expert), EACH_THREAD)
                row = jnp.where(expert >= 0, row, -1)
                lanes.store(row_of_route, (route,), row, EACH_THREAD)
                lanes.store(route_of_row, (row,), route, EACH_THREAD)

    sizes, route_of_row, row_of_route = launch(
        body,
        ids.ravel(),
        None if expert_offset is None else expert_offset.reshape(1),
        name=NAME,
        out_type=tuple(jax.ShapeDtypeStruct((size,), jnp.int32) for size in (num_experts, routes, routes)),
        blocks=blocks,
        warpgroups=warpgroups,
        scratch={
            "in_all": plgpu.SMEM((warpgroups, 2, columns), jnp.int32),
            "in_span": plgpu.SMEM((WARPS, columns), jnp.int32),
            "warp_totals": plgpu.SMEM((WARPS,), jnp.int32),
            "counted": plgpu.Barrier(num_arrivals=warpgroups),
        },
    )
    return SortedRoutes(sizes, route_of_row, row_of_route.reshape(ids.shape))


def _counts_to_rows(in_all: Ref, in_span: Ref, warp_totals: Ref, sizes_ref: Ref, block: Array) -> None:
    """Turns each warp's counts into the first row that it fills for each expert."""
    experts = lanes.chunk_indices(sizes_ref.shape[0])

    def total(side: int, expert: Array) -> Array:
        counts = [lanes.load(in_all, (group, side, expert), EACH_THREAD) for group in range(in_all.shape[0])]
        return functools.reduce(jnp.add, counts)

    before_span = [total(0, expert) for expert in experts]
    sizes = [before + total(1, expert) for before, expert in zip(before_span, experts, strict=True)]
    first_rows = lanes.sums_before(sizes, warp_totals)
    for expert, size, first_row, before in zip(experts, sizes, first_rows, before_span, strict=True):
        # Out of bounds, and so dropped, for all blocks but the first.
        lanes.store(sizes_ref, (expert + block * sizes_ref.shape[0],), size, EACH_THREAD)
        row = first_row + before
        for warp, count in enumerate(
            [lanes.load(in_span, (warp, expert), EACH_THREAD) for warp in range(WARPS)]
        ):
            lanes.store(in_span, (warp, expert), row, EACH_THREAD)
            row += count
