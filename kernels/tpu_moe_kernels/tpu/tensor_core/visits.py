"""The grouped matmul's schedule: one visit for each pair of a group and a row tile that share rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Visits(NamedTuple):
    """int32 vectors that the kernel and its index maps read from scalar memory."""

    group: Array  # [visits]
    tile: Array  # [visits]
    bounds: Array  # [groups + 1]: group g holds the rows from bounds[g] to bounds[g + 1]
    first_experts: Array  # [weights]


def most_visits(rows: int, groups: int, tile_rows: int) -> int:
    """Each group after the first splits at most one tile, and each visit has a row."""
    return min(rows, -(-rows // tile_rows) + groups - 1)


def plan_visits(
    group_sizes: Array,
    first_row: Array | int,
    first_experts: Array,
    rows: int,
    tile_rows: int,
    *,
    empty_too: bool = False,
) -> tuple[Visits, Array]:
    """The visits in order of rows, and their count. With no rows at all there is one, which is idle.

    With `empty_too`, every empty group has an idle visit.
    """
    groups = len(group_sizes)
    ends = jnp.cumsum(jnp.maximum(group_sizes, 0), dtype=jnp.int32)
    # Clipped, so that sizes that overrun the rows cannot send a DMA out of bounds.
    bounds = jnp.clip(jnp.pad(ends, (1, 0)) + first_row, 0, rows).astype(jnp.int32)
    first_tile, last_tile = bounds[:-1] // tile_rows, (bounds[1:] - 1) // tile_rows
    visits_of_group = jnp.where(bounds[1:] > bounds[:-1], last_tile - first_tile + 1, 0)
    most = most_visits(rows, groups, tile_rows)
    if empty_too:
        last_tile = jnp.minimum(jnp.maximum(first_tile, last_tile), (rows - 1) // tile_rows)
        visits_of_group, most = jnp.maximum(visits_of_group, 1), most + groups
    visit_ends = jnp.cumsum(visits_of_group, dtype=jnp.int32)

    # Comparing all pairs is one fused pass, where a search or a gather would be serial on a TPU.
    visit = jnp.arange(most, dtype=jnp.int32)[:, None]
    is_own = (visit_ends - visits_of_group <= visit) & (visit < visit_ends)

    def own(values: Array) -> Array:
        return jnp.where(is_own, values, 0).sum(axis=1, dtype=jnp.int32)

    group = own(jnp.arange(groups, dtype=jnp.int32))
    tile = own(last_tile + 1 - visit_ends + visit)
    return Visits(group, tile, bounds, first_experts), jnp.maximum(visit_ends[-1], 1)
