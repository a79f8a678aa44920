"""`ragged_gather` and `ragged_gather_reduce`. Each is the other's transpose."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tpu_moe import backends, checks
from tpu_moe.operation import operation
from tpu_moe.ops.row_sums import add_rows
from tpu_moe_kernels.interface.backend import Backend, Problem
from tpu_moe_kernels.interface.manual_axes import vary_like


def ragged_gather(
    x: ArrayLike,
    indices: ArrayLike,
    start: ArrayLike,
    end: ArrayLike,
    *,
    version: str | None = None,
    backend: str | None = None,
) -> Array:
    """Row i of the result is `x[indices[i]]` for `start <= i < end`. The other rows are unspecified.

    Args:
        x: `[R, H]`, with elements of 4, 8, 16 or 32 bits.
        indices: `[N]`. They are clamped to `[0, R)`.
        start, end: Ints, scalars or `[1]` arrays, which may be traced. They are clamped to `[0, N]`.
        version: On a TPU, "v1" or "v2" of the SparseCore kernel, or "one_hot" for the TensorCore's.
    """
    x = checks.array("x", x)
    checks.axes("x", x, "[R, H]", 2, 2)
    if x.dtype == jnp.bool_ or jax.dtypes.itemsize_bits(x.dtype) not in (4, 8, 16, 32):
        raise TypeError(f"x has dtype {x.dtype}; use numbers of 4, 8, 16 or 32 bits")
    indices = checks.integers("indices", indices)
    checks.axes("indices", indices, "[N]", 1, 1)
    start, end = checks.index("start", start), checks.index("end", end)
    chosen = backends.choose(backend, Problem(("gather",), x.dtype), x, gather=version)
    return _gather(chosen, x, indices, start, end)


def _own_bounds(first: Array, x: Array, indices: Array, start: Array, end: Array) -> tuple[Array, ...]:
    return x, indices, jnp.maximum(start, 0) - first, jnp.maximum(end, 0) - first


@operation("ragged_gather", per_token=("indices",), feature_axes=0, localize=_own_bounds)
def _gather(backend: Backend, x: Array, indices: Array, start: Array, end: Array) -> Array:
    if x.size == 0 or indices.size == 0:
        return jnp.zeros((len(indices), x.shape[1]), x.dtype)
    return backend.gather_clamped(x, checks.as_int32(indices), start, end)


def _gather_forward(backend: Backend, wanted: Any, x: Array, *others: Array) -> tuple[Array, Any]:
    return _gather.function(backend, x, *others), others


def _gather_backward(backend: Backend, wanted: Any, residuals: Any, d_out: Array) -> tuple[Any, ...]:
    (indices, start, end), count = residuals, wanted[0].shape[0]
    if count == 0 or d_out.size == 0:
        return (None,) * 4
    # A gather only moves bits, so it takes dtypes in which the back end cannot add.
    if d_out.dtype not in checks.FLOAT_DTYPES or backend.refusal(Problem(("gather_reduce",), d_out.dtype)):
        d_out = d_out.astype(jnp.float32)
    rows, ones = vary_like((jnp.arange(len(d_out), dtype=jnp.int32), jnp.ones(len(d_out), "float32")), d_out)
    places = jnp.where((start <= rows) & (rows < end), checks.as_int32(indices).clip(0, count - 1), count)
    return add_rows(backend, d_out, rows, ones, places, count, wanted[0].dtype), None, None, None


_gather.define_gradient(_gather_forward, _gather_backward)


def ragged_gather_reduce(
    x: ArrayLike,
    indices: ArrayLike,
    topk_weights: ArrayLike,
    valid_rows_mask: ArrayLike,
    reduce_group_size: int,
    *,
    version: str | None = None,
    backend: str | None = None,
) -> Array:
    """Row t is the float32 sum of `topk_weights[i] * x[indices[i]]` over token t's valid routes i.

    It is rounded once to x's dtype, and is exactly zero for a token with no valid route.

    Args:
        x: `[R, H]`.
        indices, topk_weights, valid_rows_mask: `[T·K]` each. Indices are clamped to `[0, R)`.
        reduce_group_size: K.
        version: On a TPU, "v1" or "v2" of the SparseCore kernel, or "one_hot" for the TensorCore's.
    """
    x = checks.floats("x", x)
    checks.axes("x", x, "[R, H]", 2, 2)
    indices = checks.integers("indices", indices)
    checks.axes("indices", indices, "[T·K]", 1, 1)
    weights = checks.floats("topk_weights", topk_weights)
    checks.shape("topk_weights", weights, indices.shape, meaning="one weight for each index")
    valid = checks.mask("valid_rows_mask", valid_rows_mask)
    checks.shape("valid_rows_mask", valid, indices.shape, meaning="one flag for each index")
    top_k = checks.count("reduce_group_size", reduce_group_size)
    if len(indices) % top_k:
        raise ValueError(f"reduce_group_size is {top_k}; pass a divisor of the {len(indices)} indices")
    problem = Problem(("gather_reduce",), x.dtype, top_k=top_k)
    chosen = backends.choose(backend, problem, x, gather_reduce=version)
    return _gather_reduce(chosen, x, indices, weights, valid, top_k=top_k)


@operation("ragged_gather_reduce", per_token=("indices", "weights", "valid"), feature_axes=0, unit="top_k")
def _gather_reduce(
    backend: Backend, x: Array, indices: Array, weights: Array, valid: Array, *, top_k: int
) -> Array:
    if x.size == 0 or indices.size == 0:
        return jnp.zeros((len(indices) // top_k, x.shape[1]), x.dtype)
    routes = checks.as_int32(indices), weights.astype(jnp.float32), valid
    return backend.gather_reduce_clamped(x, *(array.reshape(-1, top_k) for array in routes))


def _reduce_forward(backend: Backend, wanted: Any, x: Array, *others: Array, top_k: int) -> tuple[Array, Any]:
    return _gather_reduce.function(backend, x, *others, top_k=top_k), (
        None if wanted[2] is None else x,
        *others,
    )


def _reduce_backward(
    backend: Backend, wanted: Any, residuals: Any, dy: Array, *, top_k: int
) -> tuple[Any, ...]:
    x, indices, weights, valid = residuals
    count = (wanted[0] if x is None else x).shape[0]
    if count == 0 or dy.size == 0:
        return (None,) * 4
    indices, dx, d_weights = checks.as_int32(indices).clip(0, count - 1), None, None
    if wanted[0] is not None:
        tokens = vary_like(jnp.arange(len(indices), dtype=jnp.int32) // top_k, dy)
        places = jnp.where(valid, indices, count)
        dx = add_rows(backend, dy, tokens, weights.astype(jnp.float32), places, count, wanted[0].dtype)
    if x is not None:
        rows = backend.gather(x, indices, jnp.int32(0), jnp.int32(len(indices)))
        terms = rows.reshape(len(dy), top_k, -1) * dy[:, None, :].astype(jnp.float32)
        d_weights = jnp.where(valid, terms.sum(axis=2).ravel(), 0.0)
    return dx, None, d_weights, None


_gather_reduce.define_gradient(_reduce_forward, _reduce_backward)
