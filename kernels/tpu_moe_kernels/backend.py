"""The operations that every back end offers. The layer is written once, over these.

Callers have checked shapes and dtypes, and never pass an empty array. Any other size is the back
end's to pad. Rows that an operation calls unspecified may hold anything, NaN included.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tpu_moe_kernels.operands import (
    Activation,
    Gathered,
    RouterOptions,
    Rows,
    ScaledRows,
    SortedRoutes,
    Transposed,
    Weight,
    Weights,
)


@dataclass(frozen=True)
class Step:
    """One kernel or pass of a call, as `tpu_moe.explain` prints it."""

    kernel: str  # the name that profiles show, such as "ragged_gather_v2"; XLA's start with "xla_"
    detail: str = ""  # its tiles, or why it was chosen


@dataclass(frozen=True, kw_only=True)
class Backend(ABC):
    """A set of kernels with their settings. Hashable, so that it can be a static argument of jit."""

    name: ClassVar[str]
    listener: Callable[[Step], None] | None = None

    def report(self, kernel: str, detail: str = "") -> None:
        """Names a step while it is traced. Call it outside any jit of the kernel's own, which caches."""
        if self.listener is not None:
            self.listener(Step(kernel, detail))

    def refusal(self, operation: str, dtype: DTypeLike) -> str | None:
        """Why the method `operation` has no kernel for activations of `dtype`; None if it has one."""
        return None

    def pack(self, weight: Weight) -> Weight:
        """A plain weight in the layout that `gmm` reads with no copy; `weight` itself if it is so already.

        `gmm` takes plain weights too: it packs them on each call, and reports the step "weight_copy".
        """
        return weight

    @staticmethod
    def unpack(weight: Weight) -> Weight:
        """The plain form of what `pack` returned. It runs on any device."""
        return weight

    @abstractmethod
    def route(
        self, logits: Array, options: RouterOptions, bias: Array | None, valid: Array | None
    ) -> tuple[Array, Array]:
        """The ids int32[T, K] and weights float32[T, K] for logits `[T, E]`."""

    @abstractmethod
    def sort_routes(self, ids: Array, num_experts: int, expert_offset: Array | None) -> SortedRoutes:
        """Sorts the routes `ids - expert_offset` (int32[T, K]) that fall in `[0, num_experts)`."""

    def group_routes(self, ids: Array, num_experts: int, expert_offset: Array | None) -> SortedRoutes:
        """`sort_routes` for `gather_gmm` and `gmm_reduce` alone, which may not need the routes sorted."""
        return self.sort_routes(ids, num_experts, expert_offset)

    @abstractmethod
    def gather(self, x: Array, indices: Array, start: Array, end: Array) -> Array:
        """Row i is `x[indices[i]]` for `start <= i < end` (int32 scalars), and otherwise unspecified."""

    def gather_clamped(self, x: Array, indices: Array, start: Array, end: Array) -> Array:
        """`gather`, for indices and bounds that may be out of range."""
        end = end.clip(0, len(indices))
        return self.gather(x, indices.clip(0, len(x) - 1), start.clip(0, end), end)

    @abstractmethod
    def gather_reduce(self, x: Array, rows: Array, weights: Array, out_dtype: DTypeLike) -> Array:
        """Row t is the float32 sum of `weights[t, j] * x[rows[t, j]]` over the j with `rows[t, j] >= 0`.

        `rows` is int32[T, K], below `len(x)`, and `weights` float32[T, K]. `out_dtype` is x's or float32.
        """

    def gather_reduce_clamped(self, x: Array, indices: Array, weights: Array, valid: Array) -> Array:
        """`gather_reduce` in x's dtype, of the routes in the mask `valid`. Indices may be out of range."""
        return self.gather_reduce(x, jnp.where(valid, indices.clip(0, len(x) - 1), -1), weights, x.dtype)

    @abstractmethod
    def gmm(
        self,
        lhs: Rows,
        weights: Weights,
        group_sizes: Array,
        *,
        out_dtype: DTypeLike,
        first_row: Array | None = None,
        row_scale: Array | None = None,
        activation: Activation | None = None,
    ) -> Rows:
        """The grouped matmul. For a row r of group g, in float32:

            products = [row_scale[r] * (lhs[r] @ w.matrix(g)) + w.bias(g) for w in weights]
            out[r] = activation(*products), or the only product

        The groups follow one another from `first_row` (None is 0); other rows are unspecified.
        Unquantised weights have `lhs`'s dtype. An fp8 `out_dtype` gives `ScaledRows`, rounded as
        `quantize_rows` would round the float32 result.

        A `Transposed` comes with plain rows and no activation. Its float weights are read in place.
        A back end may decode quantised ones first, and then reports the step "weight_copy".
        """

    @abstractmethod
    def gather_gmm(
        self,
        x: Rows,
        weights: Weights,
        routes: SortedRoutes,
        *,
        out_dtype: DTypeLike,
        row_scale: Array | None = None,
        activation: Activation | None = None,
    ) -> Rows:
        """The layer's first half: `gmm` of the rows `x[routes.token_of_row]`."""

    def gather_products(
        self, x: Array, weights: tuple[Weight, ...], routes: SortedRoutes, **options: Any
    ) -> tuple[Rows, ...]:
        """`gather_gmm` with each weight alone: what the activation takes, which the backward pass needs."""
        return tuple(self.gather_gmm(x, (weight,), routes, **options) for weight in weights)

    @abstractmethod
    def gmm_reduce(
        self,
        hidden: Rows,
        weight: Weight | Transposed,
        routes: SortedRoutes,
        route_weights: Array,
        *,
        row_dtype: DTypeLike,
        out_dtype: DTypeLike,
        row_scale: Array | None = None,
    ) -> Array:
        """The layer's second half: `gmm` into rows of `row_dtype`, then their `gather_reduce`."""

    @abstractmethod
    def weight_gradient(
        self,
        lhs: Array | Gathered,
        rhs: Array | Gathered,
        group_sizes: Array,
        *,
        out_dtype: DTypeLike,
        first_row: Array | None = None,
        parts: int = 1,
    ) -> tuple[Array, ...]:
        """For `lhs[M, A]` and `rhs[M, parts * B]`, an array `[G, A, B]` for each part of rhs's columns:

            out[i][g] = lhs[rows of g].T @ rhs[rows of g, i * B : (i + 1) * B]       summed in float32

        The groups are as in `gmm`. An empty one gives exact zeros, and no row, which may hold NaN, reaches
        a group that is not its own. The two sides have one dtype, and `out_dtype` is that or float32.
        At most one side is `Gathered`, and then `first_row` is None. For a bias, A is 1.
        """

    @abstractmethod
    def quantize_rows(self, x: Array) -> ScaledRows:
        """`x` as `ScaledRows`. A block's scale is `max(its largest magnitude / 448, 2**-126)`."""

    @abstractmethod
    def narrow_rows(self, x: Array) -> tuple[Array, Array]:
        """`x[M, C]` in float16, each row times the power of two that fills its range; and their inverses."""

    @abstractmethod
    def sum_reduce(self, x: Array, factor: float | Array) -> Array:
        """`factor` times the float32 sum of `x[T, K, H]` over K, rounded once."""

    @abstractmethod
    def scatter_scaled(
        self, x: Array, rows: Array, multipliers: Array | None, out: Array | None, out_dtype: DTypeLike
    ) -> Array:
        """Row `rows[t, j]` becomes `x[t] * multipliers[t, j]`, saturating in fp8, where `rows[t, j] >= 0`.

        The other rows are those of `out`; with no `out` there are T·K rows and the others are zero.
        """

    @abstractmethod
    def add_rmsnorm(
        self, x: Array, residual: Array, weight: Array, eps: float, weight_offset: float
    ) -> tuple[Array, Array]:
        """`(normed, summed)` for `x` and `residual` of shape `[T, H]`; see `tpu_moe.fused_add_rmsnorm`."""
