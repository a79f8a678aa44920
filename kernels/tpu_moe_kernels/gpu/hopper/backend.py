"""`HopperBackend`, and which devices it serves.

The kernel modules need JAX 0.11.2, so each is imported when it is first used. Packing needs none of them.
"""

import importlib.util
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tpu_moe_kernels.gpu.hopper import layout
from tpu_moe_kernels.interface.activation import obstacle
from tpu_moe_kernels.interface.backend import Backend, Problem
from tpu_moe_kernels.interface.operands import (
    ROW_SCALE_WIDTH,
    Epilogue,
    Gathered,
    OneToken,
    Product,
    RouterOptions,
    Rows,
    ScaledRows,
    SortedRoutes,
)
from tpu_moe_kernels.interface.rows import FP8, dequantize_rows
from tpu_moe_kernels.interface.weight import Layout, Transposed, Weight, Weights, alone
from tpu_moe_kernels.xla import XlaBackend

OLDEST_JAX = (0, 11, 2)
H100_SM_COUNT = 132
MOST_EXPERTS = 4096  # on one device: the kernels keep a few counters for each in SMEM
MOST_ROW_COLUMNS = 65536  # a row stays in one block's registers


def unavailable_reason(device: Any) -> str | None:
    """Why the kernels cannot run on a `jax.Device` or an `AbstractDevice`; None if they can."""
    if isinstance(device, jax.Device):
        is_hopper = getattr(device, "compute_capability", None) == "9.0"
    else:
        is_hopper = any(model in device.device_kind for model in ("H100", "H200", "H800", "H20"))
    if not is_hopper:
        return "not a Hopper GPU"
    if jax.__version_info__ < OLDEST_JAX:
        return f"the Hopper kernels need JAX 0.11.2 or later, and this is {jax.__version__}"
    if importlib.util.find_spec("absl") is None:
        return "Mosaic GPU needs absl-py, which tpu-moe[cuda] installs"
    return None


def _groups(routes: SortedRoutes) -> Array | OneToken:
    return routes.group_sizes if routes.one_token is None else routes.one_token


def _top_k(routes: SortedRoutes | None) -> int:
    return 1 if routes is None else routes.row_of_route.shape[1]


