"""The operations that every back end offers. The layer is written once, over these.

Callers have checked shapes and dtypes, and never pass an empty array. Any other size is the back
end's to pad. Rows that an operation calls unspecified may hold anything, NaN included.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractDevice
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.formats import Format
from tpu_moe_kernels.interface.operands import (
    ROW_SCALE_WIDTH,
    Epilogue,
    Gathered,
    Product,
    RouterOptions,
    Rows,
    ScaledRows,
    SortedRoutes,
)
from tpu_moe_kernels.interface.rows import FP8
from tpu_moe_kernels.interface.weight import Layout, Transposed, Weight, Weights, alone

emulated_device = jax.make_user_context(None)
"""The `AbstractDevice` that the TPU simulator or the GPU interpreter stands in for, in this thread."""


@dataclass(frozen=True)
class Problem:
    """What a call asks of a back end. Each size is that on one device, or 0 if the call has none."""

    operations: tuple[str, ...]  # the methods of `Backend` that it needs
    dtype: DTypeLike  # of the activations
    experts: int = 0
    top_k: int = 0
    row_width: int = 0  # of rows that are needed whole, to normalise or quantise them
    matrices: tuple[tuple[Format, int], ...] = ()  # the format and the depth of each


@dataclass(frozen=True)
class Step:
    """One kernel or pass of a call, as `tpu_moe.explain` prints it."""

    kernel: str  # the name that profiles show, such as "ragged_gather_v2"; XLA's start with "xla_"
    detail: str = ""  # its tiles, or why it was chosen


@dataclass(frozen=True, kw_only=True)
class Backend(ABC):
    """A set of kernels with their settings. Hashable, so that it can be a static argument of jit."""

    name: ClassVar[str]
    reason: str = ""  # why it was chosen
    device: AbstractDevice | None = None  # what the kernels compile for, unless that is the default device
    listener: Callable[[Step], None] | None = None

    def report(self, kernel: str, detail: str = "") -> None:
        """Names a step while it is traced. Call it outside any jit of the kernel's own, which caches."""
        if self.listener is not None:
            self.listener(Step(kernel, detail))

    @abstractmethod
    def refusal(self, problem: Problem) -> str | None:
        """Why it cannot run `problem`, forward or backward; None if it can."""

    @abstractmethod
    def layout_for(self, weight: Weight, *, transposed: bool = False) -> Layout | None:
        """The layout in which the matmuls read `weight`: its own if they can, and None if it must be decoded.

        Callers convert weights first, so a matmul never copies one.
        """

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
        epilogue: Epilogue,
        first_row: Array | None = None,
    ) -> Product:
        """The grouped matmul: `epilogue` of `lhs[r] @ w.matrix(g)` for each weight, for row r of group g.

        The groups follow one another from `first_row` (None is 0); other rows are unspecified. Float
        weights have `lhs`'s dtype. A `Transposed` comes with float rows and no activation.
        """

    def gather_gmm(self, x: Rows, weights: Weights, routes: SortedRoutes, epilogue: Epilogue) -> Product:
        """The layer's first half: `gmm` of the rows `x[routes.token_of_row]`."""
        rows: Rows
        if isinstance(x, ScaledRows):
            # The scales are too narrow for a kernel that moves whole rows.
            scale = jnp.take(x.scale, routes.token_of_row, axis=0, mode="clip")
            rows = ScaledRows(self.rows_of(Gathered(x.values, routes)), scale, x.block)
        else:
            rows = self.rows_of(Gathered(x, routes))
        return self.gmm(rows, weights, routes.group_sizes, epilogue)

    def gmm_reduce(
        self,
        hidden: Rows,
        weight: Weight | Transposed,
        routes: SortedRoutes,
        epilogue: Epilogue,
        route_weights: Array,
        out_dtype: DTypeLike,
    ) -> Array:
        """The layer's second half: `gmm`, then the `gather_reduce` of its rows."""
        rows = self.gmm(hidden, alone(weight), routes.group_sizes, epilogue).out
        sum_dtype = out_dtype if jnp.dtype(out_dtype) == rows.dtype else jnp.float32
        return self.gather_reduce(rows, routes.row_of_route, route_weights, sum_dtype).astype(out_dtype)

    def rows_of(self, rows: Array | Gathered) -> Array:
        """`rows`, gathered if they are not yet."""
        if not isinstance(rows, Gathered):
            return rows
        filled = rows.routes.group_sizes.sum(dtype=jnp.int32)
        return self.gather(rows.x, rows.routes.token_of_row, jnp.int32(0), filled)

    def activate_apart(
        self, multiply: Callable[[int, Epilogue], Product], count: int, epilogue: Epilogue, reason: str
    ) -> Product:
        """A matmul of `count` weights as one `multiply(i, epilogue)` for each, and the activation in XLA."""
        assert epilogue.activation is not None
        products = []
        for i in range(count):
            addends = epilogue.addends and epilogue.addends[i : i + 1]
            own = replace(epilogue, out_dtype=jnp.float32, activation=None, addends=addends, saved_dtype=None)
            products.append(multiply(i, own).out)
        self.report("xla_activation", reason)
        with jax.named_scope("xla_activation"):
            result = epilogue.activation(*products)
        is_fp8 = epilogue.out_dtype == FP8
        out = self.quantize_rows(result, epilogue.out_block) if is_fp8 else result.astype(epilogue.out_dtype)
        if epilogue.saved_dtype is None:
            return Product(out)
        return Product(out, tuple(product.astype(epilogue.saved_dtype) for product in products))

    def quantize_apart(self, multiply: Callable[[Epilogue], Product], epilogue: Epilogue) -> Product:
        """A matmul with an fp8 result as `multiply(epilogue)` in float32, and then `quantize_rows`."""
        result = multiply(replace(epilogue, out_dtype=jnp.dtype(jnp.float32))).out
        return Product(self.quantize_rows(result, epilogue.out_block))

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
    def quantize_rows(self, x: Array, block: int = ROW_SCALE_WIDTH) -> ScaledRows:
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
