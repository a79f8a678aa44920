"""`XlaBackend`. A subclass that has kernels for some operations inherits the rest."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tpu_moe_kernels.backend import Backend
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
    alone,
)
from tpu_moe_kernels.xla import formats, routing
from tpu_moe_kernels.xla.gmm import choose_tile_rows, gmm, weight_gradient


def take_rows(x: Array, indices: Array) -> Array:
    return jnp.take(x, indices, axis=0, mode="clip")


def rmsnorm(x: Array, weight: Array, eps: float, weight_offset: float) -> Array:
    normed = x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
    return normed * (weight.astype(jnp.float32) + weight_offset)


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
        weights: Weights,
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
        weights: Weights,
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
        weight: Weight | Transposed,
        routes: SortedRoutes,
        route_weights: Array,
        *,
        row_dtype: DTypeLike,
        out_dtype: DTypeLike,
        row_scale: Array | None = None,
    ) -> Array:
        rows = self.gmm(hidden, alone(weight), routes.group_sizes, out_dtype=row_dtype, row_scale=row_scale)
        assert not isinstance(rows, ScaledRows)
        sum_dtype = out_dtype if jnp.dtype(out_dtype) == rows.dtype else jnp.float32
        return self.gather_reduce(rows, routes.row_of_route, route_weights, sum_dtype).astype(out_dtype)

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
        lhs, rhs = self._rows(lhs), self._rows(rhs)
        tile_rows = choose_tile_rows(len(lhs), len(group_sizes))
        with self._step("xla_weight_gradient", f"a loop over each group's {tile_rows}-row tiles"):
            return weight_gradient(
                lhs,
                rhs,
                group_sizes,
                tile_rows=tile_rows,
                out_dtype=out_dtype,
                first_row=first_row,
                parts=parts,
            )

    def _rows(self, rows: Array | Gathered) -> Array:
        if not isinstance(rows, Gathered):
            return rows
        filled = rows.routes.group_sizes.sum(dtype=jnp.int32)
        return self.gather(rows.x, rows.routes.token_of_row, jnp.int32(0), filled)

    def _decoded(self, weight: Weight, groups: int, dtype: DTypeLike) -> Weight:
        """A quantised weight as plain floats with no bias, for a kernel that cannot read it transposed."""
        if weight.scale is None:
            return weight
        self.report("weight_copy", f"the backward pass decodes the weights to {jnp.dtype(dtype)}")
        first, weight = weight.first_expert, replace(weight, first_expert=None)
        if first is not None:  # only this layer of a stack
            weight = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, first, groups), weight)
        weight = self.unpack(weight)
        assert weight.scale is not None and weight.block_shape is not None
        values = formats.decode(
            weight.values, weight.scale, weight.zero_point, weight.global_scale, weight.block_shape
        )
        values = values[:, :, weight.first_column : weight.first_column + weight.width].astype(dtype)
        return Weight(values=values, depth=weight.depth, width=weight.width)

    def quantize_rows(self, x: Array) -> ScaledRows:
        with self._step("xla_quantize_rows"):
            return formats.quantize_rows(x)

    def narrow_rows(self, x: Array) -> tuple[Array, Array]:
        x = x.astype(jnp.float32)
        factor, inverse = formats.float16_factors(jnp.abs(x).max(axis=1))
        return (x * factor[:, None]).astype(jnp.float16), inverse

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
            return rmsnorm(summed, weight, eps, weight_offset).astype(x.dtype), summed.astype(x.dtype)
