"""`fused_moe_gmm` and `explain`: the checks, the choice of back end, and the way to the forward pass."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from tpu_moe import backends, checks, mesh
from tpu_moe.explanation import Explanation
from tpu_moe.layer.backward import backward
from tpu_moe.layer.forward import forward
from tpu_moe.operation import operation
from tpu_moe.ops import float16
from tpu_moe.ops.weight_gradients import check_frozen
from tpu_moe.parallel import Parallel, ShardedExperts
from tpu_moe.parallel.layer import layer_on_mesh
from tpu_moe.parallel.placement import checked_fp8_block
from tpu_moe.routing import Routing
from tpu_moe.weights.experts import Experts
from tpu_moe.weights.stored import has_act_order
from tpu_moe_kernels.interface.backend import Backend, Problem
from tpu_moe_kernels.interface.operands import Rows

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
    activation_block: int | None = 128,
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
        activation_dtype: `jnp.float8_e4m3fn` quantises the input of each matmul.
        activation_block: The columns of such an input that share a scale: a multiple of 128, or None for
            the whole row.
        out_dtype: x's dtype by default. `jnp.float32` keeps partial sums unrounded.
        backend: "tpu", "hopper" or "xla". None takes the best for the device.
    """
    chosen, layer, arrays, options = _prepare(
        x,
        experts,
        routing,
        shared,
        parallel,
        expert_offset,
        activation_dtype,
        activation_block,
        out_dtype,
        backend,
    )
    return layer(chosen, *arrays, **options)


def explain(
    x: Any,
    experts: AnyExperts,
    routing: Routing,
    *,
    shared: Shared | None = None,
    parallel: Parallel | None = None,
    expert_offset: ArrayLike | None = None,
    activation_dtype: DTypeLike | None = None,
    activation_block: int | None = 128,
    out_dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> Explanation:
    """The kernels and tiles that `fused_moe_gmm` uses for these arguments, and why.

    It traces the layer and runs nothing, so any array may be a `jax.ShapeDtypeStruct`.
    """
    chosen, layer, arrays, options = _prepare(
        x,
        experts,
        routing,
        shared,
        parallel,
        expert_offset,
        activation_dtype,
        activation_block,
        out_dtype,
        backend,
    )
    return Explanation.of(chosen, layer, *arrays, **options)


@operation("fused_moe_gmm", per_token=("x", "routing", "shared_gate"), any_token_axes=True)
def layer_on_one_device(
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
) -> Array:
    arrays = x, experts, routing, shared, shared_gate, expert_offset
    return forward(backend, *arrays, fp8_block=fp8_block, dtype=dtype, out_dtype=out_dtype)[0]


def _forward_for_training(backend: Backend, wanted: Any, *arrays: Any, **options: Any) -> tuple[Array, Any]:
    if options["fp8_block"]:
        raise NotImplementedError(
            "activation_dtype is fp8, and rounding has no gradient; leave activation_dtype out to train"
        )
    for name, position in ("experts", 1), ("shared", 3):
        if arrays[position] is not None:
            matrices = arrays[position].matrices
            check_frozen(name, list(matrices.values()), [wanted[position].parts[part] for part in matrices])
    y, residuals = forward(backend, *arrays, **options, training=True)
    return y, (arrays, residuals)


layer_on_one_device.define_gradient(_forward_for_training, backward)


def _prepare(
    x: Any,
    experts: AnyExperts,
    routing: Routing,
    shared: Any,
    parallel: Parallel | None,
    expert_offset: Any,
    activation_dtype: DTypeLike | None,
    activation_block: int | None,
    out_dtype: DTypeLike | None,
    backend: str | None,
) -> tuple[Backend, Callable[..., Array], tuple[Any, ...], dict[str, Any]]:
    """Checks the arguments. Returns the back end, the layer's function, and its arrays and options."""
    x = checks.floats("x", x)
    checks.axes("x", x, "[T, H]", 1)
    per_token = x.shape[:-1], (math.prod(x.shape[:-1]),)
    fp8_activations = activation_dtype is not None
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
    if out_dtype is None:
        # A part of a sum may overflow float16 where the whole fits.
        is_part = isinstance(parallel, Parallel) and not parallel.reduce
        out_dtype = float16.safe_dtype(x.dtype) if is_part else x.dtype
    out_dtype = checks.dtype_in("out_dtype", out_dtype, [x.dtype, jnp.float32])
    located = (x, experts) if parallel is None else mesh.array_on(mesh.checked(parallel))
    widths = x.shape[-1], *(e.intermediate_size for e in (experts, shared) if e is not None)
    fp8_block = checked_fp8_block(activation_dtype, activation_block, parallel, max(widths))
    chosen = backends.choose(backend, _problem(x, experts, top_k, shared, parallel, fp8_block), located)
    arrays = x, experts, routing, shared, shared_gate, expert_offset
    options = {"fp8_block": fp8_block, "out_dtype": out_dtype}
    if parallel is None:
        checks.replicated("experts", experts)
        checks.replicated("shared", shared)
        return chosen, layer_on_one_device, arrays, options | {"dtype": x.dtype}
    return chosen, layer_on_mesh, arrays, options | {"layer": layer_on_one_device, "parallel": parallel}


def _problem(
    x: Array, experts: AnyExperts, top_k: int, shared: AnyExperts | None, parallel: Any, fp8_block: int | None
) -> Problem:
    def of(experts: AnyExperts, shards: int) -> Problem:
        if isinstance(experts, ShardedExperts):
            return experts.shards.problem(x.dtype, experts.cut.expert_shards * experts.cut.tensor_shards)
        return experts.problem(x.dtype, shards)

    routed = of(experts, 1 if parallel is None else parallel.size(parallel.expert_axes))
    extra = Problem((), x.dtype) if shared is None else of(shared, 1)
    is_quantized = fp8_block or (parallel is not None and parallel.gather_dtype is not None)
    return Problem(
        ("gmm",),
        x.dtype,
        experts=max(routed.experts, extra.experts),
        top_k=max(top_k, extra.experts),  # the backward pass gives each shared expert a route
        row_width=x.shape[-1] if is_quantized else 0,
        matrices=routed.matrices + extra.matrices,
    )


def _check_experts(name: str, experts: AnyExperts, x: Array, fp8_activations: bool, parallel: Any) -> None:
    if isinstance(experts, ShardedExperts):
        if parallel is None:
            raise ValueError(f"{name} is placed on a mesh, but parallel is None; pass the same Parallel")
        experts = experts.shards
    checks.instance(name, experts, Experts, "pass tpu_moe.Experts(gate, up, down)")
    experts.check_arrays(name)
    if (experts.num_layers is None) != (experts.layer_index is None):
        raise ValueError(f"{name} is a stack of {experts.num_layers} layers; pick one with {name}.layer(i)")
    hidden = next(iter(experts.matrices.values())).shape[-2]
    checks.shape("x", x, (*x.shape[:-1], hidden), meaning=f"[T, H] with the H of {name}")
    if experts.dtype is not None and experts.dtype != x.dtype:
        raise TypeError(
            f"x is {x.dtype}, but the weights of {name} are {experts.dtype}; "
            f"cast x, or convert the weights once with {name}.astype(jnp.{x.dtype})"
        )
    if fp8_activations and any(map(has_act_order, experts.matrices.values())):
        raise ValueError(
            f"activation_dtype is fp8, but the act-order (group_index) of {name} would scatter the "
            "columns that share a scale; leave activation_dtype out"
        )
