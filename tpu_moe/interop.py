"""tpu-inference's `fused_moe_func`, with its arguments and its weight layouts, on this package's layer."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from tpu_moe import activations, checks
from tpu_moe import mesh as meshes
from tpu_moe.layer import fused_moe_gmm
from tpu_moe.parallel import Parallel, ShardedExperts
from tpu_moe.parallel.cutting import Cut
from tpu_moe.routing import Routing, route
from tpu_moe.weights import stored
from tpu_moe.weights.experts import Experts
from tpu_moe.weights.quantized import Quantized
from tpu_moe_kernels.interface.operands import Activation
from tpu_moe_kernels.interface.rows import FP8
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
        weigh, arrays = (
            functools.partial(_weigh_given_ids, scoring_fn, renormalize),
            (gating_output, ids, valid),
        )
        split = meshes.token_split(arrays, gating_output, parallel=parallel)
        routing = weigh(*arrays) if split is None else split.map(weigh, arrays, per_token=(0, 1, 2))

    x = (
        hidden_states
        if hidden == w1.shape[1]
        else jnp.pad(hidden_states, ((0, 0), (0, w1.shape[1] - hidden)))
    )
    y = fused_moe_gmm(x, experts, routing, parallel=parallel)[..., :hidden]
    if not parallel.reduce:
        return _hide_partial_sums(parallel, y)
    axes = tuple(axis for axis in parallel.token_axes if scatter_results or axis == DATA_AXIS)
    spec = P(axes if tokens % parallel.size(axes) == 0 else ())
    return _per_device(parallel, lambda part: part, spec, spec, y)


def _hide_partial_sums(parallel: Parallel, parts: Array) -> Array:
    """`parts[shards, T, H]` as one `[T, H]` array that claims to be the same on every shard, and is not.

    Only a `psum` in a `shard_map` with `check_vma=False` reads it rightly.
    """
    axes = tuple(axis for axis in parallel.token_axes if axis not in parallel.gather_axes)
    spec = P(axes if parts.shape[1] % parallel.size(axes) == 0 else ())
    return _per_device(parallel, lambda a: a[0], P(parallel.weight_axes, *spec), spec, parts, check_vma=False)


def _per_device(
    parallel: Parallel, function: Any, in_spec: P, out_spec: P, array: Array, **options: bool
) -> Array:
    mesh = parallel.mesh
    run = meshes.on_each_device(mesh, function, in_spec, out_spec, **options)
    return meshes.with_auto_axes(mesh, run, meshes.explicit_part(mesh, out_spec), array)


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
    """Each device's block of w1 is its gate then its up, each padded, as fused `Experts` may be."""
    parts: dict[str, Any] = {}
    parts["gate_up"], parts["gate_up_bias"] = _matrix_and_bias("w1", w1, w1_scale, w1_bias)
    parts["down"], parts["down_bias"] = _matrix_and_bias("w2", w2, w2_scale, w2_bias)
    cut = Cut(
        num_experts=len(w2),
        intermediate_size=w2.shape[1],
        expert_shards=parallel.size(parallel.expert_axes),
        tensor_shards=parallel.size(parallel.tensor_axes),
    )
    shards = cut.tensor_shards
    if len(w1) != len(w2) or len(w1) % cut.expert_shards:
        raise ValueError(
            f"w1 has {len(w1)} experts and w2 {len(w2)}; "
            f"pass the same number, a multiple of the {cut.expert_shards} expert shards"
        )
    if w2.shape[1] % shards or w1.shape[2] % (2 * shards) or w1.shape[2] < 2 * w2.shape[1]:
        raise ValueError(
            f"w1 has shape {w1.shape} and w2 {w2.shape}; for {shards} tensor shards, pass an I that they "
            f"divide, and a w1 of {2 * shards} equal pieces, each at least I / {shards} wide"
        )
    if w2_scale is not None and w2_scale.shape[1] > 1 and w2_scale.shape[1] % shards:
        raise ValueError(
            f"w2_scale has {w2_scale.shape[1]} blocks; pass one, or a multiple of the {shards} tensor shards"
        )
    if w1_scale is None and w2_scale is None and w1.dtype != w2.dtype:
        raise TypeError(f"w1 is {w1.dtype} and w2 is {w2.dtype}; cast them to one dtype")
    return ShardedExperts(Experts.of_parts(parts, activation), cut, side_by_side=True)


def _matrix_and_bias(
    name: str, values: Array, scale: Array | None, bias: Array | None
) -> tuple[Any, Array | None]:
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
    return stored.checked(name, matrix, f"{name}_bias", bias)
