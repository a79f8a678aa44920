"""`TpuBackend`: SparseCore gathers around TensorCore matmuls.

    x --gather--> rows --gmm, activation--> hidden --gmm--> rows --gather-reduce--> y
      SparseCore         TensorCore                 TensorCore     SparseCore

A SparseCore moves 32-bit elements, so between the two kinds of core narrower rows travel packed, several
columns to an int32. With few routes no SparseCore runs: the matmuls move the rows; see `one_hot.py`.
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
from tpu_moe_kernels.interface.weight import Layout, Transposed, Weight, Weights, alone
from tpu_moe_kernels.tpu import layout, sparse_core
from tpu_moe_kernels.tpu.tensor_core import one_hot, route, rowwise, sort_routes, tiles, weight_gradient
from tpu_moe_kernels.tpu.tensor_core.chip import chip_info
from tpu_moe_kernels.tpu.tensor_core.gmm import Reduction, gmm
from tpu_moe_kernels.tpu.tensor_core.gmm_plan import plan_gmm
from tpu_moe_kernels.tpu.tensor_core.row_formats import join_scales
from tpu_moe_kernels.xla import XlaBackend

_FLOAT16_OPERATIONS = {"route", "sort_routes", "gather"}  # they widen it first, or move only bits


@dataclass(frozen=True, kw_only=True)
class TpuBackend(Backend):
    name: ClassVar[str] = "tpu"
    device_kind: str = "TPU v6e"  # every chip reads in place what is packed for this one
    gather_version: str | None = None  # None chooses by size
    gather_reduce_version: str | None = None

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
        if "route" in problem.operations and problem.experts > (most := route.most_experts(self.chip)):
            return f"there are {problem.experts} experts, and the router's VMEM holds {most}"
        has_kernels = self.has_sparse_core or self.gather_reduce_version == "one_hot"
        if has_kernels and problem.top_k > sparse_core.MAX_TOP_K:
            return f"{problem.top_k} routes a token are more than the kernels' {sparse_core.MAX_TOP_K}"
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

        return XlaBackend(listener=relay)

    @property
    def _xla_gathers(self) -> XlaBackend:
        return self._xla(f"a {self.device_kind} has no SparseCore")

    def _version(self, chosen: str | None, *row_counts: int) -> str:
        """What moves rows between arrays of these heights: a version, or "xla"."""
        version = chosen or ("one_hot" if max(row_counts) <= one_hot.MOST_ROUTES else "v2")
        return version if version == "one_hot" or self.has_sparse_core else "xla"

    def route(
        self, logits: Array, options: RouterOptions, bias: Array | None, valid: Array | None
    ) -> tuple[Array, Array]:
        self.report(route.NAME, "a lane for each token")
        return route.route(logits, options, bias, valid, chip=self.chip)

    def sort_routes(self, ids: Array, num_experts: int, expert_offset: Array | None) -> SortedRoutes:
        self.report(sort_routes.NAME, f"counts {ids.size} routes over {num_experts} experts")
        return sort_routes.sort_routes(ids, num_experts, expert_offset, chip=self.chip)

    def narrow_rows(self, x: Array) -> tuple[Array, Array]:
        return self._xla().narrow_rows(x)

    def gather(self, x: Array, indices: Array, start: Array, end: Array) -> Array:
        version = self._version(self.gather_version, len(x), len(indices))
        if version == "xla":
            return self._xla_gathers.gather(x, indices, start, end)
        if version == "one_hot":
            self.report(one_hot.GATHER_NAME)
            return one_hot.gather(x, indices, chip=self.chip)
        self.report(f"ragged_gather_{version}", sparse_core.describe_gather(x, version, rows=len(indices)))
        return sparse_core.gather(x, indices, start, end, version=version)

    def gather_reduce(self, x: Array, rows: Array, weights: Array, out_dtype: DTypeLike) -> Array:
        version = self._version(self.gather_reduce_version, len(x), rows.size)
        if version == "xla":
            return self._xla_gathers.gather_reduce(x, rows, weights, out_dtype)
        if version == "one_hot":
            self.report(one_hot.REDUCE_NAME)
            return one_hot.gather_reduce(x, rows, weights, out_dtype, chip=self.chip)
        self._report_gather_reduce(version, x, rows, out_dtype, packed=False)
        return sparse_core.gather_reduce(x, rows, weights, out_dtype, version=version)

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
        rows = routes.row_of_route
        version = self._version(self.gather_version, rows.size)
        # Neither packed nor gathered rows can be cut into a run for each weight.
        has_runs = isinstance(weights[0], Transposed) and len(weights[0].parts) > 1
        if version == "one_hot" and rows.size <= one_hot.MOST_ROUTES and not has_runs:
            return self._matmul(x, weights, routes.group_sizes, epilogue, routes=routes)
        if version != "v2" or has_runs:
            return super().gather_gmm(x, weights, routes, epilogue)
        words = self._gather_packed(join_scales(x) if isinstance(x, ScaledRows) else x, rows)
        return self._matmul(words, weights, routes.group_sizes, epilogue, **_sizes(x, rows.size))

    def gmm_reduce(
        self,
        hidden: Rows,
        weight: Weight | Transposed,
        routes: SortedRoutes,
        epilogue: Epilogue,
        route_weights: Array,
        out_dtype: DTypeLike,
    ) -> Array:
        rows, weights = routes.row_of_route, alone(weight)
        version = self._version(self.gather_reduce_version, rows.size)
        if version == "one_hot" and rows.size <= one_hot.MOST_ROUTES:
            sizes = _sizes(hidden, rows.size, moved_routes=rows.shape)
            if plan := plan_gmm(len(routes.group_sizes), weights, epilogue, chip=self.chip, **sizes):
                self.report(plan.name, f"{plan.tiles}; sums each token's rows (one_hot)")
                reduction = Reduction(rows, route_weights, jnp.dtype(out_dtype))
                return gmm(hidden, weights, routes.group_sizes, epilogue, plan=plan, reduction=reduction).out
        if version not in ("v1", "v2") or jnp.dtype(epilogue.out_dtype) != jnp.bfloat16:
            return super().gmm_reduce(hidden, weight, routes, epilogue, route_weights, out_dtype)
        out_words = sparse_core.packed_width(weight.width)
        words = self._matmul(hidden, weights, routes.group_sizes, epilogue, out_words=out_words).out
        self._report_gather_reduce(version, words, rows, out_dtype, packed=True)
        return sparse_core.gather_reduce_packed(
            words, rows, route_weights, weight.width, out_dtype, version=version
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

    def quantize_rows(self, x: Array, block: int = ROW_SCALE_WIDTH) -> ScaledRows:
        if x.shape[1] > rowwise.widest_row(self.chip):
            return self._xla("the rows are too wide for VMEM").quantize_rows(x, block)
        self.report("tensor_core_quantize_rows")
        return rowwise.quantize_rows(x, block, chip=self.chip)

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
        if self._version(self.gather_version, len(x), count) == "v2":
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

    def _gather_packed(self, x: Array, rows: Array, num_rows: int | None = None) -> Array:
        self.report("ragged_gather_v2", sparse_core.describe_gather_packed(x, rows.shape[1]))
        return sparse_core.gather_packed(x, rows, num_rows=num_rows)

    def _routed_rows(self, rows: Array | Gathered) -> Array:
        """Packed, if the gather packs them."""
        if (
            isinstance(rows, Gathered)
            and self._version(self.gather_version, rows.routes.row_of_route.size) == "v2"
        ):
            return self._gather_packed(rows.x, rows.routes.row_of_route)
        return self.rows_of(rows)

    def _report_gather_reduce(
        self, version: str, x: Array, rows: Array, out_dtype: DTypeLike, *, packed: bool
    ) -> None:
        detail = sparse_core.describe_gather_reduce(x, rows.shape, out_dtype, version, packed=packed)
        self.report(f"ragged_gather_reduce_{version}", detail)

    def _matmul(
        self,
        lhs: Rows,
        weights: Weights,
        group_sizes: Array,
        epilogue: Epilogue,
        first_row: Array | None = None,
        routes: SortedRoutes | None = None,
        **options: Any,
    ) -> Product:
        """With `routes` it gathers its rows from `lhs`. Packed rows need `_sizes` among the `options`."""

        def multiply(weights: Weights, epilogue: Epilogue) -> Product:
            return self._matmul(lhs, weights, group_sizes, epilogue, first_row, routes, **options)

        if reason := obstacle(epilogue.activation, len(weights), tensor_core_primitives()):
            return self.activate_apart(
                lambda i, own: multiply(alone(weights[i]), own), len(weights), epilogue, reason
            )
        rows = None if routes is None else routes.row_of_route
        sizes = _sizes(lhs) if rows is None else _sizes(lhs, rows.size, moved_routes=rows.shape)
        if plan := plan_gmm(len(group_sizes), weights, epilogue, chip=self.chip, **sizes | options):
            self.report(plan.name, f"{plan.tiles}{'' if rows is None else '; gathers its rows (one_hot)'}")
            return gmm(lhs, weights, group_sizes, epilogue, first_row, plan=plan, row_of_route=rows)
        if routes is not None:
            return super().gather_gmm(lhs, weights, routes, epilogue)
        return self.quantize_apart(lambda own: multiply(weights, own), epilogue)


def _sizes(lhs: Rows, rows: int | None = None, **others: Any) -> dict[str, Any]:
    """What `plan_gmm` needs to know of `lhs`, or of `rows` rows that are gathered from it."""
    sizes = {"rows": rows or len(values_of(lhs)), "lhs_dtype": values_of(lhs).dtype, **others}
    return sizes | {"lhs_block": lhs.block} if isinstance(lhs, ScaledRows) else sizes
