"""Puts `Experts` on a mesh, so that each device holds its shard as its kernels read it."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from tpu_moe import backends, checks, mesh
from tpu_moe.mesh import Parallel
from tpu_moe.parallel import cutting
from tpu_moe.parallel.cutting import Cut
from tpu_moe.parallel.sharded import ShardedExperts, specs_of
from tpu_moe.pytree import updated
from tpu_moe.weights.experts import Experts
from tpu_moe.weights.stored import has_act_order
from tpu_moe_kernels.interface.backend import Backend
from tpu_moe_kernels.interface.operands import ROW_SCALE_WIDTH
from tpu_moe_kernels.interface.rows import FP8
from tpu_moe_kernels.interface.sizes import round_up
from tpu_moe_kernels.interface.weight import Weight


def place(
    experts: Experts,
    parallel: Parallel,
    *,
    shared: bool = False,
    activation_dtype: DTypeLike | None = None,
    activation_block: int | None = 128,
    backend: str | None = None,
) -> ShardedExperts:
    """Cuts, pads and packs `experts` once, and sends each device its shard.

    Args:
        experts: On one device or on the mesh. For `ShapeDtypeStruct`s, the result holds those too.
        shared: Whether they are for `shared=`. Shared experts are split over the tensor axis alone.
        activation_dtype, activation_block: Those of the calls to come. Tensor shards are then whole blocks.
        backend: The back end to pack for. None takes the mesh's own.
    """
    checks.instance("experts", experts, Experts, "pass tpu_moe.Experts(gate, up, down)")
    parallel = for_shared(parallel) if shared else mesh.checked(parallel)
    leaves = jax.tree.leaves(experts)
    if isinstance(parallel.mesh, Mesh) and all(map(_is_on_one_device, leaves)):
        placed = place_from(
            lambda ids, _: cutting.take_experts(updated(experts, layer_index=None), ids.start, _length(ids)),
            parallel,
            num_experts=experts.num_experts,
            intermediate_size=experts.intermediate_size,
            column_block=None,
            activation_dtype=activation_dtype,
            activation_block=activation_block,
            backend=backend,
        )
        return placed if experts.layer_index is None else placed.layer(int(experts.layer_index))

    fp8_block = checked_fp8_block(activation_dtype, activation_block, parallel, experts.intermediate_size)
    cut = _cut(parallel, experts.num_experts, experts.intermediate_size, fp8_block)
    chosen = _packing_backend(backend, experts, parallel, cut.expert_shards)
    run = functools.partial(
        _place_on_mesh, parallel=parallel, cut=cutting.holding_blocks(cut, experts), backend=chosen
    )
    if not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        return run(experts)
    placed = jax.eval_shape(run, experts)
    sharding = parallel.sharding(*_along_experts(experts, parallel))
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(
            a.shape, a.dtype, sharding=sharding if a.ndim else parallel.sharding()
        ),
        placed,
    )


def place_from(
    read: Callable[[slice, slice], Experts],
    parallel: Parallel,
    *,
    num_experts: int,
    intermediate_size: int,
    column_block: int | None,
    shared: bool = False,
    activation_dtype: DTypeLike | None = None,
    activation_block: int | None = 128,
    backend: str | None = None,
) -> ShardedExperts:
    """As `place`, for weights that are read a shard at a time. Each process reads only its own shards.

    Args:
        read: `read(experts, columns)` gives those experts, with those columns of gate and up, those rows
            of down and all of down's bias. A `Quantized` has the `block_shape` of the whole weight.
        column_block: `columns` starts at a multiple of this, which must hold whole scale blocks.
            With None, as act-order needs, `columns` is always all of them.
    """
    parallel = for_shared(parallel) if shared else mesh.checked(parallel)
    checks.instance("parallel.mesh", parallel.mesh, Mesh, "pass a Mesh, whose devices can hold the shards")
    num_experts = checks.count("num_experts", num_experts)
    size = checks.count("intermediate_size", intermediate_size)
    block = 1 if column_block is None else checks.count("column_block", column_block)
    fp8_block = checked_fp8_block(activation_dtype, activation_block, parallel, size)
    cut = _cut(parallel, num_experts, size, fp8_block, block)

    @functools.lru_cache(maxsize=1)
    def read_once(first: int, end: int, first_column: int, end_column: int) -> Experts:
        return _checked_piece(read, slice(first, end), slice(first_column, end_column), size)

    held: dict[jax.Device, tuple[Experts, Any]] = {}
    with jax.set_mesh(None):  # under a mesh, each piece would be worked on by every device
        for (expert_shard, tensor_shard), devices in sorted(_own_shards(parallel).items()):
            ids = _run_within(expert_shard * cut.shard_experts, cut.shard_experts, num_experts, 1)
            columns = 0, size
            if column_block is not None:
                columns = _run_within(tensor_shard * cut.shard_width, cut.shard_width, size, cut.block)
            piece = read_once(*ids, *columns)
            if not held:
                found = cutting.holding_blocks(cut, piece)
                cut = found if column_block is None else dataclasses.replace(found, block=cut.block)
            shard, order = _shard_of_piece(piece, cut, tensor_shard, columns[0])
            shard = shard.packed_for(_packing_backend(backend, shard, parallel))
            held |= {device: jax.device_put((shard, order), device) for device in devices}
    shards, order = _join(list(held.values()), parallel)
    return ShardedExperts(shards, cut, order)


def for_shared(parallel: Parallel) -> Parallel:
    return dataclasses.replace(mesh.checked(parallel), expert_axis=None)


def _length(run: slice) -> int:
    return run.stop - run.start


def _is_on_one_device(leaf: Any) -> bool:
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return isinstance(leaf, np.ndarray) or (is_concrete and len(leaf.sharding.device_set) == 1)


def checked_fp8_block(
    activation_dtype: DTypeLike | None, activation_block: int | None, parallel: Parallel | None, widest: int
) -> int | None:
    """The columns that share an fp8 scale, in rows of at most `widest`; None if nothing is rounded."""
    if activation_block is not None and checks.count("activation_block", activation_block) % ROW_SCALE_WIDTH:
        raise ValueError(
            f"activation_block is {activation_block}; pass a multiple of 128, or None for the whole row"
        )
    if activation_dtype is None:
        return None
    checks.dtype_in("activation_dtype", activation_dtype, [FP8])
    if activation_block is None and parallel is not None and parallel.tensor_axes:
        raise ValueError(
            "activation_block is None, but tensor_axis splits the rows that would share one scale; "
            "pass a multiple of 128 that divides a shard's width"
        )
    whole_row = round_up(widest, ROW_SCALE_WIDTH)
    return min(int(activation_block or whole_row), whole_row)


def _cut(parallel: Parallel, num_experts: int, size: int, fp8_block: int | None, block: int = 1) -> Cut:
    """Tensor shards are whole multiples of both blocks."""
    block = math.lcm(block, min(fp8_block or 1, round_up(size, ROW_SCALE_WIDTH)))
    return Cut(
        num_experts=num_experts,
        intermediate_size=size,
        expert_shards=parallel.size(parallel.expert_axes),
        tensor_shards=parallel.size(parallel.tensor_axes),
        block=block if parallel.tensor_axes else 1,
    )


def _packing_backend(name: str | None, experts: Experts, parallel: Parallel, shards: int = 1) -> Backend:
    return backends.choose_to_pack(name, experts.problem(shards=shards), mesh.array_on(parallel))


def _along_experts(experts: Experts, parallel: Parallel) -> P:
    return P(*[None] * cutting.expert_dimension(experts), parallel.weight_axes)


def _own_shards(parallel: Parallel) -> dict[tuple[int, int], list[jax.Device]]:
    """This process's devices, by their expert shard and tensor shard."""
    grid = parallel.size(parallel.expert_axes), parallel.size(parallel.tensor_axes)
    sharding = parallel.sharding(parallel.expert_axes, parallel.tensor_axes)
    devices = defaultdict(list)
    for device, (experts, columns) in sharding.addressable_devices_indices_map(grid).items():  # type: ignore[misc]
        devices[experts.start or 0, columns.start or 0].append(device)
    return devices


