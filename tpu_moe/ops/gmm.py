"""`gmm`, the grouped matmul on its own."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from tpu_moe import backends, checks
from tpu_moe.operation import operation
from tpu_moe.ops import float16, weight_gradients
from tpu_moe.weights import act_order, stored
from tpu_moe.weights.quantized import Quantized
from tpu_moe.weights.stored import Matrix
from tpu_moe_kernels.interface.backend import Backend, Problem
from tpu_moe_kernels.interface.operands import Epilogue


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
    rhs, bias = stored.checked("rhs", rhs, "bias", bias)
    checks.axes("rhs", rhs, "[G, depth, N]", 3, 3)
    checks.axes("lhs", lhs, "[M, depth]", 2, 2)
    checks.shape("lhs", lhs, (lhs.shape[0], rhs.shape[1]), meaning="[M, depth] with the depth of rhs")
    if (dtype := stored.float_dtype(rhs)) is not None and dtype != lhs.dtype:
        raise TypeError(f"lhs is {lhs.dtype}, but rhs is {dtype}; cast one to the other's dtype")

    group_sizes = checks.integers("group_sizes", group_sizes)
    checks.axes("group_sizes", group_sizes, "[G]", 1, 1)
    if group_offset is None:
        checks.shape(
            "group_sizes",
            group_sizes,
            rhs.shape[:1],
            meaning="a group_offset, or a size for each matrix",
        )
    else:
        first = int(group_offset) if isinstance(group_offset, numbers.Integral) else 0
        if first + rhs.shape[0] > len(group_sizes):
            raise ValueError(
                f"group_sizes has {len(group_sizes)} groups, too few for the {rhs.shape[0]} of rhs "
                f"at group_offset={group_offset}; pass the sizes of all the groups"
            )
        group_offset = checks.index("group_offset", group_offset, at_least=0)

    out_dtype = lhs.dtype if preferred_element_type is None else preferred_element_type
    out_dtype = checks.dtype_in("preferred_element_type", out_dtype, [lhs.dtype, jnp.float32])
    problem = Problem(
        ("gmm",), lhs.dtype, experts=rhs.shape[0], matrices=((stored.format_of(rhs), rhs.shape[1]),)
    )
    chosen = backends.choose(backend, problem, (lhs, rhs))
    return _gmm(chosen, lhs, rhs, bias, group_sizes, group_offset, out_dtype=out_dtype)


def _bounds(sizes: Array, offset: Array | None, groups: int, rows: Array | int) -> Array:
    """Where each of `groups` groups from `offset` starts, and where the last one ends."""
    # Sizes that are negative, or that pass the last row, must not lead a kernel out of bounds.
    bounds = jnp.cumulative_sum(checks.as_int32(sizes).clip(0, rows), dtype=jnp.int32, include_initial=True)
    bounds = bounds.clip(0, rows)
    if offset is None:
        return bounds
    return bounds[(offset.clip(-groups, len(sizes)) + jnp.arange(groups + 1)).clip(0, len(sizes))]


def _zero_outside(rows: Array, bounds: Array) -> Array:
    row = jnp.arange(len(rows), dtype=jnp.int32)[:, None]
    return jnp.where((row >= bounds[0]) & (row < bounds[-1]), rows, 0)


def _own_groups(
    first: Array, lhs: Array, rhs: Matrix, bias: Array | None, sizes: Array, offset: Array | None
) -> tuple[Any, ...]:
    """The groups' parts in the rows from `first`, after one group for the rows before them."""
    bounds = jnp.maximum(_bounds(sizes, offset, rhs.shape[0], first + len(lhs)) - first, 0)
    return lhs, rhs, bias, jnp.diff(bounds, prepend=0), jnp.int32(1)


@operation("gmm", per_token=("lhs",), localize=_own_groups)
def _gmm(
    backend: Backend,
    lhs: Array,
    rhs: Matrix,
    bias: Array | None,
    sizes: Array,
    offset: Array | None,
    *,
    out_dtype: Any,
) -> Array:
    if len(lhs) == 0:
        return jnp.zeros((0, rhs.shape[2]), out_dtype)
    bounds = _bounds(sizes, offset, rhs.shape[0], len(lhs))
    weights = stored.readable(backend, rhs, bias, None, lhs.dtype)
    first_row = None if offset is None else bounds[0]
    out = act_order.gmm(backend, lhs, weights, jnp.diff(bounds), Epilogue(out_dtype), first_row).out
    return _zero_outside(out, bounds)


def _forward(backend: Backend, wanted: Any, lhs: Array, rhs: Matrix, *others: Any, **options: Any) -> Any:
    weight_gradients.check_frozen("rhs", [rhs], [wanted[1]])
    # Without rhs's gradient, only lhs's dtype is needed.
    saved = lhs if jax.tree.leaves(wanted[1]) else lhs[:0]
    return _gmm.function(backend, lhs, rhs, *others, **options), (saved, rhs, *others)


def _backward(backend: Backend, wanted: Any, residuals: Any, d_out: Array, **_: Any) -> tuple[Any, ...]:
    lhs, rhs, bias, sizes, offset = residuals
    if len(d_out) == 0:
        return (None,) * 5
    bounds = _bounds(sizes, offset, rhs.shape[0], len(d_out))
    groups = weight_gradients.Groups(
        backend, lhs.dtype, jnp.diff(bounds), None if offset is None else bounds[0]
    )
    (d_rhs,) = groups.gradients([rhs], [wanted[1]], None, lhs, d_out)
    (d_bias,) = groups.bias_gradients([bias], [wanted[2]], None, jnp.ones_like(d_out[:, :1]), d_out)
    if wanted[0] is None:
        return None, d_rhs, d_bias, None, None

    rows, row_scale = float16.narrow_rows(backend, d_out, lhs.dtype)
    (weight,) = stored.readable(backend, rhs, None, None, lhs.dtype, transposed=True)
    epilogue, place = Epilogue(wanted[0].dtype, row_scale=row_scale), (groups.sizes, groups.first_row)
    d_lhs = backend.gmm(rows, (act_order.transposed(weight),), groups.sizes, epilogue, groups.first_row).out
    return _zero_outside(act_order.restore(backend, d_lhs, weight, *place), bounds), d_rhs, d_bias, None, None


_gmm.define_gradient(_forward, _backward)
