"""`out[t] = factor * sum(weights[t, j] * x[rows[t, j]] for j in range(K) if rows[t, j] >= 0)`.

A block sums up to 16 bytes a thread for one token, with up to 16 rows in flight. Rows that are masked
out are not read.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tpu_moe_kernels.hopper import lanes
from tpu_moe_kernels.hopper.lanes import Ref
from tpu_moe_kernels.hopper.launch import launch

NAME = "hopper_ragged_gather_reduce"
ROWS_IN_FLIGHT = 16


@functools.partial(jax.jit, static_argnames=("top_k", "out_dtype", "factor"))
def ragged_gather_reduce(
    x: Array,
    routes: tuple[Array, Array] | None,
    traced_factor: Array | None = None,
    *,
    top_k: int,
    out_dtype: Any,
    factor: float = 1.0,
) -> Array:
    """`routes` is `(rows, weights)`. With None, each token has the next K rows, unweighted."""
    tokens, width = len(x) // top_k if routes is None else len(routes[0]), x.shape[1]
    batch = max(size for size in range(1, ROWS_IN_FLIGHT + 1) if top_k % size == 0)
    vector = lanes.widest_vector(width, x.dtype, out_dtype)
    # With no indices to wait for, narrower blocks cost nothing and end more evenly.
    chunks = lanes.RowChunks(width, min(vector, 2) if routes is None else vector)

    def body(x_ref: Ref, route_refs: tuple[Ref, Ref] | None, factor_ref: Ref, out_ref: Ref) -> None:
        token, chunk = lanes.block_position(chunks.count)
        columns = chunks.columns(chunk)

        def route(j: Array) -> tuple[Array, Array | float]:
            if route_refs is None:
                return token * top_k + j, 1.0
            row, weight = (ref[token, j] for ref in route_refs)
            return row, jnp.where(row >= 0, weight, 0.0)

        def add_batch(number: Array, total: Array) -> Array:
            rows, weights = zip(*[route(number * batch + j) for j in range(batch)], strict=True)
            terms = [lanes.load(x_ref, (row, columns), chunks.layout) for row in rows]
            return sum((term.astype(jnp.float32) * w for term, w in zip(terms, weights, strict=True)), total)

        total = lax.fori_loop(0, top_k // batch, add_batch, jnp.zeros_like(columns, jnp.float32))
        total *= factor if factor_ref is None else factor_ref[0]
        lanes.store(out_ref, (token, columns), total.astype(out_dtype), chunks.layout, runs=True)

    return launch(
        body,
        x,
        routes,
        None if traced_factor is None else traced_factor.reshape(1),
        name=NAME,
        out_type=jax.ShapeDtypeStruct((tokens, width), out_dtype),
        blocks=tokens * chunks.count,
    )
