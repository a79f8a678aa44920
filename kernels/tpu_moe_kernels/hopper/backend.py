"""`HopperBackend`, and which devices it serves.

The kernel modules need JAX 0.11.2, so each is imported when it is first used. Packing needs none of them.
"""

import importlib.util
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tpu_moe_kernels.hopper import packing
from tpu_moe_kernels.operands import (
    Activation,
    Choices,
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
from tpu_moe_kernels.xla import FP8, XlaBackend

OLDEST_JAX = (0, 11, 2)
H100_SM_COUNT = 132
INTERPRETED_SM_COUNT = 2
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


def backend_for(device: Any) -> "HopperBackend":
    if device.platform == "cpu":
        return HopperBackend(sm_count=INTERPRETED_SM_COUNT)
    count = device.core_count if isinstance(device, jax.Device) else device.num_cores
    return HopperBackend(sm_count=count or H100_SM_COUNT)


def _check_limit(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{what} is {size}, and the Hopper kernels take at most {limit}; pass backend='xla'")


def _groups(routes: SortedRoutes) -> Array | Choices:
    return routes.group_sizes if routes.choices is None else routes.choices


def _top_k(routes: SortedRoutes | None) -> int:
    return 1 if routes is None else routes.row_of_route.shape[1]


@dataclass(frozen=True, kw_only=True)
class HopperBackend(XlaBackend):
    name: ClassVar[str] = "hopper"
    sm_count: int = H100_SM_COUNT

    def refusal(self, operation: str, dtype: DTypeLike) -> str | None:
        if "gmm" in operation and jnp.dtype(dtype) == jnp.float32:
            return "Hopper's matrix units have no full float32 mode"
        return None

    def pack(self, weight: Weight) -> Weight:
        return packing.pack(weight)

    @staticmethod
    def unpack(weight: Weight) -> Weight:
        return packing.unpack(weight)

    def route(
        self, logits: Array, options: RouterOptions, bias: Array | None, valid: Array | None
    ) -> tuple[Array, Array]:
        from tpu_moe_kernels.hopper import route

        _check_limit("the number of experts", logits.shape[1], MOST_EXPERTS)
        self.report(route.NAME, "a warp for each token")
        return route.route(logits, bias, valid, options=options)

    def sort_routes(self, ids: Array, num_experts: int, expert_offset: Array | None) -> SortedRoutes:
        from tpu_moe_kernels.hopper import sort_routes

        _check_limit("the number of experts", num_experts, MOST_EXPERTS)
        self.report(sort_routes.NAME, f"a counting sort of {ids.size} routes over {num_experts} experts")
        return sort_routes.sort_routes(ids, expert_offset, num_experts=num_experts, sm_count=self.sm_count)

    def group_routes(self, ids: Array, num_experts: int, expert_offset: Array | None) -> SortedRoutes:
        """One token's routes share no expert, so sorting them would gain nothing."""
        if len(ids) > 1:
            return self.sort_routes(ids, num_experts, expert_offset)
        choices = Choices(ids[0], None if expert_offset is None else expert_offset.reshape(1), num_experts)
        routes = jnp.arange(ids.size, dtype=jnp.int32)
        rows = jnp.where(choices.expert(routes) >= 0, routes, -1)
        return SortedRoutes(jnp.ones_like(routes), routes, rows[None], choices)

    def gather(self, x: Array, indices: Array, start: Array, end: Array) -> Array:
        from tpu_moe_kernels.hopper import ragged_gather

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
        from tpu_moe_kernels.hopper import ragged_gather_reduce as kernel

        self.report(kernel.NAME)
        return kernel.ragged_gather_reduce(
            x, kernel.Terms(**terms), shape=shape, out_dtype=jnp.dtype(out_dtype), factor=factor
        )

    def gather_gmm(self, x: Rows, weights: Weights, routes: SortedRoutes, **options: Any) -> Rows:
        return self.gmm(x, weights, _groups(routes), routes=routes, **options)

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
        rows = self.gmm(hidden, alone(weight), _groups(routes), out_dtype=row_dtype, row_scale=row_scale)
        assert not isinstance(rows, ScaledRows)
        if routes.choices is None:
            return self.gather_reduce(rows, routes.row_of_route, route_weights, out_dtype)
        return self._reduce(
            rows, route_weights.shape, out_dtype, weights=route_weights, choices=routes.choices
        )

    def gmm(
        self,
        lhs: Rows,
        weights: Weights,
        group_sizes: Array | Choices,
        *,
        out_dtype: DTypeLike,
        first_row: Array | None = None,
        row_scale: Array | None = None,
        activation: Activation | None = None,
        routes: SortedRoutes | None = None,
    ) -> Rows:
        """With `routes`, the rows are gathered from `lhs` as they are read."""
        from tpu_moe_kernels.hopper.gmm import kernel, plan
        from tpu_moe_kernels.hopper.gmm.activation import foreign_primitive

        width, out_dtype = weights[0].width, jnp.dtype(out_dtype)
        if activation is not None and (foreign := foreign_primitive(activation, len(weights))):
            options: dict[str, Any] = {"first_row": first_row, "row_scale": row_scale, "routes": routes}
            products = [
                self.gmm(lhs, alone(w), group_sizes, out_dtype=jnp.float32, **options) for w in weights
            ]
            self.report("xla_activation", f"the activation uses {foreign}, which the matmul cannot run")
            result = activation(*products)
            return self.quantize_rows(result) if out_dtype == FP8 else result.astype(out_dtype)

        if isinstance(weights[0], Transposed):
            assert not isinstance(lhs, ScaledRows) and not isinstance(group_sizes, Choices)
            parts = [self._decoded(part, len(group_sizes), lhs.dtype) for part in weights[0].parts]
            weights = alone(Transposed(tuple(parts)))
        inputs = kernel.Inputs(
            *plan.readable(lhs, weights, self.report),
            group_sizes,
            first_row=None if first_row is None else first_row.reshape(1),
            row_scale=row_scale,
            gather=None if routes is None or routes.choices is not None else routes.route_of_row,
        )
        _check_limit("the number of experts", inputs.experts, MOST_EXPERTS)
        tiles = plan.choose_tiles(inputs, out_dtype, self.sm_count)
        self.report(kernel.NAME, f"{tiles}{'' if routes is None else '; gathers its rows'}")
        out = kernel.gmm(
            inputs, tiles=tiles, out_dtype=out_dtype, activation=activation, top_k=_top_k(routes)
        )
        return ScaledRows(out.values[:, :width], out.scale) if isinstance(out, ScaledRows) else out[:, :width]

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
        from tpu_moe_kernels.hopper import weight_gradient as kernel
        from tpu_moe_kernels.hopper.gmm.plan import pad_parts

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

    def quantize_rows(self, x: Array) -> ScaledRows:
        from tpu_moe_kernels.hopper import quantize_rows

        self.report(quantize_rows.NAME)
        return quantize_rows.quantize_rows(x)

    def narrow_rows(self, x: Array) -> tuple[Array, Array]:
        from tpu_moe_kernels.hopper import narrow_rows

        if x.shape[1] > MOST_ROW_COLUMNS:
            return super().narrow_rows(x)
        self.report(narrow_rows.NAME)
        return narrow_rows.narrow_rows(x)

    def scatter_scaled(
        self, x: Array, rows: Array, multipliers: Array | None, out: Array | None, out_dtype: DTypeLike
    ) -> Array:
        from tpu_moe_kernels.hopper import scatter_scaled

        self.report(scatter_scaled.NAME)
        options: dict[str, Any] = {"out_dtype": jnp.dtype(out_dtype), "sm_count": self.sm_count}
        return scatter_scaled.scatter_scaled(x, rows, multipliers, out, **options)

    def add_rmsnorm(
        self, x: Array, residual: Array, weight: Array, eps: float, weight_offset: float
    ) -> tuple[Array, Array]:
        from tpu_moe_kernels.hopper import add_rmsnorm

        _check_limit("the width of x", x.shape[1], MOST_ROW_COLUMNS)
        self.report(add_rmsnorm.NAME)
        return add_rmsnorm.add_rmsnorm(x, residual, weight, eps=eps, weight_offset=weight_offset)
