"""tpu-inference's `fused_moe_func`, with its arguments and its weight layouts, on this package's layer."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from tpu_moe import activations, checks
from tpu_moe.experts import Experts
from tpu_moe.layer import fused_moe_gmm
from tpu_moe.parallel import Parallel, ShardedExperts
from tpu_moe.parallel.mesh import for_each_token, hide_partial_sums, split_tokens
from tpu_moe.parallel.placement import Cut
from tpu_moe.projection import Projection
from tpu_moe.pytree import assemble
from tpu_moe.quantization import Quantized
from tpu_moe.routing import Routing, route
from tpu_moe_kernels.operands import Activation, Weight
from tpu_moe_kernels.xla import FP8
from tpu_moe_kernels.xla.routing import RENORMALIZE_EPSILON, SCORES

# Its axis names, in its order. A mesh may have any of them; the default one is ("data", "model").
DATA_AXIS = "data"
ATTENTION_DATA_AXES = (DATA_AXIS, "pcp", "attn_dp", "attn_dp_expert")
WEIGHT_AXES = ("attn_dp", "attn_dp_expert", "expert", "model", "dcp", "pcp")

ACTIVATIONS: dict[str, str | Activation] = {
    "silu": "silu",
    "gelu": "gelu_tanh",
    "gelu_tanh": "gelu_tanh",
    "swigluoai": "swigluoai",
    "silu_and_mul_with_clamp": activations.ClampedSwiglu(10.0),
}


@functools.partial(
    jax.jit,
    static_argnames=(
        *("topk", "renormalize", "mesh", "use_ep", "activation", "scoring_fn", "all_gather_fp8"),
        *("enable_rs_kernel", "use_gmm_fused_rs_kernel", "onehot_moe_permute_threshold"),
        *("scatter_results", "defer_all_reduce", "moe_chunk_size"),
    ),
)
def fused_moe_func(
    hidden_states: Array,
    w1: Array,
    w2: Array,
    w1_scale: Array | None,
    w2_scale: Array | None,
    w1_bias: Array | None,
    w2_bias: Array | None,
    gating_output: Array,
    topk: int,
    renormalize: bool,
    mesh: Mesh | AbstractMesh,
    use_ep: bool,
    activation: str,
    scoring_fn: str,
    all_gather_fp8: bool = False,
    enable_rs_kernel: bool = False,
    use_gmm_fused_rs_kernel: bool = False,
    onehot_moe_permute_threshold: int = 0,
    scatter_results: bool = False,
    defer_all_reduce: bool = False,
    hash_based_topk_indices: Array | None = None,
    expert_score_correction_bias: Array | None = None,
    moe_chunk_size: int = 0,
    num_valid_tokens: Array | None = None,
) -> Array:
    """Routes `hidden_states[T, H]` by `gating_output[T, E]`, and returns the layer's `[T, H]`.

    docs/interop.md gives the layouts and each option's effect. `enable_rs_kernel`,
    `use_gmm_fused_rs_kernel` and `onehot_moe_permute_threshold` only pick kernels there, and change nothing.
    """
    parallel = _parallel(
        mesh, use_ep, moe_chunk_size, all_gather_fp8, scatter_results or not defer_all_reduce
    )
    experts = _experts(parallel, w1, w2, w1_scale, w2_scale, w1_bias, w2_bias, _activation(activation))
    checks.axes("hidden_states", hidden_states, "[T, H]", 2, 2)
    tokens, hidden = hidden_states.shape
    if hidden > min(w1.shape[1], w2.shape[2]):
        raise ValueError(
            f"hidden_states has shape {hidden_states.shape}, but w1 has {w1.shape} and w2 {w2.shape}; "
            "pass [T, H], [E, H, 2I] and [E, I, H], where the weights may pad H"
        )

    checks.shape("gating_output", gating_output, (tokens, len(w1)), meaning="[T, E]")
    checks.one_of("scoring_fn", scoring_fn, SCORES)
    valid = None
    if num_valid_tokens is not None:
        valid = jnp.arange(tokens) < checks.index("num_valid_tokens", num_valid_tokens)
    if hash_based_topk_indices is None:
        options: dict[str, Any] = {"bias": expert_score_correction_bias, "valid": valid, "parallel": parallel}
        routing = route(gating_output, topk, score=scoring_fn, renormalize=renormalize, **options)
    else:
        ids = checks.integers("hash_based_topk_indices", hash_based_topk_indices)
        checks.shape("hash_based_topk_indices", ids, (tokens, topk), meaning="[T, topk]")
        weigh = functools.partial(_weigh_given_ids, scoring_fn, renormalize)
        routing = for_each_token(parallel, lambda own, _: weigh(*own), (gating_output, ids, valid), None)

    x = (
        hidden_states
        if hidden == w1.shape[1]
        else jnp.pad(hidden_states, ((0, 0), (0, w1.shape[1] - hidden)))
    )
    y = fused_moe_gmm(x, experts, routing, parallel=parallel)[..., :hidden]
    if not parallel.reduce:
        return hide_partial_sums(parallel, y)
    axes = tuple(axis for axis in parallel.token_axes if scatter_results or axis == DATA_AXIS)
    return split_tokens(parallel, y, axes)


def _parallel(mesh: Any, use_ep: bool, chunk_size: int, gather_fp8: bool, reduce: bool) -> Parallel:
    names = Parallel(mesh).mesh.axis_names
    weight_axes = tuple(axis for axis in WEIGHT_AXES if axis in names)
    if not weight_axes:
        raise ValueError(
            f"mesh has the axes {names}; pass one with tpu-inference's, such as ('data', 'model')"
        )
    parallel = Parallel(
        mesh,
        token_axis=tuple(axis for axis in ATTENTION_DATA_AXES if axis in names),
        expert_axis=weight_axes if use_ep else None,
        tensor_axis=None if use_ep else weight_axes,
        reduce=reduce,
        gather_dtype=FP8 if gather_fp8 else None,
    )
    chunk_tokens = checks.count("moe_chunk_size", chunk_size, at_least=0) * parallel.size(
        parallel.gather_axes
    )
    return dataclasses.replace(parallel, chunk_tokens=chunk_tokens or None)


def _weigh_given_ids(
    score: str, renormalize: bool, logits: Array, ids: Array, valid: Array | None
) -> Routing:
    scores = SCORES[score](logits.astype(jnp.float32))
    weights = jnp.take_along_axis(scores, ids, axis=1, mode="clip")
    weights = jnp.where((ids >= 0) & (ids < scores.shape[1]), weights, 0.0)
    if renormalize:
        weights /= weights.sum(axis=1, keepdims=True) + RENORMALIZE_EPSILON
    ids = checks.as_int32(ids)
    return Routing(ids if valid is None else jnp.where(valid[:, None], ids, -1), weights)


@dataclass(frozen=True)
class _Situ:
    """`beta * tanh(gate / beta) * sigmoid(gate) * up`, with up softly limited too if it has a limit."""

    beta: float
    up_limit: float | None

    def __call__(self, gate: Array, up: Array) -> Array:
        if self.up_limit is not None:
            up = self.up_limit * jnp.tanh(up / self.up_limit)
        return self.beta * jnp.tanh(gate / self.beta) * jax.lax.logistic(gate) * up


def _activation(name: str) -> str | Activation:
    if name in ACTIVATIONS:
        return ACTIVATIONS[name]
    match str(name).split(":"):
        case ["situ", beta, limit]:
            return _Situ(float(beta), None if limit == "none" else float(limit))
    raise ValueError(f"activation is {name!r}; use one of {', '.join(ACTIVATIONS)} or 'situ:BETA:LIMIT'")


def _experts(
    parallel: Parallel,
    w1: Array,
    w2: Array,
    w1_scale: Array | None,
    w2_scale: Array | None,
    w1_bias: Array | None,
    w2_bias: Array | None,
    activation: str | Activation,
) -> ShardedExperts:
    """Each device's block of w1 is its gate then its up, each padded. They become two views of that block."""
    first, down = _projection("w1", w1, w1_scale, w1_bias), _projection("w2", w2, w2_scale, w2_bias)
    cut = Cut(
        num_experts=len(w2),
        intermediate_size=down.depth,
        expert_shards=parallel.size(parallel.expert_axes),
        tensor_shards=parallel.size(parallel.tensor_axes),
    )
    shards = cut.tensor_shards
    if len(w1) != len(w2) or len(w1) % cut.expert_shards:
        raise ValueError(
            f"w1 has {len(w1)} experts and w2 {len(w2)}; "
            f"pass the same number, a multiple of the {cut.expert_shards} expert shards"
        )
    if down.depth % shards or first.width % (2 * shards) or first.width < 2 * down.depth:
        raise ValueError(
            f"w1 has shape {w1.shape} and w2 {w2.shape}; for {shards} tensor shards, pass an I that they "
            f"divide, and a w1 of {2 * shards} equal pieces, each at least I / {shards} wide"
        )
    if w2_scale is not None and w2_scale.shape[1] > 1 and w2_scale.shape[1] % shards:
        raise ValueError(
            f"w2_scale has {w2_scale.shape[1]} blocks; pass one, or a multiple of the {shards} tensor shards"
        )
    if None not in (first.float_dtype, down.float_dtype) and w1.dtype != w2.dtype:
        raise TypeError(f"w1 is {w1.dtype} and w2 is {w2.dtype}; cast them to one dtype")

    (whole,) = first.views(1)
    pieces: list[Weight] = [
        dataclasses.replace(whole, first_column=column, width=cut.shard_width)
        for column in (0, first.width // (2 * shards))
    ]
    inputs = tuple(Projection(piece, dtype=first.float_dtype) for piece in pieces)
    fields = {"layer_index": None, "fused": False, "activation": activation, "quantized_from": None}
    return ShardedExperts(assemble(Experts, inputs=inputs, output=down, **fields), cut, side_by_side=True)


def _projection(name: str, values: Array, scale: Array | None, bias: Array | None) -> Projection:
    checks.axes(name, values, "[E, rows, columns]", 3, 3)
    count, rows, columns = values.shape
    matrix: Array | Quantized = values
    if scale is not None:
        checks.axes(f"{name}_scale", scale, "[E, blocks, 1, columns]", 4, 4)
        blocks = scale.shape[1]
        checks.shape(f"{name}_scale", scale, (count, blocks, 1, columns), meaning="[E, blocks, 1, columns]")
        if blocks == 0 or rows % blocks:
            raise ValueError(f"{name}_scale has {blocks} blocks; pass a number that divides the {rows} rows")
        matrix = Quantized(values, scale[:, :, 0], block_shape=(rows // blocks, 1))
    if bias is not None:
        checks.shape(f"{name}_bias", bias, (count, 1, columns), meaning="[E, 1, columns]")
        bias = bias[:, 0]
    return Projection.checked(name, matrix, f"{name}_bias", bias)
