"""A gather's transpose: adding rows into places, any number to each, with no scatter.

A scatter-add of floats gives other bits on each run of a GPU. Here the terms are sorted by place, and a
gather-reduce sums each place's run. A longer run is first summed in pieces, level by level, like a tree.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.backend import Backend

FAN_IN = 8  # the terms that one gather-reduce sums for each place; a common top-k, so one usually does


def add_rows(
    backend: Backend, x: Array, rows: Array, weights: Array, places: Array, count: int, dtype: DTypeLike
) -> Array:
    """Row p of `count` is the sum of `weights[i] * x[rows[i]]` over the i with `places[i] == p`.

    A term whose place is `count` is left out. The result is float32, unless `dtype` is x's.
    """
    dtype = dtype if dtype == x.dtype else jnp.float32
    places, rows, weights = lax.sort((places, rows, weights), num_keys=1, is_stable=True)
    sizes = jnp.diff(jnp.searchsorted(places, jnp.arange(count + 1, dtype=jnp.int32))).astype(jnp.int32)
    most_pieces = min(len(places), len(places) // FAN_IN + count)

    def sum_runs(sums: Array | None, starts: Array, ends: Array, dtype: DTypeLike) -> Array:
        """At most `FAN_IN` terms from each start: of an earlier level's `sums`, or else of the given ones."""
        terms = starts[:, None] + jnp.arange(FAN_IN, dtype=jnp.int32)
        is_own = terms < ends[:, None]
        if sums is not None:
            return backend.gather_reduce(
                sums, jnp.where(is_own, terms, -1), is_own.astype(jnp.float32), dtype
            )
        own_rows, own_weights = (jnp.take(array, terms, mode="clip") for array in (rows, weights))
        return backend.gather_reduce(x, jnp.where(is_own, own_rows, -1), own_weights, dtype)

    def sum_places(sums: Array | None, sizes: Array, dtype: DTypeLike) -> Array:
        ends = jnp.cumsum(sizes, dtype=jnp.int32)
        return sum_runs(sums, ends - sizes, ends, dtype)

    def sum_pieces(sums: Array | None, sizes: Array) -> tuple[Array, Array]:
        pieces = -(-sizes // FAN_IN)
        ends, piece_ends = jnp.cumsum(sizes, dtype=jnp.int32), jnp.cumsum(pieces, dtype=jnp.int32)
        piece = jnp.arange(most_pieces, dtype=jnp.int32)
        # Spare pieces fall to the last place, past the end of its run.
        place = jnp.minimum(jnp.searchsorted(piece_ends, piece, side="right"), count - 1)
        starts = (ends - sizes)[place] + (piece - (piece_ends - pieces)[place]) * FAN_IN
        return sum_runs(sums, starts, ends[place], jnp.float32), pieces

    def in_levels() -> Array:
        sums, pieces = lax.while_loop(
            lambda level: level[1].max() > FAN_IN, lambda level: sum_pieces(*level), sum_pieces(None, sizes)
        )
        return sum_places(sums, pieces, jnp.float32).astype(dtype)

    return lax.cond(sizes.max() > FAN_IN, in_levels, lambda: sum_places(None, sizes, dtype))
