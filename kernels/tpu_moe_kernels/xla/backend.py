"""`XlaBackend`: every operation, for any device, dtype and format. It reports each step as "xla_..."."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tpu_moe_kernels.interface.backend import Backend, Problem
from tpu_moe_kernels.interface.operands import (
    ROW_SCALE_WIDTH,
    Epilogue,
    Gathered,
    Product,
    RouterOptions,
    Rows,
    ScaledRows,
    SortedRoutes,
    values_of,
)
from tpu_moe_kernels.interface.rows import float16_factors, quantize_rows, saturate
from tpu_moe_kernels.interface.weight import PLAIN, Layout, Weight, Weights
from tpu_moe_kernels.xla import routing
from tpu_moe_kernels.xla.gmm import choose_tile_rows, gmm, weight_gradient


def take_rows(x: Array, indices: Array) -> Array:
    return jnp.take(x, indices, axis=0, mode="clip")


def rmsnorm(x: Array, weight: Array, eps: float, weight_offset: float) -> Array:
    normed = x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
    return normed * (weight.astype(jnp.float32) + weight_offset)


@dataclass(frozen=True, kw_only=True)
class XlaBackend(Backend):
    name: ClassVar[str] = "xla"
    is_fallback: bool = False  # nobody asked for it by name

    def refusal(self, problem: Problem) -> None:
        return None

    def layout_for(self, weight: Weight, *, transposed: bool = False) -> Layout:
        return PLAIN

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
            # Given constant rows, XLA would drop the mask and round the sum another way.
            rows, weights = lax.optimization_barrier((rows, weights))
            terms = take_rows(x, rows).astype(jnp.float32) * weights[:, :, None]
            return jnp.where(rows[:, :, None] >= 0, terms, 0.0).sum(axis=1).astype(out_dtype)

    def gmm(
        self,
        lhs: Rows,
        weights: Weights,
        group_sizes: Array,
        epilogue: Epilogue,
        first_row: Array | None = None,
    ) -> Product:
        tile_rows = choose_tile_rows(len(values_of(lhs)), len(group_sizes))
        with self._step("xla_gmm", f"a loop over the {tile_rows}-row tiles that hold rows"):
            return gmm(lhs, weights, group_sizes, epilogue, first_row, tile_rows=tile_rows)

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
        lhs, rhs = self.rows_of(lhs), self.rows_of(rhs)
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

    def quantize_rows(self, x: Array, block: int = ROW_SCALE_WIDTH) -> ScaledRows:
        with self._step("xla_quantize_rows"):
            return quantize_rows(x, block)

    def narrow_rows(self, x: Array) -> tuple[Array, Array]:
        with self._step("xla_narrow_rows"):
            x = x.astype(jnp.float32)
            factor, inverse = float16_factors(jnp.abs(x).max(axis=1))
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
            return out.at[rows].set(saturate(scaled, out_dtype), mode="drop", wrap_negative_indices=False)

    def add_rmsnorm(
        self, x: Array, residual: Array, weight: Array, eps: float, weight_offset: float
    ) -> tuple[Array, Array]:
        with self._step("xla_add_rmsnorm"):
            summed = x.astype(jnp.float32) + residual.astype(jnp.float32)
            return rmsnorm(summed, weight, eps, weight_offset).astype(x.dtype), summed.astype(x.dtype)
