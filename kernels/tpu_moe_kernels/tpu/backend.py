"""`TpuBackend`: SparseCore gathers around TensorCore matmuls. Routing and sorting stay with XLA.

    x --gather--> rows --gmm, activation--> hidden --gmm--> rows --gather-reduce--> y
      SparseCore         TensorCore                 TensorCore     SparseCore

A SparseCore moves 32-bit elements, so between the two kinds of core narrower rows travel packed, several
columns to an int32.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from tpu_moe_kernels._jax.pallas_tpu import chip_version_from_device_kind, tensor_core_primitives
from tpu_moe_kernels.interface.activation import obstacle
from tpu_moe_kernels.interface.backend import Backend, Problem, Step
from tpu_moe_kernels.interface.operands import (
    Epilogue,
    Gathered,
    Product,
    RouterOptions,
    Rows,
    ScaledRows,
    SortedRoutes,
    values_of,
)
from tpu_moe_kernels.interface.weight import Layout, Transposed, Weight, Weights, alone
from tpu_moe_kernels.tpu import layout, sparse_core
from tpu_moe_kernels.tpu.tensor_core import rowwise, tiles, weight_gradient
from tpu_moe_kernels.tpu.tensor_core.chip import chip_info
from tpu_moe_kernels.tpu.tensor_core.gmm import gmm, plan_gmm
from tpu_moe_kernels.xla import XlaBackend

_FLOAT16_OPERATIONS = {"route", "sort_routes", "gather"}  # XLA's own, or moving only bits


@dataclass(frozen=True, kw_only=True)
class TpuBackend(Backend):
    name: ClassVar[str] = "tpu"
    device_kind: str = "TPU v6e"  # every chip reads in place what is packed for this one
    gather_version: str = "v2"
    gather_reduce_version: str = "v2"

    @property
    def chip(self) -> pltpu.TpuInfo:
        return chip_info(self.device_kind)

    @property
    def has_sparse_core(self) -> bool:
        return self.chip.sparse_core is not None

    def refusal(self, problem: Problem) -> str | None:
        if chip_version_from_device_kind(self.device_kind) is None or self.chip.generation < 4:
            return f"the kernels need a TPU v4 or later that JAX knows, and this is a {self.device_kind}"
        if jnp.dtype(problem.dtype) == jnp.float16 and not set(problem.operations) <= _FLOAT16_OPERATIONS:
            return "a TPU's kernels cannot compute in float16"
        if self.has_sparse_core and problem.top_k > sparse_core.MAX_TOP_K:
            return f"{problem.top_k} routes a token are more than a SparseCore's {sparse_core.MAX_TOP_K}"
        if problem.row_width > (widest := rowwise.widest_row(self.chip)):
            return f"x has {problem.row_width} columns, and the chip's VMEM holds {widest}"
        for format, depth in problem.matrices:
            if not tiles.fits(format, depth, problem.dtype, self.chip):
                return f"no tile of {depth} rows with block_shape={format.block_shape} fits the chip's VMEM"
        return None

    def layout_for(self, weight: Weight, *, transposed: bool = False) -> Layout | None:
        if transposed and weight.format.is_quantized:
            return None
        return layout.layout_for(weight, self.chip.generation)

    def _xla(self, reason: str | None = None) -> XlaBackend:
        """For the steps that have no kernel. It reports them, with `reason` for their detail."""

        def relay(step: Step) -> None:
            self.report(step.kernel, reason or step.detail)

        return XlaBackend(listener=relay, unrolls_search=True)

    @property
    def _xla_gathers(self) -> XlaBackend:
        return self._xla(f"a {self.device_kind} has no SparseCore")

    def route(
        self, logits: Array, options: RouterOptions, bias: Array | None, valid: Array | None
    ) -> tuple[Array, Array]:
        return self._xla().route(logits, options, bias, valid)

    def sort_routes(self, ids: Array, num_experts: int, expert_offset: Array | None) -> SortedRoutes:
        return self._xla().sort_routes(ids, num_experts, expert_offset)

    def narrow_rows(self, x: Array) -> tuple[Array, Array]:
        return self._xla().narrow_rows(x)

    def gather(self, x: Array, indices: Array, start: Array, end: Array) -> Array:
        if not self.has_sparse_core:
            return self._xla_gathers.gather(x, indices, start, end)
        version = self.gather_version
        self.report(f"ragged_gather_{version}", sparse_core.describe_gather(x, version, rows=len(indices)))
        return sparse_core.gather(x, indices, start, end, version=version)

    def gather_reduce(self, x: Array, rows: Array, weights: Array, out_dtype: DTypeLike) -> Array:
        if not self.has_sparse_core:
            return self._xla_gathers.gather_reduce(x, rows, weights, out_dtype)
        self._report_gather_reduce(x, rows, out_dtype, packed=False)
        return sparse_core.gather_reduce(x, rows, weights, out_dtype, version=self.gather_reduce_version)

    def gmm(
        self,
        lhs: Rows,
        weights: Weights,
        group_sizes: Array,
        epilogue: Epilogue,
        first_row: Array | None = None,
    ) -> Product:
        return self._matmul(lhs, weights, group_sizes, epilogue, first_row)

    def gather_gmm(self, x: Rows, weights: Weights, routes: SortedRoutes, epilogue: Epilogue) -> Product:
        # Packed rows cannot be cut into a run for each weight.
        if not self._gathers_packed or (isinstance(weights[0], Transposed) and len(weights[0].parts) > 1):
            return super().gather_gmm(x, weights, routes, epilogue)
        rows = jax.tree.map(lambda array: self._gather_packed(array, routes.row_of_route), x)
        sizes: dict[str, Any] = {"rows": routes.row_of_route.size, "lhs_dtype": values_of(x).dtype}
        return self._matmul(rows, weights, routes.group_sizes, epilogue, **sizes)

    def gmm_reduce(
        self,
        hidden: Rows,
        weight: Weight | Transposed,
        routes: SortedRoutes,
        epilogue: Epilogue,
        route_weights: Array,
        out_dtype: DTypeLike,
    ) -> Array:
        if not self.has_sparse_core or jnp.dtype(epilogue.out_dtype) != jnp.bfloat16:
            return super().gmm_reduce(hidden, weight, routes, epilogue, route_weights, out_dtype)
        out_words = sparse_core.packed_width(weight.width)
        words = self._matmul(hidden, alone(weight), routes.group_sizes, epilogue, out_words=out_words).out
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
        lhs, rhs = self._routed_rows(lhs), self._routed_rows(rhs) if parts == 1 else self.rows_of(rhs)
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
        return self.rows_of(rows)

    def _report_gather_reduce(self, x: Array, rows: Array, out_dtype: DTypeLike, *, packed: bool) -> None:
        version = self.gather_reduce_version
        detail = sparse_core.describe_gather_reduce(x, rows.shape, out_dtype, version, packed=packed)
        self.report(f"ragged_gather_reduce_{version}", detail)

    def _matmul(
        self,
        lhs: Rows,
        weights: Weights,
        group_sizes: Array,
        epilogue: Epilogue,
        first_row: Array | None = None,
        **options: Any,
    ) -> Product:
        """`options` are those of `plan_gmm`. Packed rows need `rows` and `lhs_dtype` among them."""
        if reason := obstacle(epilogue.activation, len(weights), tensor_core_primitives()):

            def multiply(i: int, own: Epilogue) -> Product:
                return self._matmul(lhs, alone(weights[i]), group_sizes, own, first_row, **options)

            return self.activate_apart(multiply, len(weights), epilogue, reason)
        options = {"rows": len(values_of(lhs)), "lhs_dtype": values_of(lhs).dtype, **options}
        plan = plan_gmm(
            groups=len(group_sizes), weights=weights, epilogue=epilogue, chip=self.chip, **options
        )
        self.report(plan.name, str(plan.tiles))
        return gmm(lhs, weights, group_sizes, epilogue, first_row, plan=plan)
