"""The layer's backward pass on one device. With a row for each route, whose weight is w:

    d_hidden     = dy[token] @ down.T
    d_w          = d_hidden · hidden                        hidden is computed again
    d_pre        = activation'(pre_activations) * w * d_hidden
    dx[t]        = sum of d_pre @ [gate, up].T              over token t's routes
    d_down       = (w * hidden).T @ dy[token]               over each expert's rows
    d_[gate, up] = x[token].T @ d_pre                       over each expert's rows

So the gathers become gather-reduces and the reverse, and no residual is `[T·K, H]`. With the weights on the
input, w multiplies d_pre in dx and d_[gate, up] instead, and d_w = x[token] · (d_pre @ [gate, up].T).
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tpu_moe import activations
from tpu_moe.layer.forward import Residuals
from tpu_moe.ops import float16
from tpu_moe.ops.weight_gradients import Groups
from tpu_moe.weights import act_order
from tpu_moe.weights.experts import Experts
from tpu_moe_kernels.interface.backend import Backend
from tpu_moe_kernels.interface.manual_axes import vary_like
from tpu_moe_kernels.interface.operands import Epilogue, Gathered, SortedRoutes
from tpu_moe_kernels.interface.sizes import pad_to
from tpu_moe_kernels.interface.weight import Weight


def backward(backend: Backend, wanted: Any, saved: Any, dy: Array, **_: Any) -> tuple[Any, ...]:
    """`saved` is `forward`'s arguments and its residuals. The result has a gradient for each argument."""
    # The barrier stops XLA from keeping the forward pass's large intermediates, which we recompute.
    ((x, experts, routing, shared, shared_gate, expert_offset), residuals), dy = lax.optimization_barrier(
        (saved, dy)
    )
    if not residuals:
        return (None,) * 6
    x, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
    wanted_x, wanted_experts, _, wanted_shared, *_ = wanted
    dx_dtype = None if wanted_x is None else jnp.float32 if len(residuals) > 1 else wanted_x.dtype
    dx = d_experts = d_routing = d_shared = d_gate = None

    if "routed" in residuals:
        ids = routing.live_ids().reshape(len(x), -1)
        weights = routing.weights.astype(jnp.float32).reshape(ids.shape)
        visits = _Visits(backend, x, experts, ids, weights, routing.on_input, expert_offset)
        dx, d_experts, d_weights = visits.gradients(residuals["routed"], dy, wanted_experts, dx_dtype)
        d_routing = dataclasses.replace(routing, ids=None, weights=d_weights, valid=None)
    if "shared" in residuals:
        # Shared experts get routes too, which keep padding out of their gradients.
        ids = lax.broadcasted_iota(jnp.int32, (len(x), shared.num_experts), 1)
        if routing.valid is not None:
            ids = jnp.where(routing.valid.reshape(-1, 1), ids, -1)
        gate = 1.0 if shared_gate is None else shared_gate.reshape(-1, 1)
        ids, weights = vary_like((ids, jnp.broadcast_to(jnp.float32(gate), ids.shape)), x)
        visits = _Visits(backend, x, shared, ids, weights)
        extra, d_shared, d_weights = visits.gradients(residuals["shared"], dy, wanted_shared, dx_dtype)
        dx = extra if dx is None else dx + extra
        d_gate = None if shared_gate is None else d_weights.sum(axis=1)
    return dx, d_experts, d_routing, d_shared, d_gate, None


