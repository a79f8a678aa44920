"""The SparseCore operations on arrays of any shape: checks, padding, and the choice of kernel."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from tpu_moe_kernels.interface.sizes import pad_to, round_up
from tpu_moe_kernels.tpu.sparse_core import (
    ragged_gather_reduce_v1,
    ragged_gather_reduce_v2,
    ragged_gather_v1,
    ragged_gather_v2,
    ragged_gather_v2_by_token,
)
from tpu_moe_kernels.tpu.sparse_core.ragged_gather_v1 import GatherPlan
from tpu_moe_kernels.tpu.sparse_core.ragged_gather_v2_by_token import ByTokenPlan
from tpu_moe_kernels.tpu.sparse_core.routes import MAX_TOP_K
from tpu_moe_kernels.tpu.sparse_core.tiling import GRANULE, Chip
from tpu_moe_kernels.tpu.sparse_core.token_sums import ReducePlan, Source
from tpu_moe_kernels.tpu.sparse_core.words import (
    TILE_COLUMNS,
    packed_width,
    per_word,
    stored_columns,
    stored_rows,
)

_GATHERS = {"v1": ragged_gather_v1, "v2": ragged_gather_v2}
_REDUCES = {"v1": ragged_gather_reduce_v1, "v2": ragged_gather_reduce_v2}


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...


def _check_version(version: str) -> None:
    if version not in _GATHERS:
        raise ValueError(f"version is {version!r}; use one of {tuple(_GATHERS)}.")


def _check_top_k(top_k: int) -> None:
    if top_k > MAX_TOP_K:
        raise ValueError(
            f"{top_k} routes a token are more than a SparseCore's {MAX_TOP_K}; use backend='xla'."
        )


def _carrier(dtype: jnp.dtype, widths: tuple[int, ...]) -> jnp.dtype:
    """The type as which a gather moves `dtype`. Chips refuse float16, so the rarer types go as integers."""
    bits = jax.dtypes.itemsize_bits(dtype)
    if bits not in widths or dtype == jnp.bool_:
        raise ValueError(f"x has dtype {dtype}; this gather takes numbers of {widths} bits.")
    return dtype if dtype in (jnp.bfloat16, jnp.float32) else jnp.dtype(f"int{bits}")


def _plan_gather(x: Shaped, rows: int, version: str) -> GatherPlan:
    _check_version(version)
    carrier = _carrier(x.dtype, (4, 8, 16, 32))
    return _GATHERS[version].plan(Chip.current(), carrier, rows, stored_columns(x.shape[1]))


def gather(x: Array, indices: Array, start: ArrayLike, end: ArrayLike, *, version: str) -> Array:
    """Row i is `x[indices[i]]` for `start <= i < end`. The other rows are unspecified, and cost nothing."""
    return _gather(x, indices, start, end, _plan_gather(x, len(indices), version), version)


@functools.partial(jax.jit, static_argnames=("plan", "version"))
def _gather(x: Array, indices: Array, start: Array, end: Array, plan: GatherPlan, version: str) -> Array:
    bounds = jnp.clip(jnp.stack([start, end]), 0, plan.rows).astype(jnp.int32)
    out = _GATHERS[version].run(
        plan,
        pad_to(x.view(plan.dtype), stored_rows(len(x), x.dtype), plan.columns),
        pad_to(indices, round_up(plan.rows, GRANULE)),
        pad_to(jnp.where(start < end, bounds, 0), GRANULE),
    )
    return out[: plan.rows, : x.shape[1]].view(x.dtype)


def _plan_gather_packed(x: Shaped, top_k: int) -> ByTokenPlan:
    _check_top_k(top_k)
    carrier = _carrier(x.dtype, (8, 16, 32))
    columns = round_up(x.shape[1], TILE_COLUMNS * per_word(carrier))
    return ragged_gather_v2_by_token.plan(Chip.current(), carrier, x.shape[0], top_k, columns)


def gather_packed(x: Array, rows: Array, *, num_rows: int | None = None) -> Array:
    """Row `rows[t, j]` is `x[t]`, packed and padded with zeros, where `rows[t, j] >= 0`; see `layout`.

    `rows` is int32[T, K], below `num_rows` (by default T·K), and names no row twice. The result has
    max(num_rows, 8) rows; those not named are unspecified. It is int32, but a 32-bit x keeps its dtype.
    """
    return _gather_packed(x, rows, _plan_gather_packed(x, rows.shape[1]), num_rows or rows.size)


@functools.partial(jax.jit, static_argnames=("plan", "num_rows"))
def _gather_packed(x: Array, rows: Array, plan: ByTokenPlan, num_rows: int) -> Array:
    shape = stored_rows(len(x), x.dtype), round_up(x.shape[1], plan.width)
    padded = pad_to(x.view(_carrier(x.dtype, (8, 16, 32))), *shape)
    out = ragged_gather_v2_by_token.run(plan, padded, rows, num_rows)
    return out.view(x.dtype) if plan.fields == 1 else out


def _plan_reduce(
    x: Shaped, routes_shape: tuple[int, ...], out_dtype: DTypeLike, version: str, packed_columns: int | None
) -> ReducePlan:
    _check_version(version)
    _check_top_k(routes_shape[1])
    if packed_columns is None:
        if x.dtype not in (jnp.bfloat16, jnp.float32):
            raise ValueError(f"x has dtype {x.dtype}; a SparseCore reduces bfloat16 and float32.")
        source = Source.FLOAT32 if x.dtype == jnp.float32 else Source.BFLOAT16
        columns, stored = x.shape[1], stored_columns(x.shape[1])
    else:
        if x.dtype != jnp.int32 or x.shape[1] % TILE_COLUMNS or 2 * x.shape[1] < packed_columns:
            raise ValueError(
                f"words is {x.dtype}{list(x.shape)}; packed rows of {packed_columns} columns are "
                f"int32[M, {packed_width(packed_columns)}]."
            )
        source, columns, stored = Source.PACKED, packed_columns, 2 * x.shape[1]
    if jnp.dtype(out_dtype) not in (jnp.bfloat16, jnp.float32):
        raise ValueError(f"out_dtype is {jnp.dtype(out_dtype)}; a SparseCore writes bfloat16 or float32.")
    return _REDUCES[version].plan(Chip.current(), source, jnp.dtype(out_dtype), routes_shape, columns, stored)


def gather_reduce(x: Array, rows: Array, weights: Array, out_dtype: DTypeLike, *, version: str) -> Array:
    """Row t is the float32 sum of `weights[t, j] * x[rows[t, j]]` over the j with `rows[t, j] >= 0`.

    `rows` is int32[T, K], below `len(x)`, and `weights` float32[T, K].
    """
    return _reduce(x, rows, weights, _plan_reduce(x, rows.shape, out_dtype, version, None), version)


def gather_reduce_packed(
    words: Array, rows: Array, weights: Array, width: int, out_dtype: DTypeLike, *, version: str
) -> Array:
    """`gather_reduce` of `width` bfloat16 columns packed in `words`, int32[M, packed_width(width)]."""
    return _reduce(words, rows, weights, _plan_reduce(words, rows.shape, out_dtype, version, width), version)


@functools.partial(jax.jit, static_argnames=("plan", "version"))
def _reduce(x: Array, rows: Array, weights: Array, plan: ReducePlan, version: str) -> Array:
    shape = stored_rows(len(x), x.dtype), round_up(x.shape[1], plan.width // plan.source.columns)
    return _REDUCES[version].run(plan, pad_to(x, *shape), rows, weights)[: plan.tokens, : plan.columns]


def describe_gather(x: Shaped, version: str, rows: int | None = None) -> str:
    """The tiles of `gather` for `rows` indices; by default, as many as x has rows."""
    return str(_plan_gather(x, rows or x.shape[0], version))


def describe_gather_packed(x: Shaped, top_k: int) -> str:
    return str(_plan_gather_packed(x, top_k))


def describe_gather_reduce(
    x: Shaped, rows_shape: tuple[int, ...], out_dtype: DTypeLike, version: str, packed: bool = False
) -> str:
    return str(_plan_reduce(x, rows_shape, out_dtype, version, 2 * x.shape[1] if packed else None))
