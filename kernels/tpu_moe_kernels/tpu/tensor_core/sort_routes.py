"""The sort of the routes by expert. Neither direction of the permutation waits for the other.

    row_of_route   the expert's first row + its earlier routes, counted by a kernel, as is group_sizes
    route_of_row   XLA's sort of one array, whose elements each pack an expert above a route

The v2 gather reads only the first and the v1 gather only the second, so XLA can overlap or drop the other.

The kernel passes over the routes twice, in runs of 128: first to count them, and then to place them. It keeps
a number for each expert in a table, at `[expert // 128, expert % 128]`. One vector register thus serves 1024
experts, and a run's work hardly grows with E, as it would with a one-hot over all the experts.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_moe_kernels.interface.operands import SortedRoutes, local_experts
from tpu_moe_kernels.interface.sizes import pad_to, round_up
from tpu_moe_kernels.tpu.tensor_core.chip import LANES, SUBLANES, Ref, launch

NAME = "tensor_core_sort_routes"

_LANE_BITS = LANES.bit_length() - 1
_KEY_BITS = 32
_BLOCK_ROWS = 4096  # of 128 words, in the largest intermediate value: 2 MiB, which is usually 32 runs


def sort_routes(
    ids: Array, num_experts: int, expert_offset: Array | None, *, chip: pltpu.TpuInfo
) -> SortedRoutes:
    experts = local_experts(ids, 0 if expert_offset is None else expert_offset, num_experts).ravel()
    group_sizes, row_of_route = _count_and_place(experts, num_experts, chip)
    return SortedRoutes(group_sizes, _route_of_row(experts, num_experts), row_of_route.reshape(ids.shape))


def _route_of_row(experts: Array, num_experts: int) -> Array:
    """The routes in order of expert, and last those with none.

    One sort is enough if an expert and a route fit 32 bits together, as 1023 experts and 4M routes do. Past
    that, this is a radix sort, with a pass for each digit of the expert from the lowest up.
    """
    place_bits = (len(experts) - 1).bit_length()
    places = jnp.arange(len(experts), dtype=jnp.uint32)
    experts = jnp.where(experts < 0, num_experts, experts).astype(jnp.uint32)

    def stable_order(digits: Array) -> Array:
        # The shift drops the higher digits. No two keys are equal, and a stable sort would add an operand.
        keys = lax.sort(digits << place_bits | places, is_stable=False)
        return (keys & jnp.uint32((1 << place_bits) - 1)).astype(jnp.int32)

    routes, digit_bits = stable_order(experts), _KEY_BITS - place_bits
    for sorted_bits in range(digit_bits, num_experts.bit_length(), digit_bits):
        routes = routes[stable_order(experts[routes] >> sorted_bits)]
    return routes


def _count_and_place(experts: Array, num_experts: int, chip: pltpu.TpuInfo) -> tuple[Array, Array]:
    """Each expert's number of routes, and each route's row. An expert of -1 gives the row -1."""
    table = (round_up(pl.cdiv(num_experts, LANES), SUBLANES), LANES)
    runs = pl.cdiv(len(experts), LANES)
    blocks = pl.cdiv(runs, pl.cdiv(_BLOCK_ROWS, max(table[0], LANES)))
    block = (pl.cdiv(runs, blocks), 1, LANES)
    padded = pad_to(experts, blocks * block[0] * LANES, fill=-1).reshape(-1, 1, LANES)

    def block_at(index: Array) -> tuple[Array, ...]:
        return index, jnp.int32(0), jnp.int32(0)

    sizes, rows = launch(
        functools.partial(_kernel, num_experts=num_experts),
        name=NAME,
        chip=chip,
        grid=(1, 2, blocks),  # each step needs the one before, so two cores have nothing to share
        inputs=[(padded, pl.BlockSpec(block, lambda _, placing, i: block_at(i)))],
        outputs=[
            (jax.ShapeDtypeStruct(table, jnp.int32), pl.BlockSpec(table, lambda *_: (jnp.int32(0),) * 2)),
            # The counting pass stays on the first block, so it writes none back.
            (
                jax.ShapeDtypeStruct(padded.shape, jnp.int32),
                pl.BlockSpec(block, lambda _, placing, i: block_at(placing * i)),
            ),
        ],
        scratch=[pltpu.VMEM(table, jnp.int32)],
    )
    return sizes.ravel()[:num_experts], rows.ravel()[: len(experts)]


@jax.enable_x64(False)  # Python's numbers would otherwise be 64 bits wide, which Mosaic lacks
def _kernel(experts_ref: Ref, sizes: Ref, rows: Ref, next_rows: Ref, *, num_experts: int) -> None:
    is_placing, is_first_block = pl.program_id(1) == 1, pl.program_id(2) == 0
    experts = experts_ref[...]  # [runs, 1, 128]
    lane = experts & (LANES - 1)
    in_table_row = _one_hot(experts >> _LANE_BITS, sizes.shape[0])  # nowhere, for an expert of -1

    # A table of counts for each run. They are sums of at most 128 ones, so the product is exact.
    counts = jnp.einsum(
        "bsr,blr->bsl",
        in_table_row.astype(jnp.float32),
        _one_hot(lane, LANES).astype(jnp.float32),
        precision=lax.Precision.DEFAULT,
    ).astype(jnp.int32)
    block_counts = counts.sum(axis=0)

    @pl.when(~is_placing)
    def _count() -> None:
        sizes[...] = jnp.where(is_first_block, 0, sizes[...]) + block_counts

    @pl.when(is_placing)
    def _place() -> None:
        next_row = jnp.where(is_first_block, _first_rows(sizes[...], num_experts), next_rows[...])
        next_rows[...] = next_row + block_counts
        # Each route looks up where its expert's rows stand at the start of its run.
        in_lane = _take_lanes(next_row + _sum_before(counts, 0, len(counts)), lane)
        run_start = jnp.where(in_table_row, in_lane, 0).sum(axis=1, keepdims=True)
        rows[...] = jnp.where(experts < 0, -1, run_start + _equals_before(experts))


def _one_hot(values: Array, size: int) -> Array:
    """From `[runs, 1, 128]` to a mask of `[runs, size, 128]`."""
    return values == lax.broadcasted_iota(jnp.int32, (len(values), size, LANES), 1)


def _take_lanes(tables: Array, lane: Array) -> Array:
    """Element `[b, s, r]` is `tables[b, s, lane[b, 0, r]]`."""
    lanes = jnp.broadcast_to(lane, tables.shape).reshape(-1, LANES)
    taken = jnp.take_along_axis(tables.reshape(-1, LANES), lanes, axis=1, mode="promise_in_bounds")
    return taken.reshape(tables.shape)


def _equals_before(experts: Array) -> Array:
    """For each route, how many earlier routes of its run have the same expert."""
    pairs = (len(experts), LANES, LANES)
    own = jnp.broadcast_to(experts, pairs)
    is_earlier = lax.broadcasted_iota(jnp.int32, pairs, 1) < lax.broadcasted_iota(jnp.int32, pairs, 2)
    return jnp.where(is_earlier & (own == own.swapaxes(1, 2)), 1, 0).sum(axis=1, keepdims=True)


def _first_rows(sizes: Array, num_experts: int) -> Array:
    """For each expert in the table, the sum of the sizes before it."""
    totals = jnp.broadcast_to(sizes.sum(axis=1, keepdims=True), sizes.shape)
    return _sum_before(totals, 0, pl.cdiv(num_experts, LANES)) + _sum_before(sizes, 1, num_experts)


def _sum_before(x: Array, axis: int, length: int) -> Array:
    """The exclusive prefix sum of the first `length` elements, in doubling steps. Mosaic has no `cumsum`."""
    position, total = lax.broadcasted_iota(jnp.int32, x.shape, axis), x
    for step in range((min(length, x.shape[axis]) - 1).bit_length()):
        total += jnp.where(position >= 1 << step, pltpu.roll(total, 1 << step, axis), 0)
    return total - x
