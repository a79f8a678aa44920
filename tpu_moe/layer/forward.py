"""The layer's forward pass on one device, for inference and for training.

routes          = the T·K (token, expert) pairs, sorted by expert
pre_activations = x[token] @ [gate, up][expert] + bias                   for each route
hidden          = activation(*pre_activations)
y[t]            = sum of weight * (hidden @ down[expert] + bias)         over token t's routes
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tpu_moe import activations
from tpu_moe.ops import float16
from tpu_moe.routing import Routing
from tpu_moe.weights import act_order
from tpu_moe.weights.experts import Experts
from tpu_moe_kernels.interface.backend import Backend
from tpu_moe_kernels.interface.manual_axes import vary_like
from tpu_moe_kernels.interface.operands import Epilogue, Gathered, Rows, ScaledRows, SortedRoutes, values_of
from tpu_moe_kernels.interface.rows import FP8


class Residuals(NamedTuple):
    """What the backward pass needs from one set of experts."""

    pre_activations: tuple[Array, ...]
    routes: SortedRoutes | None  # None if nothing was sorted: token t's route j then has row j * T + t


def forward(
    backend: Backend,
    x: Rows,
    experts: Experts,
    routing: Routing,
    shared: Experts | None,
    shared_gate: Array | None,
    expert_offset: Array | None,
    *,
    fp8_block: int | None,
    dtype: DTypeLike,
    out_dtype: DTypeLike,
    training: bool = False,
) -> tuple[Array, dict[str, Residuals]]:
    """The result, and the residuals of the "routed" and "shared" experts. They are empty unless `training`.

    `dtype` is x's, or the one that it was quantised from. With `fp8_block`, the matmuls' inputs are rounded
    to fp8 with a scale for that many columns. There are no collectives.
    """
    shape = (*values_of(x).shape[:-1], experts.hidden_size)
    if values_of(x).size == 0:
        return jnp.zeros_like(values_of(x), out_dtype), {}
    tokens = jax.tree.map(lambda a: a.reshape(-1, a.shape[-1]), x)
    if fp8_block and not isinstance(tokens, ScaledRows):
        tokens = backend.quantize_rows(tokens, fp8_block)

    residuals, sum_dtype = {}, out_dtype if shared is None else jnp.float32
    if routing.ids.size:
        y, residuals["routed"] = _routed(
            backend, tokens, dtype, experts, training, routing, expert_offset, sum_dtype
        )
    else:
        y = jnp.zeros((len(values_of(tokens)), shape[-1]), sum_dtype)
    if shared is not None:
        extra, residuals["shared"] = _shared(backend, tokens, dtype, shared, training)
        if shared_gate is not None:
            extra *= shared_gate.reshape(-1, 1).astype(jnp.float32)
        y += extra if routing.valid is None else jnp.where(routing.valid.reshape(-1, 1), extra, 0.0)
    return y.astype(out_dtype).reshape(shape), residuals


def _routed(
    backend: Backend,
    tokens: Rows,
    dtype: DTypeLike,
    experts: Experts,
    training: bool,
    routing: Routing,
    expert_offset: Array | None,
    out_dtype: DTypeLike,
) -> tuple[Array, Residuals]:
    ids = routing.live_ids().reshape(len(values_of(tokens)), -1)
    route_weights = routing.weights.astype(jnp.float32).reshape(ids.shape)
    *inputs, down = weights = experts.weights(backend, dtype)
    group = backend.sort_routes if act_order.is_used(weights) else backend.group_routes
    routes = group(ids, experts.num_experts, expert_offset)

    epilogue = _first_epilogue(tokens, dtype, experts, training)
    if routing.on_input:
        row_scale = jnp.take(route_weights.ravel(), routes.route_of_row, mode="clip")
        epilogue, route_weights = (
            dataclasses.replace(epilogue, row_scale=row_scale),
            jnp.ones_like(route_weights),
        )
    if act_order.is_used(inputs):
        rows = backend.rows_of(Gathered(values_of(tokens), routes))
        hidden, pre_activations = act_order.gmm(backend, rows, inputs, routes.group_sizes, epilogue)
    else:
        hidden, pre_activations = backend.gather_gmm(tokens, tuple(inputs), routes, epilogue)

    hidden, epilogue = _second_operands(backend, hidden, dtype)
    hidden, down = act_order.reorder(backend, hidden, down, routes.group_sizes)
    y = backend.gmm_reduce(hidden, down, routes, epilogue, route_weights, out_dtype)
    return y, Residuals(pre_activations, routes if routes.one_token is None else None)


def _shared(
    backend: Backend, tokens: Rows, dtype: DTypeLike, experts: Experts, training: bool
) -> tuple[Array, Residuals]:
    """The float32 sum of experts that every token visits, which needs no sort and no gather."""
    *inputs, down = experts.weights(backend, dtype)
    rows = jax.tree.map(lambda a: jnp.tile(a, (experts.num_experts, 1)), tokens)
    group_sizes = vary_like(jnp.full(experts.num_experts, len(values_of(tokens)), jnp.int32), tokens)

    epilogue = _first_epilogue(tokens, dtype, experts, training)
    hidden, pre_activations = act_order.gmm(backend, rows, inputs, group_sizes, epilogue)
    hidden, epilogue = _second_operands(backend, hidden, dtype)
    out = act_order.gmm(backend, hidden, [down], group_sizes, epilogue).out
    total = out.reshape(experts.num_experts, -1, experts.hidden_size).sum(axis=0, dtype=jnp.float32)
    return total, Residuals(pre_activations, None)


def _first_epilogue(tokens: Rows, dtype: DTypeLike, experts: Experts, training: bool) -> Epilogue:
    row_dtype = float16.safe_dtype(dtype)
    saved_dtype = row_dtype if activations.survives_rounding(experts.activation) else jnp.dtype(jnp.float32)
    activation = activations.resolve(experts.activation, gated=experts.gated)
    if isinstance(tokens, ScaledRows):
        return Epilogue(jnp.dtype(FP8), activation, out_block=tokens.block)
    return Epilogue(row_dtype, activation, saved_dtype=saved_dtype if training else None)


def _second_operands(backend: Backend, hidden: Rows, dtype: DTypeLike) -> tuple[Rows, Epilogue]:
    row_scale = None
    if not isinstance(hidden, ScaledRows):
        hidden, row_scale = float16.narrow_rows(backend, hidden, dtype)
    return hidden, Epilogue(float16.safe_dtype(dtype), row_scale=row_scale)
