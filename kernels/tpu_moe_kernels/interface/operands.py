"""The values that pass between the layer and a back end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

Activation = Callable[..., Array]
"""Elementwise and hashable. Takes one float32 array for each weight of a matmul: (gate, up) or (up,)."""

ROW_SCALE_WIDTH = 128
"""`ScaledRows` hold a scale for each this many columns."""


def static(**options: Any) -> Any:
    """Marks a dataclass field as part of the pytree's structure, and so of jit's cache key."""
    return field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScaledRows:
    """Activations in fp8: element `[r, c]` is `values[r, c] * scale[r, c // ROW_SCALE_WIDTH]`.

    Each `block` columns were rounded together, so a wider block repeats its scale.
    """

    values: Array  # float8_e4m3fn [M, C]
    scale: Array  # float32 [M, ceil(C / ROW_SCALE_WIDTH)]
    block: int = static(default=ROW_SCALE_WIDTH)  # a multiple of that; it may exceed C


Rows = Array | ScaledRows


def values_of(rows: Rows) -> Array:
    return rows.values if isinstance(rows, ScaledRows) else rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Epilogue:
    """What a matmul does with the float32 products of a row r of group g, one for each weight w:

        pre_activations = [row_scale[r] * product + w.bias[g] + addend[r]]
        out[r] = activation(*pre_activations), or the only one

    An fp8 `out_dtype` gives `ScaledRows`, rounded as `quantize_rows` would round the float32 result.
    """

    out_dtype: DTypeLike = static()
    activation: Activation | None = static(default=None)
    row_scale: Array | None = None  # float32 [M]
    addends: tuple[Array, ...] | None = None  # [M, width] for each weight, in any float dtype
    saved_dtype: DTypeLike | None = static(default=None)  # of pre-activations to return; not with fp8 rows
    out_block: int = static(default=ROW_SCALE_WIDTH)  # the `block` of an fp8 result


class Product(NamedTuple):
    """A matmul's result. Whether its pre-activations are saved changes no bit of `out`."""

    out: Any  # `Rows`
    pre_activations: tuple[Array, ...] = ()


def local_experts(ids: Array, offset: Array | int, num_experts: int) -> Array:
    """Each id's expert in the shard that starts at `offset`, or -1. A negative id is never an expert."""
    # The last test cannot overflow once the first has passed.
    is_here = (ids >= jnp.maximum(offset, 0)) & (ids - num_experts < offset)
    return jnp.where(is_here, ids - offset, -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OneToken:
    """The K routes of a single token. They share no rows, so a kernel may take them unsorted."""

    ids: Array  # int32 [K]
    expert_offset: Array | None  # int32 [1]; None is 0
    num_experts: int = static()

    def expert(self, route: Any) -> Array:
        """A route's expert here, or -1. It also works on a kernel's refs."""
        offset = 0 if self.expert_offset is None else self.expert_offset[0]
        return local_experts(self.ids[route], offset, self.num_experts)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SortedRoutes:
    """The T·K routes in order of expert, then of token. Route `t * K + j` is token t's choice j.

    The routes that have an expert here fill the rows from 0 to `group_sizes.sum()`.
    """

    group_sizes: Array  # int32 [E]
    route_of_row: Array  # int32 [T·K]; unspecified past the filled rows
    row_of_route: Array  # int32 [T, K]; -1 for a route with no expert here
    one_token: OneToken | None = None  # if given, nothing was sorted: group j and row j are route j's

    @property
    def token_of_row(self) -> Array:
        return self.route_of_row // self.row_of_route.shape[1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gathered:
    """The rows `x[routes.token_of_row]`, which a back end may read from `x[T, C]` in place."""

    x: Array
    routes: SortedRoutes


@dataclass(frozen=True, kw_only=True)
class RouterOptions:
    """The static arguments of `tpu_moe.route`."""

    top_k: int
    score: str = "softmax"  # or "sigmoid" or "sqrtsoftplus"
    renormalize: bool = True
    groups: tuple[int, int] | None = None  # (count, kept)
    scale: float = 1.0
