"""`XlaBackend`. A subclass that has kernels for some operations inherits the rest."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tpu_moe_kernels.backend import Backend
from tpu_moe_kernels.operands import Activation, RouterOptions, Rows, ScaledRows, SortedRoutes, Weight
from tpu_moe_kernels.xla import formats, routing
from tpu_moe_kernels.xla.gmm import choose_tile_rows, gmm


def take_rows(x: Array, indices: Array) -> Array:
    return jnp.take(x, indices, axis=0, mode="clip")


@dataclass(frozen=True, kw_only=True)
class XlaBackend(Backend):
    name: ClassVar[str] = "xla"

    def _step(self, kernel: str, detail: str = "") -> AbstractContextManager[Any]:
        """Reports a step, and gives its name to the operations inside the `with` block."""
        self.report(kernel, detail)
        return jax.named_scope(kernel)

    def route(
        self, logits: Array, options: RouterOptions, bias: Array | None, valid: Array | None
    ) -> tuple[Array, Array]:
        with self._step("xla_route"):
            return routing.route(logits, options, bias, valid)

    def sort_routes(self, ids: Array, num_experts: int, expert_offset: Array | None) -> SortedRoutes:
        with self._step("xla_sort_routes", f"{ids.size} routes over {num_experts} experts"):
            return routing.sort_routes(ids, num_experts, expert_offset)

    def gather(self, x: Array, indices: Array, start: Array, end: Array) -> Array:
        with self._step("xla_gather"):
            return take_rows(x, indices)

    def gather_reduce(self, x: Array, rows: Array, weights: Array, out_dtype: DTypeLike) -> Array:
        with self._step("xla_gather_reduce"):
            terms = take_rows(x, rows).astype(jnp.float32) * weights[:, :, None]
            return jnp.where(rows[:, :, None] >= 0, terms, 0.0).sum(axis=1).astype(out_dtype)

    def gmm(
        self,
        lhs: Rows,
        weights: tuple[Weight, ...],
        group_sizes: Array,
        *,
        out_dtype: DTypeLike,
        first_row: Array | None = None,
        row_scale: Array | None = None,
        activation: Activation | None = None,
    ) -> Rows:
        tile_rows = choose_tile_rows(len(jax.tree.leaves(lhs)[0]), len(group_sizes))
        with self._step("xla_gmm", f"a loop over the {tile_rows}-row tiles that hold rows"):
            return gmm(
                lhs,
                weights,
                group_sizes,
                tile_rows=tile_rows,
                out_dtype=out_dtype,
                first_row=first_row,
                row_scale=row_scale,
                activation=activation,
            )

    def gather_gmm(
        self,
        x: Rows,
        weights: tuple[Weight, ...],
        routes: SortedRoutes,
        *,
        out_dtype: DTypeLike,
        row_scale: Array | None = None,
        activation: Activation | None = None,
    ) -> Rows:
        tokens, filled = routes.token_of_row, routes.group_sizes.sum(dtype=jnp.int32)
        rows: Rows
        if isinstance(x, ScaledRows):
            # The scales are too narrow for a kernel that moves whole rows.
            rows = ScaledRows(self.gather(x.values, tokens, jnp.int32(0), filled), take_rows(x.scale, tokens))
        else:
            rows = self.gather(x, tokens, jnp.int32(0), filled)
        return self.gmm(
            rows, weights, routes.group_sizes, out_dtype=out_dtype, row_scale=row_scale, activation=activation
        )

    def gmm_reduce(
        self,
        hidden: Rows,
        weight: Weight,
        routes: SortedRoutes,
        route_weights: Array,
        *,
        row_dtype: DTypeLike,
        out_dtype: DTypeLike,
        row_scale: Array | None = None,
    ) -> Array:
        rows = self.gmm(hidden, (weight,), routes.group_sizes, out_dtype=row_dtype, row_scale=row_scale)
        assert not isinstance(rows, ScaledRows)
        sum_dtype = out_dtype if jnp.dtype(out_dtype) == rows.dtype else jnp.float32
        return self.gather_reduce(rows, routes.row_of_route, route_weights, sum_dtype).astype(out_dtype)

    def quantize_rows(self, x: Array) -> ScaledRows:
        with self._step("xla_quantize_rows"):
            return formats.quantize_rows(x)

    def sum_reduce(self, x: Array, factor: float | Array) -> Array:
        with self._step("xla_sum_reduce"):
            return (x.sum(axis=1, dtype=jnp.float32) * factor).astype(x.dtype)

    def scatter_scaled(
        self, x: Array, rows: Array, multipliers: Array | None, out: Array | None, out_dtype: DTypeLike
    ) -> Array:
        with self._step("xla_scatter_scaled"):
            scaled = x[:, None, :].astype(jnp.float32)
            if multipliers is not None:
                scaled *= multipliers[:, :, None]
            if out is None:
                out = jnp.zeros((rows.size, x.shape[1]), out_dtype)
            return out.at[rows].set(
                formats.saturate(scaled, out_dtype), mode="drop", wrap_negative_indices=False
            )

    def add_rmsnorm(
        self, x: Array, residual: Array, weight: Array, eps: float, weight_offset: float
    ) -> tuple[Array, Array]:
        with self._step("xla_add_rmsnorm"):
            summed = x.astype(jnp.float32) + residual.astype(jnp.float32)
            normed = summed * lax.rsqrt(jnp.mean(summed * summed, axis=1, keepdims=True) + eps)
            normed *= weight.astype(jnp.float32) + weight_offset
            return normed.astype(x.dtype), summed.astype(x.dtype)
