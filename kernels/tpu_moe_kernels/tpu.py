"""`TpuBackend`: SparseCore gathers around TensorCore matmuls. Routing and sorting stay with XLA.

    x --gather--> rows --gmm, activation--> hidden --gmm--> rows --gather-reduce--> y
      SparseCore         TensorCore                 TensorCore     SparseCore

A SparseCore moves 32-bit elements, so between the two kinds of core narrower rows travel packed, several
columns to an int32.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from tpu_moe_kernels import sparse_core
from tpu_moe_kernels.operands import (
    Activation,
    Gathered,
    Rows,
    ScaledRows,
    SortedRoutes,
    Transposed,
    Weight,
    Weights,
    alone,
)
from tpu_moe_kernels.tensor_core import layout, rowwise, weight_gradient
from tpu_moe_kernels.tensor_core.chip import chip_info
from tpu_moe_kernels.tensor_core.gmm import gmm, plan_gmm
from tpu_moe_kernels.xla import XlaBackend

_FLOAT16_OPERATIONS = ("route", "sort_routes", "gather")  # XLA's own, or moving only bits


@dataclass(frozen=True, kw_only=True)
class TpuBackend(XlaBackend):
    name: ClassVar[str] = "tpu"
    device_kind: str
    gather_version: str = "v2"
    gather_reduce_version: str = "v2"

    @property
    def chip(self) -> pltpu.TpuInfo:
        return chip_info(self.device_kind)

    @property
    def has_sparse_core(self) -> bool:
        return self.chip.sparse_core is not None

    def refusal(self, operation: str, dtype: DTypeLike) -> str | None:
        if self.chip.generation < 4:
            return f"the kernels need a TPU v4 or later, and this is a {self.device_kind}"
        if jnp.dtype(dtype) == jnp.float16 and operation not in _FLOAT16_OPERATIONS:
            return "a TPU's kernels cannot compute in float16"
        return None

    def report(self, kernel: str, detail: str = "") -> None:
        if kernel.startswith("xla_gather"):
            detail = f"a {self.device_kind} has no SparseCore"
        super().report(kernel, detail)

    def pack(self, weight: Weight) -> Weight:
        return layout.pack(weight, self.chip)

    @staticmethod
    def unpack(weight: Weight) -> Weight:
        return layout.unpack(weight)

    def gather(self, x: Array, indices: Array, start: Array, end: Array) -> Array:
        if not self.has_sparse_core:
            return super().gather(x, indices, start, end)
        version = self.gather_version
        self.report(f"ragged_gather_{version}", sparse_core.describe_gather(x, version, rows=len(indices)))
        return sparse_core.gather(x, indices, start, end, version=version)

    def gather_reduce(self, x: Array, rows: Array, weights: Array, out_dtype: DTypeLike) -> Array:
        if not self.has_sparse_core:
            return super().gather_reduce(x, rows, weights, out_dtype)
        self._report_gather_reduce(x, rows, out_dtype, packed=False)
        return sparse_core.gather_reduce(x, rows, weights, out_dtype, version=self.gather_reduce_version)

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
        options: dict[str, Any] = {"out_dtype": out_dtype, "activation": activation}
        return self._matmul(lhs, weights, group_sizes, first_row, row_scale, **options)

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
        options: dict[str, Any] = {"out_dtype": out_dtype, "activation": activation}
        # Packed rows cannot be cut into a run for each weight.
        if not self._gathers_packed or (isinstance(weights[0], Transposed) and len(weights[0].parts) > 1):
            return super().gather_gmm(x, weights, routes, row_scale=row_scale, **options)
        rows = jax.tree.map(lambda array: self._gather_packed(array, routes.row_of_route), x)
        options.update(rows=routes.row_of_route.size, lhs_dtype=_values(x).dtype)
        return self._matmul(rows, weights, routes.group_sizes, None, row_scale, **options)

    def gather_products(
        self, x: Array, weights: tuple[Weight, ...], routes: SortedRoutes, **options: Any
    ) -> tuple[Rows, ...]:
        rows = self._routed_rows(Gathered(x, routes))
        options.update(rows=routes.row_of_route.size, lhs_dtype=x.dtype)
        return tuple(self._matmul(rows, (w,), routes.group_sizes, None, None, **options) for w in weights)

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
        if not self.has_sparse_core or jnp.dtype(row_dtype) != jnp.bfloat16:
            dtypes = {"row_dtype": row_dtype, "out_dtype": out_dtype}
            return super().gmm_reduce(hidden, weight, routes, route_weights, row_scale=row_scale, **dtypes)
        options = {"out_dtype": row_dtype, "out_words": sparse_core.packed_width(weight.width)}
        words = _values(self._matmul(hidden, alone(weight), routes.group_sizes, None, row_scale, **options))
        self._report_gather_reduce(words, routes.row_of_route, out_dtype, packed=True)
        return sparse_core.gather_reduce_packed(
            words,
            routes.row_of_route,
            route_weights,
            weight.width,
            out_dtype,
            version=self.gather_reduce_version,
        )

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
        left, right = (side.x if isinstance(side, Gathered) else side for side in (lhs, rhs))
        rows = len(right if isinstance(lhs, Gathered) else left)
        lhs, rhs = self._routed_rows(lhs), self._routed_rows(rhs) if parts == 1 else self._rows(rhs)
        plan = weight_gradient.plan_weight_gradient(
            chip=self.chip,
            rows=rows,
            groups=len(group_sizes),
            widths=(left.shape[1], right.shape[1] // parts),
            packing=tuple(side.dtype.itemsize // left.dtype.itemsize for side in (lhs, rhs)),
            parts=parts,
            dtype=left.dtype,
            out_dtype=jnp.dtype(out_dtype),
        )
        self.report(weight_gradient.NAME, str(plan))
        return weight_gradient.weight_gradient(lhs, rhs, group_sizes, first_row, plan=plan)

    def quantize_rows(self, x: Array) -> ScaledRows:
        self.report("tensor_core_quantize_rows")
        return rowwise.quantize_rows(x, chip=self.chip)

    def sum_reduce(self, x: Array, factor: float | Array) -> Array:
        self.report("tensor_core_sum_reduce")
        return rowwise.sum_reduce(x, factor, chip=self.chip)

    def add_rmsnorm(
        self, x: Array, residual: Array, weight: Array, eps: float, weight_offset: float
    ) -> tuple[Array, Array]:
        self.report("tensor_core_add_rmsnorm")
        return rowwise.add_rmsnorm(x, residual, weight, eps, weight_offset, chip=self.chip)

    def scatter_scaled(
        self, x: Array, rows: Array, multipliers: Array | None, out: Array | None, out_dtype: DTypeLike
    ) -> Array:
        """The layer's gather puts each token in its rows, and one pass scales them."""
        count = rows.size if out is None else len(out)
        routes = jnp.arange(rows.size, dtype=jnp.int32)
        route_of_row = jnp.full(count, -1, jnp.int32)
        route_of_row = route_of_row.at[rows.ravel()].set(routes, mode="drop", wrap_negative_indices=False)
        if self._gathers_packed:
            moved = self._gather_packed(x, rows, num_rows=count)
        else:
            moved = self.gather(x, jnp.maximum(route_of_row, 0) // rows.shape[1], *jnp.int32([0, count]))
        if multipliers is None:
            multipliers = jnp.ones(count, jnp.float32)
        else:
            multipliers = jnp.take(multipliers.ravel(), route_of_row, mode="clip")
        self.report("tensor_core_scale_rows")
        result = jax.ShapeDtypeStruct((count, x.shape[1]), out_dtype)
        return rowwise.scale_rows(moved, x.dtype, route_of_row >= 0, multipliers, out, result, chip=self.chip)

    @property
    def _gathers_packed(self) -> bool:
        return self.has_sparse_core and self.gather_version == "v2"

    def _gather_packed(self, x: Array, rows: Array, num_rows: int | None = None) -> Array:
        self.report("ragged_gather_v2", sparse_core.describe_gather_packed(x, rows.shape[1]))
        return sparse_core.gather_packed(x, rows, num_rows=num_rows)

    def _routed_rows(self, rows: Array | Gathered) -> Array:
        """Packed, if the gather packs them."""
        if isinstance(rows, Gathered) and self._gathers_packed:
            return self._gather_packed(rows.x, rows.routes.row_of_route)
        return self._rows(rows)

    def _report_gather_reduce(self, x: Array, rows: Array, out_dtype: DTypeLike, *, packed: bool) -> None:
        version = self.gather_reduce_version
        detail = sparse_core.describe_gather_reduce(x, rows.shape, out_dtype, version, packed=packed)
        self.report(f"ragged_gather_reduce_{version}", detail)

    def _matmul(
        self,
        lhs: Rows,
        weights: Weights,
        group_sizes: Array,
        first_row: Array | None,
        row_scale: Array | None,
        **options: Any,
    ) -> Rows:
        """`options` are those of `plan_gmm`. Packed rows need `rows` and `lhs_dtype` among them."""
        groups = len(group_sizes)
        options = {"rows": len(_values(lhs)), "lhs_dtype": _values(lhs).dtype, **options}
        if isinstance(weights[0], Transposed):
            parts = tuple(self._decoded(part, groups, options["lhs_dtype"]) for part in weights[0].parts)
            weights = (Transposed(parts),)
        else:
            weights = tuple(self._readable(weight, groups) for weight in weights)
        plan = plan_gmm(groups=groups, weights=weights, chip=self.chip, **options)
        self.report(plan.name, str(plan.tiles))
        return gmm(lhs, weights, group_sizes, first_row, row_scale, plan=plan)

    def _readable(self, weight: Weight, groups: int) -> Weight:
        if self.pack(weight) is weight:
            return weight
        self.report("weight_copy", "the weights are converted on every call; call Experts.pack() once")
        first, weight = weight.first_expert, replace(weight, first_expert=None)
        if first is not None:  # only this layer of a stack
            weight = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, first, groups), weight)
        return self.pack(weight)


def _values(rows: Rows) -> Array:
    return rows.values if isinstance(rows, ScaledRows) else rows
