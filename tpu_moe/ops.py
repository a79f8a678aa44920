"""The layer's parts as operations of their own, and the kernels that a model needs around it."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from tpu_moe import backends, checks
from tpu_moe.gradients import ops as gradients
from tpu_moe.projection import Projection, group_bounds, multiply, zero_outside
from tpu_moe.quantization import Quantized
from tpu_moe_kernels.backend import Backend
from tpu_moe_kernels.operands import ScaledRows
from tpu_moe_kernels.xla import FP8
from tpu_moe_kernels.xla.formats import reciprocal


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
        version: "v1" or "v2" of the SparseCore kernel.
    """
    x = checks.array("x", x)
    checks.axes("x", x, "[R, H]", 2, 2)
    if x.dtype == jnp.bool_ or jax.dtypes.itemsize_bits(x.dtype) not in (4, 8, 16, 32):
        raise TypeError(f"x has dtype {x.dtype}; use numbers of 4, 8, 16 or 32 bits")
    indices = checks.integers("indices", indices)
    checks.axes("indices", indices, "[N]", 1, 1)
    start, end = checks.index("start", start), checks.index("end", end)
    chosen = backends.choose(backend, ("gather",), x.dtype, x, gather=version).backend
    return _gather(chosen, x, indices, start, end)


@backends.compiled("ragged_gather", backward=gradients.gather)
def _gather(backend: Backend, x: Array, indices: Array, start: Array, end: Array) -> Array:
    if x.size == 0 or indices.size == 0:
        return jnp.zeros((len(indices), x.shape[1]), x.dtype)
    return backend.gather_clamped(x, checks.as_int32(indices), start, end)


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
        version: "v1" or "v2" of the SparseCore kernel.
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
    chosen = backends.choose(backend, ("gather_reduce",), x.dtype, x, gather_reduce=version).backend
    return _gather_reduce(chosen, x, indices, weights, valid, top_k=top_k)