def _run_within(first: int, length: int, size: int, block: int) -> tuple[int, int]:
    """The part of a run below `size`. A shard that is all padding takes its form from the last block."""
    return min(first, (size - 1) // block * block), min(first + length, size)


def _checked_piece(read: Callable[[slice, slice], Experts], ids: slice, columns: slice, size: int) -> Experts:
    piece = read(ids, columns)
    checks.instance("read's result", piece, Experts, "return tpu_moe.Experts")
    if (piece.num_experts, piece.intermediate_size) != (_length(ids), _length(columns)):
        raise ValueError(
            f"read({ids}, {columns}) gave {piece.num_experts} experts of {piece.intermediate_size} columns; "
            "return exactly those that are asked for"
        )
    if has_act_order(piece.parts["down"]) and _length(columns) < size:
        raise ValueError(
            "read gave act-order rows of down, which cannot be read in runs; pass column_block=None"
        )
    return piece


def _shard_of_piece(
    piece: Experts, cut: Cut, tensor_shard: int, first_column_of_piece: int
) -> tuple[Experts, Any]:
    if piece.num_experts < cut.shard_experts:
        piece = cutting.take_experts(piece, 0, cut.shard_experts)
    if cut.tensor_shards == 1:
        return piece, None
    first = tensor_shard * cut.shard_width - first_column_of_piece
    shard, order, is_exact = cutting.take_columns(
        piece, first, tensor_shard == 0, width=cut.shard_width, block=cut.block
    )
    if not is_exact:
        raise ValueError(
            f"tensor_axis has {cut.tensor_shards} shards, so down's {cut.intermediate_size} rows need zero "
            "padding, but its zero_point lies outside the range of its values; widen the values' dtype"
        )
    return shard, order


def _join(shards: list[tuple[Experts, Any]], parallel: Parallel) -> tuple[Experts, Any]:
    """Global arrays from this process's shards, each of which is on its device."""
    dimension = cutting.expert_dimension(shards[0][0])
    sharding = parallel.sharding(*_along_experts(shards[0][0], parallel))

    def join(*parts: jax.Array) -> jax.Array:
        shape = list(parts[0].shape)
        shape[dimension] *= parallel.size(parallel.weight_axes)
        return jax.make_array_from_single_device_arrays(tuple(shape), sharding, list(parts))

    return jax.tree.map(join, *shards)


@functools.partial(jax.jit, static_argnames=("parallel", "cut", "backend"))
def _place_on_mesh(experts: Experts, *, parallel: Parallel, cut: Cut, backend: Backend) -> ShardedExperts:
    """`place` for arrays that are traced, or spread over devices already."""
    divides = cut.num_experts % cut.expert_shards == 0

    def own_shard(part: Experts) -> tuple[Experts, Any]:
        order = None
        if not divides:
            first = mesh.shard_index(parallel.expert_axes) * cut.shard_experts
            part = cutting.take_experts(part, first, cut.shard_experts)
        if cut.tensor_shards > 1:
            index = mesh.shard_index(parallel.tensor_axes)
            part, order, _ = cutting.take_columns(
                part, index * cut.shard_width, index == 0, width=cut.shard_width, block=cut.block
            )
        return part.packed_for(backend), order

    every_layer, spec = updated(experts, layer_index=None), _along_experts(experts, parallel)
    in_specs = specs_of(every_layer, parallel.expert_axes if divides else ())
    run = mesh.on_each_device(parallel.mesh, own_shard, (in_specs,), spec)
    shards, order = mesh.with_auto_axes(
        parallel.mesh, run, mesh.explicit_part(parallel.mesh, spec), every_layer
    )
    return ShardedExperts(updated(shards, layer_index=experts.layer_index), cut, order)


def _splits_in_place(experts: Experts, cut: Cut) -> bool:
    if cut.num_experts % cut.expert_shards:
        return False
    is_opaque = experts.fused or any(isinstance(matrix, Weight) for matrix in experts.matrices.values())
    is_even = cut.shard_width * cut.tensor_shards == cut.intermediate_size
    return cut.tensor_shards == 1 or (is_even and not is_opaque and not has_act_order(experts.parts["down"]))


def for_call(
    backend: Backend,
    experts: Experts | ShardedExperts,
    parallel: Parallel,
    *,
    shared: bool,
    fp8_block: int | None,
) -> ShardedExperts:
    """Experts that nobody placed are read where they are if the mesh divides them, or else placed now."""
    cut = _cut(parallel, experts.num_experts, experts.intermediate_size, fp8_block)
    if isinstance(experts, ShardedExperts):
        _check_fit(experts.cut, cut, shared)
        return experts
    cut = cutting.holding_blocks(cut, experts)
    if _splits_in_place(experts, cut):
        return ShardedExperts(experts, cut, side_by_side=True)
    backend.report("weight_copy", "the weights are cut on every call; call tpu_moe.place() once")
    return _place_on_mesh(experts, parallel=parallel, cut=cut, backend=backend)


def _check_fit(placed: Cut, wanted: Cut, shared: bool) -> None:
    name, option = ("shared", ", shared=True") if shared else ("experts", "")
    if (placed.expert_shards, placed.tensor_shards) != (wanted.expert_shards, wanted.tensor_shards):
        raise ValueError(
            f"{name} is placed in {placed.expert_shards} expert by {placed.tensor_shards} tensor shards, but "
            f"parallel needs {wanted.expert_shards} by {wanted.tensor_shards}; "
            f"use tpu_moe.place({name}, parallel{option})"
        )
    if placed.shard_width % wanted.block:
        raise ValueError(
            f"activation_dtype is fp8, but the tensor shards of {name} are {placed.shard_width} wide, which "
            f"splits the {wanted.block} columns that share a scale; "
            "pass activation_dtype and activation_block to tpu_moe.place too"
        )
