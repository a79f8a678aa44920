"""`ep_moe_pre_reorder`, which has no gradient."""

import math
import numbers
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from tpu_moe import backends, checks
from tpu_moe.operation import operation
from tpu_moe_kernels.interface.backend import Backend, Problem
from tpu_moe_kernels.interface.rows import FP8, reciprocal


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
        out_dtype: That of `out` or x by default. `jnp.float8_e4m3fn` saturates, and has NaN for infinity.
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
    chosen = backends.choose(backend, Problem(("scatter_scaled",), limiting_dtype, top_k=ids.shape[1]), x)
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


# Any token may go to any row, so on a mesh each device does all of the work.
@operation("ep_moe_pre_reorder")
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
    rows = jnp.where(
        (jnp.maximum(first, 0) <= ids) & (ids <= last) & (rows >= 0) & (rows < out_rows), rows, -1
    )
    multipliers = None
    if scales is not None:
        inverses = reciprocal(scales.astype(jnp.float32).ravel())
        # A traced range can outrun the scales, and then gives NaN rather than another expert's scale.
        multipliers = inverses[:, None] if per_token else jnp.take(inverses, ids - first, mode="fill")
        multipliers = jnp.broadcast_to(multipliers, ids.shape)
    return backend.scatter_scaled(x, rows, multipliers, out, out_dtype)
