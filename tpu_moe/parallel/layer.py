"""The layer on a mesh. Each device, for each chunk of its tokens:

    tokens  = all_gather(own tokens)                    over the token axes that split the weights too
    part    = layer(tokens, own experts, own columns) + shared(a slice of tokens, own columns)
    result  = psum(psum_scatter(part))                  over those axes, then the weights' other axes

Every device sees every route, and has room for them all, so no token is dropped.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from tpu_moe import checks, gradient_sums, mesh
from tpu_moe._jax.primitive import Call
from tpu_moe.gradient_sums import Carried
from tpu_moe.mesh import Parallel
from tpu_moe.operation import tracing
from tpu_moe.parallel.placement import for_call, for_shared
from tpu_moe.parallel.sharded import ShardedExperts
from tpu_moe.routing import Routing
from tpu_moe.weights.experts import Experts
from tpu_moe_kernels.interface.backend import Backend
from tpu_moe_kernels.interface.manual_axes import vary_like
from tpu_moe_kernels.interface.operands import ROW_SCALE_WIDTH, Rows, ScaledRows, local_experts
from tpu_moe_kernels.interface.rows import dequantize_rows

MOST_BFLOAT16_TERMS = 8
"""The most devices whose parts are summed in bfloat16. More roundings could exceed the layer's tolerance."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Batch:
    """Every array has a row for each token."""

    x: Rows | Carried
    routing: Routing
    shared_gate: Array | None


def reduction_dtype(parallel: Parallel, top_k: int, has_shared: bool, out_dtype: DTypeLike) -> DTypeLike:
    """What the parts travel in. Float16 parts could overflow on the way to a sum that fits."""
    terms = min(parallel.size(parallel.expert_axes), top_k + has_shared) * parallel.size(parallel.tensor_axes)
    is_safe = out_dtype == jnp.bfloat16 and terms <= MOST_BFLOAT16_TERMS
    return out_dtype if is_safe or not (parallel.reduce and parallel.weight_axes) else jnp.float32


def _in_tracing_context(function: Callable[..., Array]) -> Callable[..., Array]:
    @functools.wraps(function)
    def traced(backend: Backend, *arrays: Any, **options: Any) -> Array:
        # Inside a caller's shard_map, every array then varies over the same of its axes.
        with tracing(backend):
            varied = gradient_sums.varied(arrays, arrays)
            return function(backend, *gradient_sums.map_leaves(gradient_sums.detached, varied), **options)

    return traced


@functools.partial(jax.jit, static_argnums=0, static_argnames=("layer", "parallel", "fp8_block", "out_dtype"))
@_in_tracing_context
def layer_on_mesh(
    backend: Backend,
    x: Array,
    experts: Experts | ShardedExperts,
    routing: Routing,
    shared: Experts | ShardedExperts | None,
    shared_gate: Array | None,
    expert_offset: Array | None,
    *,
    layer: Callable[..., Array],
    parallel: Parallel,
    fp8_block: int | None,
    out_dtype: DTypeLike,
) -> Array:
    """Spreads `layer`, which takes the same arguments and runs on one device, over `parallel`."""
    # Each set of experts, with the axes that split it.
    weights = [(for_call(backend, experts, parallel, shared=False, fp8_block=fp8_block), parallel)]
    if shared is not None:
        split = for_shared(parallel)
        weights.append((for_call(backend, shared, split, shared=True, fp8_block=fp8_block), split))
    cut, tokens = weights[0][0].cut, math.prod(x.shape[:-1])
    chunks, chunk_size = parallel.chunks(tokens)
    padded_tokens = parallel.size(parallel.token_axes) * chunks * chunk_size
    part_dtype = reduction_dtype(parallel, routing.ids.shape[-1], shared is not None, out_dtype)
    run_layer = functools.partial(layer, backend, fp8_block=fp8_block, dtype=x.dtype)
    parts = () if parallel.reduce else (parallel.size(parallel.weight_axes),)
    out_shape = (*parts, *x.shape[:-1], experts.hidden_size)

    def on_device(batch: _Batch, arrays: list[Experts]) -> Array:
        shards = [
            weight.own_shard(split, part) for (weight, split), part in zip(weights, arrays, strict=True)
        ]
        every_axis = batch, mesh.shard_index(parallel.weight_axes)
        own = gradient_sums.varied(shards, every_axis, uses=chunks)
        batch = dataclasses.replace(batch, x=gradient_sums.varied(batch.x, every_axis))
        first_expert = (
            mesh.shard_index(parallel.expert_axes) * cut.shard_experts if parallel.expert_axes else None
        )

        def compute(batch: _Batch) -> Array:
            part = run_layer(batch.x, own[0], batch.routing, None, None, first_expert, out_dtype=part_dtype)
            return part if shared is None else _add_shared(run_layer, parallel, part, batch, own[1])

        def compute_whole(batch: _Batch) -> Array:
            return run_layer(
                batch.x, own[0], batch.routing, own[1], batch.shared_gate, None, out_dtype=part_dtype
            )

        stages = (
            functools.partial(_gather, backend, parallel, fp8_block),
            compute if shared is None or parallel.expert_axes else compute_whole,
            lambda part: _reduce(backend, parallel, part).astype(out_dtype),
        )
        if chunks > 1:
            backend.report("chunks", f"{chunks} of {chunk_size * parallel.size(parallel.gather_axes)} tokens")
        results = _pipeline(
            *stages, jax.tree.map(lambda a: a.reshape(chunks, chunk_size, *a.shape[1:]), batch)
        )
        return _in_token_order(parallel, results)

    def on_mesh(batch: _Batch, arrays: list[Experts], expert_offset: Array | None) -> Array:
        if tokens == 0:
            return jnp.zeros(out_shape, out_dtype)
        batch = _flat_and_padded(batch, padded_tokens, cut.num_experts, expert_offset)
        in_specs = P(parallel.token_axes), [weight.specs(split) for weight, split in weights]
        y = mesh.on_each_device(parallel.mesh, on_device, in_specs, _out_spec(parallel))(batch, arrays)
        return y.reshape(*parts, padded_tokens, -1)[..., :tokens, :].reshape(out_shape)

    spec = jax.typeof(x).sharding.spec
    if not parallel.reduce:
        spec = P(
            *mesh.explicit_part(parallel.mesh, P(parallel.weight_axes)),
            *mesh.explicit_part(parallel.mesh, spec, without=parallel.weight_axes),
        )
    arrays = [weight.shards for weight, _ in weights]
    return mesh.with_auto_axes(
        parallel.mesh, on_mesh, spec, _Batch(x, routing, shared_gate), arrays, expert_offset
    )


