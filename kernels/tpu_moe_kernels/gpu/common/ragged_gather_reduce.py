"""`out[t] = factor * sum(weights[t, j] * x[rows[t, j]] for j in range(K) if rows[t, j] >= 0)`.

A block sums a run of one token's columns, with up to 16 rows in flight. Rows that are masked out are not
read, except the few of a single token.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from tpu_moe_kernels.gpu.common import lanes
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.launch import launch
from tpu_moe_kernels.interface.operands import OneToken

NAME = "hopper_ragged_gather_reduce"
ROWS_IN_FLIGHT = 16
MANY_ELEMENTS = 2**22  # from here on, the results need several waves of blocks


class Terms(NamedTuple):
    """Which rows each token sums. With nothing given, it is the next K, unweighted."""

    rows: Array | None = None  # [T, K]; a negative one is left out, unless there is a mask
    valid: Array | None = None  # a mask [T, K]; with it, `rows` are clamped
    one_token: OneToken | None = None  # in place of both, for one token
    weights: Array | None = None  # [T, K]
    traced_factor: Array | None = None


@functools.partial(jax.jit, static_argnames=("shape", "out_dtype", "factor"))
def ragged_gather_reduce(
    x: Array, terms: Terms, *, shape: tuple[int, int], out_dtype: Any, factor: float
) -> Array:
    """`shape` is `(T, K)`."""
    (tokens, top_k), width = shape, x.shape[1]
    chunks, in_flight = _chunks(tokens, width, lanes.widest_vector(width, x.dtype, out_dtype), terms)
    batch = max(size for size in range(1, in_flight + 1) if top_k % size == 0)

    def body(x_ref: Ref, refs: Terms, out_ref: Ref) -> None:
        token, chunk = lanes.block_position(chunks.count)
        columns = chunks.columns(chunk)

        def row_of(j: Array) -> Array:
            row = token * top_k + j if refs.rows is None else refs.rows[token, j]
            if refs.valid is None:
                return row
            return jnp.where(lanes.flag(refs.valid, token * top_k + j), jnp.clip(row, 0, len(x) - 1), -1)

        def add_batch(number: Array, total: Array) -> Array:
            routes = [number * batch + j for j in range(batch)]
            rows = [row_of(j) for j in routes]
            weights = [1.0 if refs.weights is None else refs.weights[token, j] for j in routes]
            # One token's rows are read before it is known which count, which saves a trip to L2.
            places = rows if refs.one_token is None else [refs.one_token.expert(j) for j in routes]
            values = [lanes.load(x_ref, (row, columns), chunks.layout, constant=True) for row in rows]
            for term in zip(values, weights, places, strict=True):
                total = _add_if_placed(total, *term)
            return total

        total = lax.fori_loop(0, top_k // batch, add_batch, jnp.zeros_like(columns, jnp.float32))
        total *= factor if refs.traced_factor is None else refs.traced_factor[0]
        lanes.store(out_ref, (token, columns), total.astype(out_dtype), chunks.layout, runs=True)

    if terms.traced_factor is not None:
        terms = terms._replace(traced_factor=terms.traced_factor.reshape(1))
    out_type = jax.ShapeDtypeStruct((tokens, width), out_dtype)
    return launch(body, x, terms, name=NAME, out_type=out_type, blocks=tokens * chunks.count)


def _chunks(tokens: int, width: int, vector: int, terms: Terms) -> tuple[lanes.RowChunks, int]:
    """A block's columns, and how many rows it may have in flight."""
    if terms.rows is None:  # with no indices to wait for, narrower blocks cost nothing and end more evenly
        return lanes.RowChunks(width, min(vector, 2)), ROWS_IN_FLIGHT
    if tokens * width <= MANY_ELEMENTS:
        return lanes.RowChunks(width, vector), ROWS_IN_FLIGHT
    # Registers that wait for absent rows load nothing, so spend them on more columns.
    repeats = min(lanes.RowChunks(width, vector).count, 4)
    return lanes.RowChunks(width, vector, repeats), 4 // repeats


def _add_if_placed(total: Array, row: Array, weight: Array | float, place: Array) -> Array:
    """A branch and not a select, since on an expert shard most rows are absent."""
    return lax.cond(place >= 0, lambda: total + row.astype(jnp.float32) * weight, lambda: total)
