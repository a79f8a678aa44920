"""The layer's gradient. With a row for each route, whose weight is w:

    forward    products     = x[token] @ [gate, up]                    saved, with the routes
               hidden       = activation(products)
               y[t]         = sum of w * (hidden @ down)               over token t's routes

    backward   d_hidden     = dy[token] @ down.T
               d_w          = d_hidden · hidden                        hidden is computed again
               d_products   = activation'(products) * w * d_hidden
               dx[t]        = sum of d_products @ [gate, up].T         over token t's routes
               d_down       = (w * hidden).T @ dy[token]               over each expert's rows
               d_[gate, up] = x[token].T @ d_products                  over each expert's rows

So the gathers become gather-reduces and the reverse, and nothing that is saved is `[T·K, H]`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import DTypeLike

from tpu_moe import activations, float16
from tpu_moe.experts import Experts
from tpu_moe.gradients import sums, weights
from tpu_moe.pytree import updated
from tpu_moe.routing import Routing
from tpu_moe_kernels.backend import Backend
from tpu_moe_kernels.operands import Gathered, SortedRoutes
from tpu_moe_kernels.xla import vary_like

Saved = tuple[SortedRoutes, tuple[Array, ...]]


def layer_rule(
    backend: Backend,
    wanted: Any,
    x: Array,
    experts: Experts,
    routing: Routing,
    shared: Experts | None,
    shared_gate: Array | None,
    expert_offset: Array | None,
    *,
    fp8_activations: bool,
    dtype: DTypeLike,
    out_dtype: DTypeLike,
) -> tuple[Array, Partial]:
    if fp8_activations:
        raise NotImplementedError(
            "activation_dtype is fp8, and rounding has no gradient; leave activation_dtype out to train"
        )
    wants_x, wanted_experts, _, wanted_shared, *_ = wanted
    weights.check_frozen("experts", experts.projections, wanted_experts.projections)
    if shared is not None:
        weights.check_frozen("shared", shared.projections, wanted_shared.projections)
    arguments = x, experts, routing, shared, shared_gate, expert_offset
    branches = _branches(backend, *arguments)
    sum_dtype = jnp.float32 if len(branches) > 1 else None

    parts, saved = [], {}
    for name, branch in branches.items():
        part, saved[name] = branch.forward(sum_dtype or out_dtype)
        parts.append(part)
    y = functools.reduce(jnp.add, parts).reshape(x.shape) if parts else jnp.zeros_like(x)

    def backward(arguments: Any, saved: dict[str, Saved], dy: Array) -> tuple[Any, ...]:
        # Or XLA would see that some work repeats the forward pass, and keep those large results instead.
        arguments, saved, dy = lax.optimization_barrier((arguments, saved, dy))
        x, _, routing, _, shared_gate, _ = arguments
        flags = {"routed": wanted_experts, "shared": wanted_shared}
        parts, d_experts, d_weights = [], {}, {}
        for name, branch in _branches(backend, *arguments).items():
            dx_dtype = (sum_dtype or sums.part_dtype(wants_x, x.dtype)) if wants_x else None
            part, d_experts[name], d_weights[name] = branch.backward(saved[name], dy, flags[name], dx_dtype)
            parts += [] if part is None else [part]
        return (
            functools.reduce(jnp.add, parts) if parts else None,
            d_experts.get("routed"),
            dataclasses.replace(routing, weights=d_weights.get("routed")),  # type: ignore[arg-type]
            d_experts.get("shared"),
            d_weights["shared"].sum(axis=1) if "shared" in d_weights and shared_gate is not None else None,
            None,
        )

    return y.astype(out_dtype), Partial(backward, arguments, saved)


def _branches(
    backend: Backend,
    x: Array,
    experts: Experts,
    routing: Routing,
    shared: Experts | None,
    shared_gate: Array | None,
    expert_offset: Array | None,
) -> dict[str, "_Branch"]:
    """Shared experts get routes too, which keep padding out of their gradients."""
    if x.size == 0:
        return {}
    x, branches = x.reshape(-1, x.shape[-1]), {}
    if routing.ids.size:
        ids = routing.live_ids().reshape(len(x), -1)
        route_weights = routing.weights.astype(jnp.float32).reshape(ids.shape)
        branches["routed"] = _Branch(backend, x, experts, ids, route_weights, routing.on_input, expert_offset)
    if shared is not None:
        ids = lax.broadcasted_iota(jnp.int32, (len(x), shared.num_experts), 1)
        if routing.valid is not None:
            ids = jnp.where(routing.valid.reshape(-1, 1), ids, -1)
        gate = 1.0 if shared_gate is None else shared_gate.reshape(-1, 1)
        ids, route_weights = vary_like((ids, jnp.broadcast_to(jnp.float32(gate), ids.shape)), x)
        branches["shared"] = _Branch(backend, x, shared, ids, route_weights)
    return branches


@dataclasses.dataclass(frozen=True)
class _Branch:
    """One set of experts with its routes."""

    backend: Backend
    x: Array  # [T, H]
    experts: Experts
    ids: Array  # int32 [T, K]
    route_weights: Array  # float32 [T, K]
    on_input: bool = False
    expert_offset: Array | None = None

    def forward(self, out_dtype: DTypeLike) -> tuple[Array, Saved]:
        backend, experts, dtype = self.backend, self.experts, self.x.dtype
        read = functools.partial(weights.readable, backend, layer=experts.layer_index, dtype=dtype)
        inputs = [weight for p in experts.inputs for weight in read(p, parts=2 if experts.fused else 1)]
        if self.on_input:
            inputs = [dataclasses.replace(weight, bias=None) for weight in inputs]
        row_dtype = float16.safe_dtype(dtype)

        routes = backend.sort_routes(self.ids, experts.num_experts, self.expert_offset)
        products: Any = backend.gather_products(self.x, tuple(inputs), routes, out_dtype=row_dtype)
        hidden, row_scale = float16.narrow_rows(
            backend, self._activate(*self._inputs(routes, products)), dtype
        )
        y = backend.gmm_reduce(
            hidden,
            read(experts.output)[0],
            routes,
            self._ones if self.on_input else self.route_weights,
            row_dtype=row_dtype,
            out_dtype=out_dtype,
            row_scale=row_scale,
        )
        return y, (routes, products)

    def backward(
        self, saved: Saved, dy: Array, wanted: Experts, dx_dtype: DTypeLike | None
    ) -> tuple[Array | None, Experts, Array]:
        """The gradients of x (None with no `dx_dtype`), of the experts and of the route weights."""
        backend, experts, dtype, layer = self.backend, self.experts, self.x.dtype, self.experts.layer_index
        routes, products = saved
        row_dtype, dy = float16.safe_dtype(dtype), dy.reshape(self.x.shape)
        narrow_dy, dy_scale = float16.narrow_rows(backend, dy, dtype)
        dy_scale = None if dy_scale is None else jnp.take(dy_scale, routes.token_of_row, mode="clip")

        down = weights.transposed(backend, [experts.output], layer, dtype)
        d_hidden: Any = backend.gather_gmm(
            narrow_dy, (down,), routes, out_dtype=row_dtype, row_scale=dy_scale
        )

        with jax.named_scope("activation_gradient"):
            hidden, pull_back = jax.vjp(self._activate, *self._inputs(routes, products))
            weight = self._row_weights(routes)
            ones = jnp.ones_like(weight)
            out_weight = ones if self.on_input else weight
            d_inputs = pull_back(d_hidden * out_weight)
            pairs = zip(d_inputs, products, strict=True) if self.on_input else [(hidden, d_hidden)]
            d_row_weights = functools.reduce(jnp.add, (a * b for a, b in pairs)).sum(axis=1)
            d_biased = _side_by_side(d_inputs, row_dtype)
            d_products = (
                _side_by_side([d * weight for d in d_inputs], row_dtype) if self.on_input else d_biased
            )
            if dy_scale is not None:
                out_weight *= dy_scale[:, None]

        groups, gathered_dy = weights.Groups(backend, dtype, routes.group_sizes), Gathered(narrow_dy, routes)
        (d_output,) = groups.gradients(
            [experts.output],
            [wanted.output],
            layer,
            for_matrix=(hidden * out_weight, gathered_dy),
            for_bias=(out_weight, gathered_dy),
        )
        d_projections = groups.gradients(
            experts.inputs,
            wanted.inputs,
            layer,
            for_matrix=(Gathered(self.x, routes), d_products),
            for_bias=(ones, d_biased),
        )

        dx = None
        if dx_dtype is not None:
            rows, row_scale = float16.narrow_rows(backend, d_products, dtype)
            inputs = weights.transposed(backend, experts.inputs, layer, dtype)
            dx = backend.gmm_reduce(
                rows, inputs, routes, self._ones, row_dtype=row_dtype, out_dtype=dx_dtype, row_scale=row_scale
            )
        d_experts = updated(experts, inputs=d_projections, output=d_output)
        return dx, d_experts, self._route_weight_gradient(routes, d_row_weights, dy)

    @property
    def _ones(self) -> Array:
        return jnp.ones_like(self.route_weights)

    @property
    def _local_ids(self) -> Array:
        return self.ids if self.expert_offset is None else self.ids - self.expert_offset

    def _row_weights(self, routes: SortedRoutes) -> Array:
        return jnp.take(self.route_weights.ravel(), routes.route_of_row, mode="clip")[:, None]

    def _activate(self, *inputs: Array) -> Array:
        return activations.resolve(self.experts.activation, gated=self.experts.gated)(*inputs)

    def _inputs(self, routes: SortedRoutes, products: tuple[Array, ...]) -> list[Array]:
        """What the activation takes, in float32.

        Weights on the input, and so the biases, are applied here: their gradient needs the bare products.
        """
        if not self.on_input:
            return [product.astype(jnp.float32) for product in products]
        expert_of_row = jnp.take(self._local_ids.ravel(), routes.route_of_row, mode="clip")
        biases = [self.experts.gate_bias] * self.experts.gated + [self.experts.up_bias]
        return [
            self._row_weights(routes) * product
            + (0 if bias is None else jnp.take(bias, expert_of_row, axis=0, mode="clip"))
            for product, bias in zip(products, biases, strict=True)
        ]

    def _route_weight_gradient(self, routes: SortedRoutes, d_row_weights: Array, dy: Array) -> Array:
        gradient = jnp.take(d_row_weights, routes.row_of_route, mode="clip")
        if not self.on_input and (bias := self.experts.down_bias) is not None:
            terms = jnp.dot(dy, bias.T, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
            gradient += jnp.take_along_axis(terms, self._local_ids, axis=1, mode="clip")
        return jnp.where(routes.row_of_route >= 0, gradient, 0.0)


def _side_by_side(parts: Any, dtype: DTypeLike) -> Array:
    return jnp.concatenate([part.astype(dtype) for part in parts], axis=1)