def _flat_and_padded(batch: _Batch, rows: int, num_experts: int, expert_offset: Array | None) -> _Batch:
    """With `rows` tokens. Padding tokens, and ids that would reach a padding expert, get the id -1."""
    x, routing = batch.x, batch.routing
    assert not isinstance(x, ScaledRows | Carried)
    tokens = math.prod(x.shape[:-1])

    def flat(array: Array, fill: int = 0) -> Array:
        array = array.reshape(tokens, array.size // tokens)
        return array if rows == tokens else jnp.pad(array, ((0, rows - tokens), (0, 0)), constant_values=fill)

    ids = local_experts(
        checks.as_int32(routing.ids), 0 if expert_offset is None else expert_offset, num_experts
    )
    routing = dataclasses.replace(
        routing,
        ids=flat(ids, -1),
        weights=flat(routing.weights.astype(jnp.float32)),
        valid=None if routing.valid is None else flat(routing.valid),
    )
    gate = None if batch.shared_gate is None else flat(batch.shared_gate.astype(jnp.float32))
    return _Batch(flat(x), routing, gate)


def _pipeline(
    gather: Callable[[_Batch], _Batch],
    compute: Callable[[_Batch], Array],
    reduce: Callable[[Array], Array],
    chunks: _Batch,
) -> Array:
    """`reduce(compute(gather(chunk)))` for each chunk, stacked.

    A step computes one chunk, gathers the next and reduces the last. None of the three waits for another,
    so XLA may overlap them, and the loop keeps one chunk's workspace alive at a time.
    """

    def chunk(index: int | slice) -> _Batch:
        return jax.tree.map(lambda a: a[index], chunks)

    def step(carry: tuple[Array, _Batch], following: _Batch) -> tuple[tuple[Array, _Batch], Array]:
        part, gathered = carry
        return (compute(gathered), gather(following)), reduce(part)

    count, part = len(chunks.routing.ids), compute(gather(chunk(0)))
    if count == 1:
        return reduce(part)[None]
    gathered, results = gather(chunk(1)), []
    if count > 2:
        (part, gathered), middle = lax.scan(step, (part, gathered), chunk(slice(2, None)))
        results.append(middle)
    return jnp.concatenate([*results, reduce(part)[None], reduce(compute(gathered))[None]])


def _gather(backend: Backend, parallel: Parallel, fp8_block: int | None, batch: _Batch) -> _Batch:
    """Two collectives: one for the tokens, and one for all that is small."""
    axes, x = parallel.gather_axes, batch.x
    if not axes:
        return batch
    assert not isinstance(x, ScaledRows)
    values, scale = x, None
    # Tokens that the matmul will quantise lose nothing by travelling so.
    if fp8_block or parallel.gather_dtype is not None:
        refusal = " with fp8 activations or an fp8 gather; leave activation_dtype and gather_dtype out"
        quantize = functools.partial(backend.quantize_rows, block=fp8_block or ROW_SCALE_WIDTH)
        rows = Call(name="fused_moe_gmm", function=quantize, refusal=refusal)(gradient_sums.detached(x))
        values, scale = rows.values, rows.scale
    backend.report("all_gather", f"tokens as {values.dtype}, and their routes, over {', '.join(axes)}")

    values = gradient_sums.copied(
        lambda own: lax.all_gather(own, axes, tiled=True), values, parallel.size(axes)
    )
    scale, routing, gate = _gather_as_words((scale, batch.routing, batch.shared_gate), axes)
    if scale is None:
        return _Batch(values, routing, gate)
    rows = ScaledRows(gradient_sums.detached(values), scale, rows.block)
    return _Batch(rows if fp8_block else dequantize_rows(rows).astype(x.dtype), routing, gate)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _gather_as_words(tree: Any, axes: mesh.Axes) -> Any:
    """Gathers `[T, columns]` arrays of 32-bit numbers or flags in one collective, bit for bit."""
    arrays, structure = jax.tree.flatten(tree)
    words = [a.astype(jnp.int32) if a.dtype == jnp.bool_ else a.view(jnp.int32) for a in arrays]
    # Flat, because a TPU would pad each token's few words to 128.
    gathered = lax.all_gather(jnp.concatenate([w.ravel() for w in words]), axes)
    pieces = lax.split(gathered, [w.size for w in words], axis=1)
    return jax.tree.unflatten(
        structure,
        (
            (piece != 0 if a.dtype == jnp.bool_ else piece.view(a.dtype)).reshape(
                len(piece) * len(a), a.shape[1]
            )
            for a, piece in zip(arrays, pieces, strict=True)
        ),
    )


@functools.partial(_gather_as_words.defjvp, symbolic_zeros=True)
def _gather_tangents(axes: mesh.Axes, primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    """The values are gathered as integer words, which have no gradient, so gather the tangents as floats."""

    def gather(array: Array, tangent: Any) -> Any:
        if isinstance(tangent, SymbolicZero):
            return SymbolicZero(jax.typeof(array).to_tangent_aval())
        return lax.all_gather(tangent, axes, tiled=True)

    gathered = _gather_as_words(primals[0], axes)
    return gathered, jax.tree.map(gather, gathered, tangents[0])


def _add_shared(
    run_layer: Callable[..., Array], parallel: Parallel, part: Array, batch: _Batch, shared: Experts
) -> Array:
    """Every expert shard holds the shared experts, so each runs them for a slice of the tokens."""
    size = -(-len(part) // parallel.size(parallel.expert_axes))
    first = mesh.shard_index(parallel.expert_axes) * size
    # A slice that would pass the end moves back, over rows that are an earlier shard's.
    start = jnp.minimum(first, len(part) - size)
    is_own = (start + jnp.arange(size) >= first)[:, None]

    old, own = jax.tree.map(
        lambda a: lax.dynamic_slice_in_dim(a, start, size), vary_like((part, batch), part)
    )
    no_routes = dataclasses.replace(
        own.routing, ids=own.routing.ids[:, :0], weights=own.routing.weights[:, :0]
    )
    extra = run_layer(own.x, shared, no_routes, shared, own.shared_gate, None, out_dtype=jnp.float32)
    new = jnp.where(is_own, (old + extra).astype(part.dtype), old)
    return lax.dynamic_update_slice_in_dim(part, new, start, axis=0)


def _reduce(backend: Backend, parallel: Parallel, part: Array) -> Array:
    if not parallel.reduce:
        return part
    # Scatter first: it leaves fewer rows for the all-reduce.
    if axes := parallel.gather_axes:
        backend.report("reduce_scatter", f"{part.dtype} over {', '.join(axes)}")
        part = lax.psum_scatter(part, axes, tiled=True)
    if axes := tuple(axis for axis in parallel.weight_axes if axis not in parallel.gather_axes):
        backend.report("all_reduce", f"{part.dtype} over {', '.join(axes)}")
        part = lax.psum(part, axes)
    return part


def _in_token_order(parallel: Parallel, results: Array) -> Array:
    """`results[chunks, rows, H]` as this device's block of the array that `_out_spec` describes."""
    chunks, _, hidden = results.shape
    if parallel.reduce:
        return results.reshape(-1, hidden)
    # Unreduced rows are those of all the gathered token shards. Each token axis gets a dimension.
    shards = [parallel.mesh.shape[a] if a in parallel.gather_axes else 1 for a in parallel.token_axes]
    return (
        results.reshape(chunks, math.prod(shards), -1, hidden).swapaxes(0, 1).reshape(1, *shards, -1, hidden)
    )


def _out_spec(parallel: Parallel) -> P:
    if parallel.reduce:
        return P(parallel.token_axes)
    return P(parallel.weight_axes, *(None if a in parallel.gather_axes else a for a in parallel.token_axes))