@backends.compiled("ragged_gather_reduce", backward=gradients.gather_reduce)
def _gather_reduce(
    backend: Backend, x: Array, indices: Array, weights: Array, valid: Array, *, top_k: int
) -> Array:
    if x.size == 0 or indices.size == 0:
        return jnp.zeros((len(indices) // top_k, x.shape[1]), x.dtype)
    routes = checks.as_int32(indices), weights.astype(jnp.float32), valid
    return backend.gather_reduce_clamped(x, *(array.reshape(-1, top_k) for array in routes))


def gmm(
    lhs: ArrayLike,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    *,
    group_offset: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    preferred_element_type: DTypeLike | None = None,
    backend: str | None = None,
) -> Array:
    """The grouped matmul, as `jax.lax.ragged_dot`: each group of rows meets its own matrix.

    Args:
        lhs: `[M, depth]`, with the groups one after another. Rows in none of rhs's groups give zeros.
        rhs: `[G, depth, N]`, in lhs's dtype or `Quantized`.
        group_sizes: `[G]`; with `group_offset`, the sizes of all the groups, of which rhs holds some.
        group_offset: The group that `rhs[0]` serves. It may be traced.
        bias: `[G, N]`.
        preferred_element_type: The result's dtype: that of lhs by default, or float32.
    """
    lhs = checks.floats("lhs", lhs)
    projection = Projection.checked("rhs", rhs, "bias", bias)
    checks.axes("rhs", projection.matrix, "[G, depth, N]", 3, 3)
    checks.axes("lhs", lhs, "[M, depth]", 2, 2)
    checks.shape("lhs", lhs, (lhs.shape[0], projection.depth), meaning="[M, depth] with the depth of rhs")
    if projection.float_dtype is not None and projection.float_dtype != lhs.dtype:
        raise TypeError(
            f"lhs is {lhs.dtype}, but rhs is {projection.float_dtype}; cast one to the other's dtype"
        )

    group_sizes = checks.integers("group_sizes", group_sizes)
    checks.axes("group_sizes", group_sizes, "[G]", 1, 1)
    if group_offset is None:
        checks.shape(
            "group_sizes",
            group_sizes,
            projection.leading,
            meaning="a group_offset, or a size for each matrix",
        )
    else:
        first = int(group_offset) if isinstance(group_offset, numbers.Integral) else 0
        if first + projection.leading[0] > len(group_sizes):
            raise ValueError(
                f"group_sizes has {len(group_sizes)} groups, too few for the {projection.leading[0]} of rhs "
                f"at group_offset={group_offset}; pass the sizes of all the groups"
            )
        group_offset = checks.index("group_offset", group_offset, at_least=0)

    out_dtype = lhs.dtype if preferred_element_type is None else preferred_element_type
    out_dtype = checks.dtype_in("preferred_element_type", out_dtype, [lhs.dtype, jnp.float32])
    chosen = backends.choose(backend, ("gmm",), lhs.dtype, (lhs, projection)).backend
    return _gmm(chosen, lhs, projection, group_sizes, group_offset, out_dtype=out_dtype)


@backends.compiled("gmm", backward=gradients.gmm)
def _gmm(
    backend: Backend,
    lhs: Array,
    rhs: Projection,
    group_sizes: Array,
    group_offset: Array | None,
    *,
    out_dtype: Any,
) -> Array:
    rows = len(lhs)
    if rows == 0:
        return jnp.zeros((0, rhs.width), out_dtype)
    bounds = group_bounds(group_sizes, group_offset, rhs.leading[0], rows)
    first_row = None if group_offset is None else bounds[0]
    out = multiply(
        backend, lhs, rhs.operands(backend, None), jnp.diff(bounds), out_dtype=out_dtype, first_row=first_row
    )
    assert not isinstance(out, ScaledRows)
    return zero_outside(out, bounds)


def moe_sum_reduce(
    x: ArrayLike, routed_scaling_factor: ArrayLike = 1.0, *, backend: str | None = None
) -> Array:
    """The float32 sum of `x[T, K, H]` over K, times the factor, rounded once to x's dtype."""
    x = checks.floats("x", x)
    checks.axes("x", x, "[T, K, H]", 3, 3)
    chosen = backends.choose(backend, ("sum_reduce",), x.dtype, x).backend
    if isinstance(routed_scaling_factor, numbers.Real):
        return _sum_reduce(
            chosen, x, None, constant=checks.number("routed_scaling_factor", routed_scaling_factor)
        )
    factor = checks.floats("routed_scaling_factor", routed_scaling_factor)
    checks.shape("routed_scaling_factor", factor, (), meaning="one number")
    return _sum_reduce(chosen, x, factor, constant=1.0)


@backends.compiled("moe_sum_reduce", backward=gradients.sum_reduce)
def _sum_reduce(backend: Backend, x: Array, factor: Array | None, *, constant: float) -> Array:
    if x.size == 0:
        return jnp.zeros((x.shape[0], x.shape[2]), x.dtype)
    return backend.sum_reduce(x, constant if factor is None else factor.astype(jnp.float32))


def ep_moe_pre_reorder(
    x: ArrayLike,
    src2dst: ArrayLike,
    topk_ids: ArrayLike,
    a1_scales: ArrayLike | None,
    start_expert_id: ArrayLike,
    end_expert_id: ArrayLike,
    *,
    use_per_token_if_dynamic: bool = False,
    out: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> Array:
    """Copies each token, scaled, to the rows of its routes on this expert shard.

        for each (t, j) with start_expert_id <= topk_ids[t, j] <= end_expert_id:      # inclusive
            out[src2dst[t, j]] = x[t] * (1 / s)

    Args:
        x: `[T, H]`.
        src2dst: `[T, K]` or `[T·K]`, distinct rows. One outside the result is dropped.
        topk_ids: `[T, K]`.
        a1_scales: s is `a1_scales[t]` with `use_per_token_if_dynamic`, otherwise
            `a1_scales[topk_ids[t, j] - start_expert_id]`, and 1 for None.
        out: `[R, H]`, whose other rows are kept; donate it to update it in place. Without it the
            result has T·K rows, and the others are zero.
        out_dtype: That of `out` or x by default. `jnp.float8_e4m3fn` saturates.
    """
    x = checks.floats("x", x)
    checks.axes("x", x, "[T, H]", 2, 2)
    ids = checks.integers("topk_ids", topk_ids)
    checks.axes("topk_ids", ids, "[T, K]", 2, 2)
    checks.shape("topk_ids", ids, (len(x), ids.shape[1]), meaning="K ids for each token of x")
    checks.route_count("topk_ids", math.prod(ids.shape))
    src2dst = checks.integers("src2dst", src2dst)
    checks.shape("src2dst", src2dst, ids.shape, (math.prod(ids.shape),), meaning="a row for each of topk_ids")

    if a1_scales is not None:
        a1_scales = checks.floats("a1_scales", a1_scales)
        if use_per_token_if_dynamic:
            checks.shape("a1_scales", a1_scales, (len(x),), (len(x), 1), meaning="one scale for each token")
        else:
            _check_expert_scales(a1_scales, start_expert_id, end_expert_id)
    first = checks.index("start_expert_id", start_expert_id, at_least=0)
    last = checks.index("end_expert_id", end_expert_id)

    dtypes: list[Any] = [*checks.FLOAT_DTYPES, FP8]
    if out is not None:
        out = checks.array("out", out)
        checks.axes("out", out, "[R, H]", 2, 2)
        checks.shape("out", out, (len(out), x.shape[1]), meaning="[R, H] with the H of x")
        dtypes = [checks.dtype_in("out.dtype", out.dtype, dtypes)]
    if out_dtype is None:
        out_dtype = x.dtype if out is None else out.dtype
    out_dtype = checks.dtype_in("out_dtype", out_dtype, dtypes)

    # A back end that refuses a dtype refuses it on either side.
    limiting_dtype = out_dtype if out_dtype == jnp.float16 else x.dtype
    chosen = backends.choose(backend, ("scatter_scaled",), limiting_dtype, x).backend
    per_token = bool(use_per_token_if_dynamic)
    return _pre_reorder(
        chosen, x, src2dst, ids, a1_scales, first, last, out, per_token=per_token, out_dtype=out_dtype
    )


def _check_expert_scales(scales: Array, first: Any, last: Any) -> None:
    is_static = isinstance(first, numbers.Integral) and isinstance(last, numbers.Integral)
    needed = max(last - first + 1, 1) if is_static else 1
    if scales.ndim != 1 or len(scales) < needed:
        raise ValueError(
            f"a1_scales has shape {scales.shape}; pass one scale for each expert from "
            f"start_expert_id={first} to end_expert_id={last} inclusive, or set use_per_token_if_dynamic=True"
        )


@backends.compiled("ep_moe_pre_reorder")
def _pre_reorder(
    backend: Backend,
    x: Array,
    src2dst: Array,
    ids: Array,
    scales: Array | None,
    first: Array,
    last: Array,
    out: Array | None,
    *,
    per_token: bool,
    out_dtype: Any,
) -> Array:
    out_rows = ids.size if out is None else len(out)
    if x.size == 0 or ids.size == 0 or out_rows == 0:
        return jnp.zeros((out_rows, x.shape[1]), out_dtype) if out is None else out
    ids, rows = checks.as_int32(ids), checks.as_int32(src2dst).reshape(ids.shape)
    rows = jnp.where((first <= ids) & (ids <= last) & (rows >= 0) & (rows < out_rows), rows, -1)
    multipliers = None
    if scales is not None:
        inverses = reciprocal(scales.astype(jnp.float32).ravel())
        # A traced range can outrun the scales, and then gives NaN rather than another expert's scale.
        multipliers = inverses[:, None] if per_token else jnp.take(inverses, ids - first, mode="fill")
        multipliers = jnp.broadcast_to(multipliers, ids.shape)
    return backend.scatter_scaled(x, rows, multipliers, out, out_dtype)


def fused_add_rmsnorm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    backend: str | None = None,
) -> tuple[Array, Array]:
    """Returns `(normed, summed)`, each rounded once to x's dtype. Donated inputs are updated in place.

        summed = x + residual                                                    # in float32
        normed = summed * rsqrt(mean(summed²) + eps) * (weight + weight_offset)

    Args:
        x, residual: `[T, H]`, or with more leading axes.
        weight: `[H]`, in any of the float dtypes.
    """
    x, residual = checks.floats("x", x), checks.floats("residual", residual)
    checks.axes("x", x, "[T, H]", 1)
    checks.shape("residual", residual, x.shape, meaning="an array like x")
    checks.dtype_in("residual.dtype", residual.dtype, [x.dtype])
    weight = checks.floats("weight", weight)
    checks.shape("weight", weight, x.shape[-1:], meaning="one value for each column of x")
    eps, weight_offset = checks.number("eps", eps), checks.number("weight_offset", weight_offset)
    if eps < 0:
        raise ValueError(f"eps is {eps}; pass zero or more")
    chosen = backends.choose(backend, ("add_rmsnorm",), x.dtype, x).backend
    return _add_rmsnorm(chosen, x, residual, weight, eps=eps, weight_offset=weight_offset)


@backends.compiled("fused_add_rmsnorm", backward=gradients.add_rmsnorm, per_token=("x", "residual"))
def _add_rmsnorm(
    backend: Backend, x: Array, residual: Array, weight: Array, *, eps: float, weight_offset: float
) -> tuple[Array, Array]:
    if x.size == 0:
        return x, residual
    flat = (-1, x.shape[-1])
    weight = weight if weight.dtype == x.dtype else weight.astype(jnp.float32)
    normed, summed = backend.add_rmsnorm(x.reshape(flat), residual.reshape(flat), weight, eps, weight_offset)
    return normed.reshape(x.shape), summed.reshape(x.shape)