@dataclass(frozen=True, kw_only=True)
class HopperBackend(Backend):
    name: ClassVar[str] = "hopper"
    sm_count: int = H100_SM_COUNT

    def refusal(self, problem: Problem) -> str | None:
        if (
            any("gmm" in operation for operation in problem.operations)
            and jnp.dtype(problem.dtype) == jnp.float32
        ):
            return "Hopper's matrix units have no full float32 mode"
        if problem.experts > MOST_EXPERTS:
            return f"there are {problem.experts} experts, and the Hopper kernels take at most {MOST_EXPERTS}"
        if "add_rmsnorm" in problem.operations and problem.row_width > MOST_ROW_COLUMNS:
            return (
                f"x has {problem.row_width} columns, and the Hopper kernels take at most {MOST_ROW_COLUMNS}"
            )
        return None

    def layout_for(self, weight: Weight, *, transposed: bool = False) -> Layout | None:
        return None if transposed and weight.format.is_quantized else layout.layout_for(weight)

    def route(
        self, logits: Array, options: RouterOptions, bias: Array | None, valid: Array | None
    ) -> tuple[Array, Array]:
        from tpu_moe_kernels.gpu.common import route

        self.report(route.NAME, "a warp for each token")
        return route.route(logits, bias, valid, options=options)

    def sort_routes(self, ids: Array, num_experts: int, expert_offset: Array | None) -> SortedRoutes:
        from tpu_moe_kernels.gpu.common import sort_routes

        self.report(sort_routes.NAME, f"a counting sort of {ids.size} routes over {num_experts} experts")
        return sort_routes.sort_routes(ids, expert_offset, num_experts=num_experts, sm_count=self.sm_count)

    def group_routes(self, ids: Array, num_experts: int, expert_offset: Array | None) -> SortedRoutes:
        """With one token, each route is its own group of one row, which saves the sort's launch."""
        if len(ids) > 1:
            return self.sort_routes(ids, num_experts, expert_offset)
        one_token = OneToken(ids[0], None if expert_offset is None else expert_offset.reshape(1), num_experts)
        routes = jnp.arange(ids.size, dtype=jnp.int32)
        rows = jnp.where(one_token.expert(routes) >= 0, routes, -1)
        return SortedRoutes(jnp.ones_like(routes), routes, rows[None], one_token)

    def gather(self, x: Array, indices: Array, start: Array, end: Array) -> Array:
        from tpu_moe_kernels.gpu.common import ragged_gather

        self.report(ragged_gather.NAME)
        return ragged_gather.ragged_gather(x, indices, start, end)

    gather_clamped = gather  # the kernel clamps, which saves XLA's launches

    def gather_reduce(self, x: Array, rows: Array, weights: Array, out_dtype: DTypeLike) -> Array:
        return self._reduce(x, rows.shape, out_dtype, rows=rows, weights=weights)

    def gather_reduce_clamped(self, x: Array, indices: Array, weights: Array, valid: Array) -> Array:
        return self._reduce(x, indices.shape, x.dtype, rows=indices, weights=weights, valid=valid)

    def sum_reduce(self, x: Array, factor: float | Array) -> Array:
        factors: Any = {"factor": factor} if isinstance(factor, float) else {"traced_factor": factor}
        return self._reduce(x.reshape(-1, x.shape[2]), x.shape[:2], x.dtype, **factors)

    def _reduce(
        self, x: Array, shape: tuple[int, ...], out_dtype: DTypeLike, factor: float = 1.0, **terms: Any
    ) -> Array:
        from tpu_moe_kernels.gpu.common import ragged_gather_reduce as kernel

        self.report(kernel.NAME)
        return kernel.ragged_gather_reduce(
            x, kernel.Terms(**terms), shape=shape, out_dtype=jnp.dtype(out_dtype), factor=factor
        )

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
        return self._matmul(x, weights, _groups(routes), epilogue, routes=routes)

    def gmm_reduce(
        self,
        hidden: Rows,
        weight: Weight | Transposed,
        routes: SortedRoutes,
        epilogue: Epilogue,
        route_weights: Array,
        out_dtype: DTypeLike,
    ) -> Array:
        rows = self._matmul(hidden, alone(weight), _groups(routes), epilogue).out
        if routes.one_token is None:
            return self.gather_reduce(rows, routes.row_of_route, route_weights, out_dtype)
        return self._reduce(
            rows, route_weights.shape, out_dtype, weights=route_weights, one_token=routes.one_token
        )

    def _matmul(
        self,
        lhs: Rows,
        weights: Weights,
        groups: Array | OneToken,
        epilogue: Epilogue,
        first_row: Array | None = None,
        routes: SortedRoutes | None = None,
    ) -> Product:
        """With `routes`, the rows are gathered from `lhs` as they are read."""
        from tpu_moe_kernels.gpu.hopper.gmm import activation, kernel, plan

        reason = obstacle(epilogue.activation, len(weights), activation.LOWERED)
        if len({weight.scale is None for weight in weights if isinstance(weight, Weight)}) > 1:
            reason = "one matmul cannot take a float and a quantised weight"
        if reason:

            def multiply(i: int, own: Epilogue) -> Product:
                return self._matmul(lhs, alone(weights[i]), groups, own, first_row, routes)

            return self.activate_apart(multiply, len(weights), epilogue, reason)
        if epilogue.out_dtype == FP8 and epilogue.out_block != ROW_SCALE_WIDTH:
            return self.quantize_apart(
                lambda own: self._matmul(lhs, weights, groups, own, first_row, routes), epilogue
            )

        if isinstance(lhs, ScaledRows):
            lhs, epilogue = self._rows_for(lhs, weights, epilogue, routes)
        inputs = kernel.Inputs(
            *plan.padded(lhs, weights),
            groups,
            epilogue,
            first_row=None if first_row is None else first_row.reshape(1),
            gather=None if routes is None or routes.one_token is not None else routes.route_of_row,
        )
        tiles = plan.choose_tiles(inputs, self.sm_count)
        self.report(kernel.NAME, f"{tiles}{'' if routes is None else '; gathers its rows'}")
        out, saved = kernel.gmm(inputs, tiles=tiles, top_k=_top_k(routes))

        width = weights[0].width
        out = ScaledRows(out.values[:, :width], out.scale) if isinstance(out, ScaledRows) else out[:, :width]
        return Product(out, tuple(array[:, :width] for array in saved))

    def _rows_for(
        self, lhs: ScaledRows, weights: Any, epilogue: Epilogue, routes: SortedRoutes | None
    ) -> tuple[Rows, Epilogue]:
        """fp8 rows as they are, or in 16 bits if the fp8 matrix units cannot take the weights."""
        if all(weight.format.codes == FP8 and weight.layout.scales != "group" for weight in weights):
            return lhs, epilogue
        self.report(
            "xla_dequantize_rows",
            "the fp8 matrix units need fp8 weights, scaled by column or in whole blocks",
        )
        rows = dequantize_rows(lhs)
        if weights[0].values.dtype != jnp.float16:
            return rows.astype(jnp.bfloat16), epilogue
        rows, row_scale = self.narrow_rows(rows)
        if routes is not None:
            row_scale = jnp.take(row_scale, routes.token_of_row, mode="clip")
        if epilogue.row_scale is not None:
            row_scale *= epilogue.row_scale
        return rows, replace(epilogue, row_scale=row_scale)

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
        from tpu_moe_kernels.gpu.hopper import weight_gradient as kernel
        from tpu_moe_kernels.gpu.hopper.gmm.plan import pad_parts

        left, right = (
            kernel.Side(side.x, side.routes.route_of_row) if isinstance(side, Gathered) else kernel.Side(side)
            for side in (lhs, rhs)
        )
        bounds = jnp.cumulative_sum(group_sizes, dtype=jnp.int32, include_initial=True)
        self.report(kernel.NAME, "{} × {} of a matrix, {} rows a step".format(*kernel.TILE, kernel.STEP))
        gradients = kernel.weight_gradient(
            left._replace(values=pad_parts(left.values, 1)),
            right._replace(values=pad_parts(right.values, parts)),
            bounds if first_row is None else first_row + bounds,
            parts=parts,
            top_k=_top_k(next((side.routes for side in (lhs, rhs) if isinstance(side, Gathered)), None)),
            out_dtype=jnp.dtype(out_dtype),
            sm_count=self.sm_count,
        )
        return tuple(g[:, : left.values.shape[1], : right.values.shape[1] // parts] for g in gradients)

    def quantize_rows(self, x: Array, block: int = ROW_SCALE_WIDTH) -> ScaledRows:
        from tpu_moe_kernels.gpu.common import quantize_rows

        if block != ROW_SCALE_WIDTH:
            return XlaBackend(listener=self.listener).quantize_rows(x, block)
        self.report(quantize_rows.NAME)
        return quantize_rows.quantize_rows(x)

    def narrow_rows(self, x: Array) -> tuple[Array, Array]:
        from tpu_moe_kernels.gpu.common import narrow_rows

        if x.shape[1] > MOST_ROW_COLUMNS:
            return XlaBackend(listener=self.listener).narrow_rows(x)
        self.report(narrow_rows.NAME)
        return narrow_rows.narrow_rows(x)

    def scatter_scaled(
        self, x: Array, rows: Array, multipliers: Array | None, out: Array | None, out_dtype: DTypeLike
    ) -> Array:
        from tpu_moe_kernels.gpu.common import scatter_scaled

        self.report(scatter_scaled.NAME)
        options: dict[str, Any] = {"out_dtype": jnp.dtype(out_dtype), "sm_count": self.sm_count}
        return scatter_scaled.scatter_scaled(x, rows, multipliers, out, **options)

    def add_rmsnorm(
        self, x: Array, residual: Array, weight: Array, eps: float, weight_offset: float
    ) -> tuple[Array, Array]:
        from tpu_moe_kernels.gpu.common import add_rmsnorm

        self.report(add_rmsnorm.NAME)
        return add_rmsnorm.add_rmsnorm(x, residual, weight, eps=eps, weight_offset=weight_offset)