@dataclasses.dataclass(frozen=True)
class _Visits:
    """One set of experts, and the tokens' routes to them."""

    backend: Backend
    x: Array  # [T, H]
    experts: Experts
    ids: Array  # int32 [T, K]
    route_weights: Array  # float32 [T, K]
    on_input: bool = False
    expert_offset: Array | None = None

    def gradients(
        self, residuals: Residuals, dy: Array, wanted: Experts, dx_dtype: DTypeLike | None
    ) -> tuple[Any, Experts, Array]:
        """The gradients of x (None if `dx_dtype` is None), of the experts and of the route weights."""
        backend, experts, dtype = self.backend, self.experts, self.x.dtype
        pre_activations, routes = self._sorted(residuals)
        *inputs, down = experts.weights(backend, dtype, transposed=True)

        # Back through down.
        narrow_dy, dy_scale = float16.narrow_rows(backend, dy, dtype)
        dy_scale = None if dy_scale is None else jnp.take(dy_scale, routes.token_of_row, mode="clip")
        epilogue = Epilogue(float16.safe_dtype(dtype), row_scale=dy_scale)
        d_hidden = backend.gather_gmm(narrow_dy, (act_order.transposed(down),), routes, epilogue).out
        d_hidden = act_order.restore(backend, d_hidden, down, routes.group_sizes)

        # Back through the activation.
        with jax.named_scope("activation_gradient"):
            activation = activations.resolve(experts.activation, gated=experts.gated)
            hidden, pull_back = jax.vjp(activation, *(p.astype(jnp.float32) for p in pre_activations))
            weight = jnp.take(self.route_weights.ravel(), routes.route_of_row, mode="clip")[:, None]
            ones = jnp.ones_like(weight)
            out_weight = ones if self.on_input else weight
            d_pre = pull_back(d_hidden * out_weight)

        # The weights' and the biases' gradients.
        groups, dy_rows = Groups(backend, dtype, routes.group_sizes), Gathered(narrow_dy, routes)
        out_weight = out_weight if dy_scale is None else out_weight * dy_scale[:, None]
        *names, _ = experts.matrices
        d_products = self._side_by_side([d * weight for d in d_pre] if self.on_input else d_pre)
        d_parts = {
            **self._parts(groups.gradients, ["down"], wanted, hidden * out_weight, dy_rows),
            **self._parts(groups.bias_gradients, ["down_bias"], wanted, out_weight, dy_rows),
            **self._parts(groups.gradients, names, wanted, Gathered(self.x, routes), d_products),
            **self._parts(
                groups.bias_gradients, [f"{n}_bias" for n in names], wanted, ones, self._side_by_side(d_pre)
            ),
        }

        # Back through gate and up.
        dx, d_rows = self._input_gradient(inputs, routes, d_pre, dx_dtype)
        if self.on_input:
            d_row_weights = (d_rows * backend.rows_of(Gathered(self.x, routes)).astype(jnp.float32)).sum(
                axis=1
            )
        else:
            d_row_weights = (hidden * d_hidden).sum(axis=1)
        d_weights = self._route_weight_gradient(routes, d_row_weights, dy)
        return dx, Experts.of_parts(d_parts, experts.activation), d_weights

    def _sorted(self, residuals: Residuals) -> tuple[Sequence[Array], SortedRoutes]:
        if residuals.routes is not None:
            return residuals.pre_activations, residuals.routes
        routes = self.backend.sort_routes(self.ids, self.experts.num_experts, self.expert_offset)
        rows = routes.route_of_row % self.ids.shape[1] * len(self.ids) + routes.token_of_row
        return [jnp.take(array, rows, axis=0, mode="clip") for array in residuals.pre_activations], routes

    def _parts(self, method: Any, names: list[str], wanted: Experts, lhs: Any, rhs: Any) -> dict[str, Any]:
        stored, types = ([experts.parts[name] for name in names] for experts in (self.experts, wanted))
        return dict(zip(names, method(stored, types, self.experts.layer_index, lhs, rhs), strict=True))

    def _side_by_side(self, d_pre: Sequence[Array], padded: bool = True) -> Array:
        """As gate and up's columns are stored, where the halves of a fused matrix may be padded."""
        is_padded = padded and self.experts.fused
        width = self.experts.parts["gate_up"].shape[-1] // 2 if is_padded else d_pre[0].shape[1]
        return jnp.concatenate(
            [pad_to(d.astype(float16.safe_dtype(self.x.dtype)), width) for d in d_pre], axis=1
        )

    def _input_gradient(
        self, inputs: list[Weight], routes: SortedRoutes, d_pre: Sequence[Array], dx_dtype: DTypeLike | None
    ) -> tuple[Array | None, Any]:
        """dx; and each row's `d_pre @ [gate, up].T`, unless the back end sums those as it makes them."""
        backend, dtype, row_dtype = self.backend, self.x.dtype, float16.safe_dtype(self.x.dtype)
        if dx_dtype is None and not self.on_input:
            return None, None

        def operands(parts: Sequence[Array], out_dtype: DTypeLike) -> tuple[Array, Epilogue]:
            rows, row_scale = float16.narrow_rows(backend, self._side_by_side(parts, padded=False), dtype)
            return rows, Epilogue(out_dtype, row_scale=row_scale)

        def multiply(parts: Sequence[Array], weights: Sequence[Weight], out_dtype: DTypeLike) -> Array:
            rows, epilogue = operands(parts, out_dtype)
            out = backend.gmm(rows, (act_order.transposed(*weights),), routes.group_sizes, epilogue).out
            return act_order.restore(backend, out, weights[0], routes.group_sizes)

        # Gate and up cannot share a matmul if each has its own order, or may be far apart in size.
        factors = self.route_weights if self.on_input else jnp.ones_like(self.route_weights)
        if act_order.is_used(inputs) or (dtype == jnp.float16 and self.experts.is_quantized):
            terms = (multiply([d], [w], jnp.dtype(jnp.float32)) for d, w in zip(d_pre, inputs, strict=True))
            d_rows = functools.reduce(jnp.add, terms)
        elif self.on_input:
            d_rows = multiply(d_pre, inputs, row_dtype)
        else:
            assert dx_dtype is not None
            rows, epilogue = operands(d_pre, row_dtype)
            return backend.gmm_reduce(
                rows, act_order.transposed(*inputs), routes, epilogue, factors, dx_dtype
            ), None
        if dx_dtype is None:
            return None, d_rows
        sum_dtype = dx_dtype if dx_dtype == d_rows.dtype else jnp.float32
        return backend.gather_reduce(d_rows, routes.row_of_route, factors, sum_dtype), d_rows

    def _route_weight_gradient(self, routes: SortedRoutes, d_row_weights: Array, dy: Array) -> Array:
        gradient = jnp.take(d_row_weights, routes.row_of_route, mode="clip")
        if not self.on_input and (bias := self.experts.down_bias) is not None:
            terms = jnp.dot(dy, bias.T, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
            local_ids = self.ids if self.expert_offset is None else self.ids - self.expert_offset
            gradient += jnp.take_along_axis(terms, local_ids, axis=1, mode="clip")
        return jnp.where(routes.row_of_route >= 0, gradient, 0.0)
