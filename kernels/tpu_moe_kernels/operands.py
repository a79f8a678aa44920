"""The values that pass between the layer and a back end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Activation = Callable[..., Array]
"""Elementwise and hashable. Takes one float32 array for each weight of a matmul: (gate, up) or (up,)."""

ROW_SCALE_WIDTH = 128
"""The number of columns that share a scale in `ScaledRows`."""


def static(**options: Any) -> Any:
    """Marks a dataclass field as part of the pytree's structure, and so of jit's cache key."""
    return field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Weight:
    """A `[depth, width]` matrix for each group of rows, read in place from arrays that may hold more.

        matrix(g) = decoded[first_expert + g, :, first_column : first_column + width]
        decoded   = (values - zero_point) * scale * global_scale

    `first_expert` picks one layer of a stack, and `first_column` one half of a fused gate and up.
    The shapes below are those of the "plain" layout. In a back end's own layout (see `Backend.pack`)
    the arrays keep their leading axis, and the rest is that back end's business.
    """

    values: Array  # [G, depth, N]: a float type, float8_e4m3fn, (u)int8, (u)int4 or float4_e2m1fn
    bias: Array | None = None  # [G, N]
    scale: Array | None = None  # [G, ceil(depth / block rows), ceil(N / block columns)], any float type
    zero_point: Array | None = None  # integers, of scale's shape
    global_scale: Array | None = None  # float32 [G]
    first_expert: Array | None = None  # int32 scalar; None is 0
    depth: int = static()
    width: int = static()
    first_column: int = static(default=0)
    block_shape: tuple[int, int] | None = static(default=None)  # (rows, columns) that share a scale
    layout: str = static(default="plain")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transposed:
    """Weights of one shape as the backward pass reads them. Their biases are left out.

    lhs @ matrix(g) = sum over i of lhs[:, i * w : (i + 1) * w] @ parts[i].matrix(g).T      w = parts[0].width
    """

    parts: tuple[Weight, ...]

    @property
    def depth(self) -> int:
        return len(self.parts) * self.parts[0].width

    @property
    def width(self) -> int:
        return self.parts[0].depth


Weights = tuple[Weight, ...] | tuple[Transposed]
"""What one matmul multiplies its rows by."""


def alone(weight: Weight | Transposed) -> Weights:
    return (weight,)  # type: ignore[return-value]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScaledRows:
    """Activations in fp8: element `[r, c]` is `values[r, c] * scale[r, c // ROW_SCALE_WIDTH]`."""

    values: Array  # float8_e4m3fn [M, C]
    scale: Array  # float32 [M, ceil(C / ROW_SCALE_WIDTH)]


Rows = Array | ScaledRows


def local_experts(ids: Array, offset: Array | int, num_experts: int) -> Array:
    """Each id's expert in the shard that starts at `offset`, or -1."""
    return jnp.where((ids >= offset) & (ids - offset < num_experts), ids - offset, -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Choices:
    """One token's K experts, as the router gave them."""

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
    choices: Choices | None = None  # if given, nothing was sorted: group j and row j are route j's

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
