"""The Mixture-of-Experts layer.

routes = the T·K (token, expert) pairs, sorted by expert
hidden = activation(x[token] @ gate[expert], x[token] @ up[expert])      for each route
y[t]   = sum of weight * (hidden @ down[expert])                         over token t's routes
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from tpu_moe import backends, checks, float16
from tpu_moe.backends import Choice, Explanation
from tpu_moe.experts import Experts
from tpu_moe.gradients.layer import layer_rule
from tpu_moe.parallel import Parallel, ShardedExperts, mesh
from tpu_moe.parallel.layer import layer_on_mesh
from tpu_moe.projection import multiply, reorder_columns
from tpu_moe.routing import Routing
from tpu_moe_kernels.backend import Backend
from tpu_moe_kernels.operands import Rows, ScaledRows
from tpu_moe_kernels.xla import FP8, vary_like

AnyExperts = Experts | ShardedExperts
Shared = AnyExperts | tuple[AnyExperts, ArrayLike]


def fused_moe_gmm(
    x: ArrayLike,
    experts: AnyExperts,
    routing: Routing,
    *,
    shared: Shared | None = None,
    parallel: Parallel | None = None,
    expert_offset: ArrayLike | None = None,
    activation_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> Array:
    """Runs each token through its experts, and returns the weighted sum in x's shape.

    Args:
        x: `[T, H]`, or with more leading axes, in bfloat16, float16 or float32.
        shared: Experts that every token visits, or a pair of those and a `[T]` gate on their output.
        parallel: Spreads the layer over a mesh. Put the weights there once, with `tpu_moe.place`.
        expert_offset: The global id of the first of `experts`, which are then one shard; it may be traced.
            The result is that shard's part of the sum, plus all of `shared`.
        activation_dtype: `jnp.float8_e4m3fn` quantises the input of each matmul, with a scale for each
            token and 128 columns.
        out_dtype: x's dtype by default. `jnp.float32` keeps partial sums unrounded.
        backend: "tpu", "hopper" or "xla". None takes the best for the device.
    """
    choice, layer, arrays, options = _prepare(
        x, experts, routing, shared, parallel, expert_offset, activation_dtype, out_dtype, backend
    )
    return layer(choice.backend, *arrays, **options)


def explain(
    x: Any,
    experts: AnyExperts,
    routing: Routing,
    *,
    shared: Shared | None = None,
    parallel: Parallel | None = None,
    expert_offset: ArrayLike | None = None,
    activation_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> Explanation:
    """The kernels and tiles that `fused_moe_gmm` uses for these arguments, and why.

    It traces the layer and runs nothing, so any array may be a `jax.ShapeDtypeStruct`.
    """
    choice, layer, arrays, options = _prepare(
        x, experts, routing, shared, parallel, expert_offset, activation_dtype, out_dtype, backend
    )
    return Explanation.of(choice, layer, *arrays, **options)


@backends.compiled("fused_moe_gmm", rule=layer_rule, per_token=("x", "routing", "shared_gate"))
def layer_on_one_device(
    backend: Backend,
    x: Rows,
    experts: Experts,
    routing: Routing,
    shared: Experts | None,
    shared_gate: Array | None,
    expert_offset: Array | None,
    *,
    fp8_activations: bool,
    dtype: DTypeLike,
    out_dtype: DTypeLike,
) -> Array:
    """The layer on checked arguments. It has no collectives, and may be called inside `shard_map`.

    `dtype` is x's, or the one that it was quantised from.
    """
    tokens: Rows
    if isinstance(x, ScaledRows):
        tokens, x = jax.tree.map(lambda a: a.reshape(-1, a.shape[-1]), x), x.values
    elif x.size == 0:
        return jnp.zeros_like(x, out_dtype)
    else:
        flat = x.reshape(-1, x.shape[-1])
        tokens = backend.quantize_rows(flat) if fp8_activations else flat
    y = _routed(
        backend, tokens, dtype, experts, routing, expert_offset, out_dtype if shared is None else jnp.float32
    )
    if shared is not None:
        extra = _shared(backend, tokens, dtype, shared)
        if shared_gate is not None:
            extra *= shared_gate.reshape(-1, 1).astype(jnp.float32)
        y += extra if routing.valid is None else jnp.where(routing.valid.reshape(-1, 1), extra, 0.0)
    return y.astype(out_dtype).reshape(*x.shape[:-1], -1)


def _routed(
    backend: Backend,
    tokens: Any,
    dtype: DTypeLike,
    experts: Experts,
    routing: Routing,
    expert_offset: Array | None,
    out_dtype: DTypeLike,
) -> Array:
    if routing.ids.size == 0:
        return jnp.zeros((_count(tokens), experts.hidden_size), out_dtype)
    ids = routing.live_ids().reshape(_count(tokens), -1)
    weights = routing.weights.astype(jnp.float32).reshape(ids.shape)
    inputs, activation, down = experts.operands(backend)
    hidden_dtype, row_dtype = _intermediate_dtypes(tokens, dtype)

    has_act_order = any(operand.row_order is not None for operand in (*inputs, down))
    group = backend.sort_routes if has_act_order else backend.group_routes
    routes = group(ids, experts.num_experts, expert_offset)
    options: dict[str, Any] = {"out_dtype": hidden_dtype, "activation": activation}
    if routing.on_input:
        options["row_scale"] = jnp.take(weights.ravel(), routes.route_of_row, mode="clip")
        weights = jnp.ones_like(weights)

    if all(operand.row_order is None for operand in inputs):
        hidden = backend.gather_gmm(tokens, tuple(operand.weight for operand in inputs), routes, **options)
    else:
        rows = backend.gather(
            tokens, routes.token_of_row, jnp.int32(0), routes.group_sizes.sum(dtype=jnp.int32)
        )
        hidden = multiply(backend, rows, inputs, routes.group_sizes, **options)

    hidden, row_scale = _narrow(backend, hidden, dtype)
    hidden = reorder_columns(backend, hidden, down.row_order, routes.group_sizes)
    return backend.gmm_reduce(
        hidden, down.weight, routes, weights, row_dtype=row_dtype, out_dtype=out_dtype, row_scale=row_scale
    )


def _shared(backend: Backend, tokens: Rows, dtype: DTypeLike, experts: Experts) -> Array:
    """The float32 sum of experts that every token visits, which needs no sort and no gather."""
    inputs, activation, down = experts.operands(backend)
    hidden_dtype, row_dtype = _intermediate_dtypes(tokens, dtype)
    rows = jax.tree.map(lambda a: jnp.tile(a, (experts.num_experts, 1)), tokens)
    group_sizes = vary_like(jnp.full(experts.num_experts, _count(tokens), jnp.int32), tokens)

    hidden = multiply(backend, rows, inputs, group_sizes, out_dtype=hidden_dtype, activation=activation)
    hidden, row_scale = _narrow(backend, hidden, dtype)
    out = multiply(backend, hidden, [down], group_sizes, out_dtype=row_dtype, row_scale=row_scale)
    assert not isinstance(out, ScaledRows)
    return out.reshape(experts.num_experts, -1, experts.hidden_size).sum(axis=0, dtype=jnp.float32)


def _count(tokens: Rows) -> int:
    return len(tokens.values if isinstance(tokens, ScaledRows) else tokens)


def _intermediate_dtypes(tokens: Rows, dtype: DTypeLike) -> tuple[DTypeLike, DTypeLike]:
    """What the first and the second matmul write."""
    safe_dtype = float16.safe_dtype(dtype)
    return FP8 if isinstance(tokens, ScaledRows) else safe_dtype, safe_dtype


def _narrow(backend: Backend, hidden: Rows, dtype: DTypeLike) -> tuple[Rows, Array | None]:
    return (hidden, None) if isinstance(hidden, ScaledRows) else float16.narrow_rows(backend, hidden, dtype)


def _prepare(
    x: Any,
    experts: AnyExperts,
    routing: Routing,
    shared: Any,
    parallel: Parallel | None,
    expert_offset: Any,
    activation_dtype: DTypeLike | None,
    out_dtype: DTypeLike | None,
    backend: str | None,
) -> tuple[Choice, Callable[..., Array], tuple[Any, ...], dict[str, Any]]:
    """Checks the arguments. Returns the back end, the layer's function, and its arrays and options."""
    x = checks.floats("x", x)
    checks.axes("x", x, "[T, H]", 1)
    per_token = x.shape[:-1], (math.prod(x.shape[:-1]),)
    fp8_activations = activation_dtype is not None
    if fp8_activations:
        checks.dtype_in("activation_dtype", activation_dtype, [FP8])
    _check_experts("experts", experts, x, fp8_activations, parallel)

    checks.instance(
        "routing", routing, Routing, "pass tpu_moe.route(logits, top_k) or tpu_moe.Routing(ids, weights)"
    )
    routing = routing.checked()
    top_k = routing.ids.shape[-1]
    checks.shape(
        "routing.ids", routing.ids, *((*s, top_k) for s in per_token), meaning="K ids for each token of x"
    )

    shared_gate = None
    if isinstance(shared, tuple | list) and len(shared) == 2:
        shared, shared_gate = shared
    if shared is not None or shared_gate is not None:
        _check_experts("shared", shared, x, fp8_activations, parallel)
    if shared_gate is not None:
        shared_gate = checks.floats("shared's gate", shared_gate)
        shapes = *per_token, *((*s, 1) for s in per_token)
        checks.shape("shared's gate", shared_gate, *shapes, meaning="one weight for each token of x")

    if expert_offset is not None:
        expert_offset = checks.index("expert_offset", expert_offset, at_least=0)
    out_dtype = checks.dtype_in(
        "out_dtype", x.dtype if out_dtype is None else out_dtype, [x.dtype, jnp.float32]
    )
    located = (x, experts) if parallel is None else mesh.array_on(mesh.checked(parallel))
    choice = backends.choose(backend, ("gather_gmm", "gmm_reduce"), x.dtype, located)
    arrays = x, experts, routing, shared, shared_gate, expert_offset
    options = {"fp8_activations": fp8_activations, "out_dtype": out_dtype}
    if parallel is None:
        checks.on_one_device({"x": x, "experts": experts, "routing": routing})
        return choice, layer_on_one_device, arrays, options | {"dtype": x.dtype}
    return choice, layer_on_mesh, arrays, options | {"layer": layer_on_one_device, "parallel": parallel}


def _check_experts(name: str, experts: AnyExperts, x: Array, fp8_activations: bool, parallel: Any) -> None:
    if isinstance(experts, ShardedExperts):
        if parallel is None:
            raise ValueError(f"{name} is placed on a mesh, but parallel is None; pass the same Parallel")
        experts = experts.shards
    checks.instance(name, experts, Experts, "pass tpu_moe.Experts(gate, up, down)")
    experts.check_arrays(name)
    if (experts.num_layers is None) != (experts.layer_index is None):
        raise ValueError(f"{name} is a stack of {experts.num_layers} layers; pick one with {name}.layer(i)")
    checks.shape("x", x, (*x.shape[:-1], experts.inputs[0].depth), meaning=f"[T, H] with the H of {name}")
    if experts.dtype is not None and experts.dtype != x.dtype:
        raise TypeError(
            f"x is {x.dtype}, but the weights of {name} are {experts.dtype}; "
            f"cast x, or convert the weights once with {name}.astype(jnp.{x.dtype})"
        )
    if fp8_activations and any(projection.has_act_order for projection in experts.projections):
        raise ValueError(
            f"activation_dtype is fp8, but the act-order (group_index) of {name} would scatter the "
            "columns that share a scale; leave activation_dtype out"
        )
