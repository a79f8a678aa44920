"""The backward passes of the operations in `tpu_moe.ops`.

Each function takes the back end, the `wanted` flags, the result and the arguments, and returns `backward`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from tpu_moe import checks, float16
from tpu_moe.gradients import weights
from tpu_moe.gradients.row_sums import add_rows
from tpu_moe.projection import Projection, group_bounds, zero_outside
from tpu_moe_kernels.backend import Backend
from tpu_moe_kernels.xla import vary_like
from tpu_moe_kernels.xla.backend import rmsnorm


def gather(backend: Backend, wanted: Any, out: Array, x: Array, *arguments: Array) -> Partial:
    count = len(x)

    def backward(indices: Array, start: Array, end: Array, d_out: Array) -> tuple[Any, ...]:
        if count == 0 or d_out.size == 0:
            return (None,) * 4
        # A gather only moves bits, so it takes dtypes in which the back end cannot add.
        if d_out.dtype not in checks.FLOAT_DTYPES or backend.refusal("gather_reduce", d_out.dtype):
            d_out = d_out.astype(jnp.float32)
        rows, ones = vary_like(
            (jnp.arange(len(d_out), dtype=jnp.int32), jnp.ones(len(d_out), "float32")), d_out
        )
        places = jnp.where((start <= rows) & (rows < end), checks.as_int32(indices).clip(0, count - 1), count)
        return add_rows(backend, d_out, rows, ones, places, count), None, None, None

    return Partial(backward, *arguments)


def gather_reduce(
    backend: Backend, wanted: Any, out: Array, x: Array, *arguments: Array, top_k: int
) -> Partial:
    count, wants_x, wants_weights = len(x), wanted[0], wanted[2]

    def backward(x: Array | None, indices: Array, factors: Array, valid: Array, dy: Array) -> tuple[Any, ...]:
        if count == 0 or dy.size == 0:
            return (None,) * 4
        indices, dx, d_weights = checks.as_int32(indices).clip(0, count - 1), None, None
        if wants_x:
            tokens = vary_like(jnp.arange(len(indices), dtype=jnp.int32) // top_k, dy)
            places = jnp.where(valid, indices, count)
            dx = add_rows(backend, dy, tokens, factors.astype(jnp.float32), places, count)
        if x is not None:
            rows = backend.gather(x, indices, jnp.int32(0), jnp.int32(len(indices)))
            terms = rows.reshape(len(dy), top_k, -1) * dy[:, None, :].astype(jnp.float32)
            d_weights = jnp.where(valid, terms.sum(axis=2).ravel(), 0.0)
        return dx, None, d_weights, None

    return Partial(backward, x if wants_weights else None, *arguments)


def gmm(
    backend: Backend,
    wanted: Any,
    out: Array,
    lhs: Array,
    rhs: Projection,
    *arguments: Any,
    out_dtype: DTypeLike,
) -> Partial:
    wants_lhs, wanted_rhs, *_ = wanted
    weights.check_frozen("rhs", [rhs], [wanted_rhs])
    dtype = lhs.dtype

    def backward(
        lhs: Array, rhs: Projection, sizes: Array, offset: Array | None, d_out: Array
    ) -> tuple[Any, ...]:
        if len(d_out) == 0:
            return (None,) * 4
        bounds = group_bounds(sizes, offset, rhs.leading[0], len(d_out))
        groups = weights.Groups(backend, dtype, jnp.diff(bounds), None if offset is None else bounds[0])
        (d_rhs,) = groups.gradients(
            [rhs], [wanted_rhs], None, for_matrix=(lhs, d_out), for_bias=(jnp.ones_like(d_out[:, :1]), d_out)
        )
        if not wants_lhs:
            return None, d_rhs, None, None
        rows, row_scale = float16.narrow_rows(backend, d_out, dtype)
        matrix = weights.transposed(backend, [rhs], None, dtype)
        d_lhs: Any = backend.gmm(
            rows, (matrix,), groups.sizes, out_dtype=dtype, first_row=groups.first_row, row_scale=row_scale
        )
        return zero_outside(d_lhs, bounds), d_rhs, None, None

    return Partial(backward, lhs if weights.wants_matrix(wanted_rhs) else None, rhs, *arguments)


def sum_reduce(
    backend: Backend, wanted: Any, out: Array, x: Array, factor: Array | None, *, constant: float
) -> Partial:
    shape, dtype = x.shape, x.dtype

    def backward(total: Array | None, factor: Array | None, dy: Array) -> tuple[Any, ...]:
        dy = dy.astype(jnp.float32)
        dx = (dy * (constant if factor is None else factor)).astype(dtype)
        return jnp.broadcast_to(dx[:, None, :], shape), None if total is None else (total * dy).sum()

    return Partial(backward, x.sum(axis=1, dtype=jnp.float32) if wanted[1] else None, factor)


def add_rmsnorm(
    backend: Backend, wanted: Any, out: Any, x: Array, residual: Array, weight: Array, **options: float
) -> Partial:
    def backward(summed: Array, weight: Array, d_out: Any) -> tuple[Any, ...]:
        summed, weight, (d_normed, d_summed) = jax.tree.map(jnp.float32, (summed, weight, d_out))
        dx, d_weight = jax.vjp(lambda x, weight: rmsnorm(x, weight, **options), summed, weight)[1](d_normed)
        return dx + d_summed, dx + d_summed, d_weight

    return Partial(backward, out[1], weight)
