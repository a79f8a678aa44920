"""Puts `Experts` on a mesh, so that each device holds its shard as its kernels read it."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from tpu_moe import backends, checks
from tpu_moe.experts import Experts
from tpu_moe.parallel import cutting, mesh
from tpu_moe.parallel.mesh import Axes, Parallel
from tpu_moe.pytree import updated
from tpu_moe_kernels.backend import Backend
from tpu_moe_kernels.operands import ROW_SCALE_WIDTH, Weight, static
from tpu_moe_kernels.xla import FP8


@dataclass(frozen=True, kw_only=True)
class Cut:
    """How experts are divided. Shards are equal, so the last ones may hold padding."""

    num_experts: int
    intermediate_size: int
    expert_shards: int
    tensor_shards: int
    block: int = 1  # tensor shards are a multiple of this wide

    @property
    def shard_experts(self) -> int:
        return -(-self.num_experts // self.expert_shards)

    @property
    def shard_width(self) -> int:
        if self.tensor_shards == 1:
            return self.intermediate_size
        return -(-self.intermediate_size // (self.tensor_shards * self.block)) * self.block


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ShardedExperts:
    """Experts on a mesh, for `fused_moe_gmm(..., parallel=)`. A pytree; `place` makes one.

    A packed weight is opaque but for its expert axis, so the shards follow one another along that axis,
    in the order of `Parallel.weight_axes`. With `side_by_side`, tensor shards lie along I instead.
    """

    shards: Experts
    cut: Cut = static()
    side_by_side: bool = static(default=False)

    @property
    def num_experts(self) -> int:
        return self.cut.num_experts

    @property
    def intermediate_size(self) -> int:
        return self.cut.intermediate_size

    @property
    def hidden_size(self) -> int:
        return self.shards.hidden_size

    @property
    def num_layers(self) -> int | None:
        return self.shards.num_layers

    @property
    def dtype(self) -> Any:
        return self.shards.dtype

    @property
    def nbytes(self) -> int:
        """The size of all the shards, with their padding."""
        return self.shards.nbytes

    def astype(self, dtype: DTypeLike) -> "ShardedExperts":
        """With the float weights in `dtype`, as `Experts.astype`."""
        return dataclasses.replace(self, shards=self.shards.astype(dtype))

    def layer(self, index: ArrayLike) -> "ShardedExperts":
        """One layer of a stack, as `Experts.layer`."""
        return dataclasses.replace(self, shards=self.shards.layer(index))


def place(
    experts: Experts,
    parallel: Parallel,
    *,
    shared: bool = False,
    activation_dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> ShardedExperts:
    """Cuts, pads and packs `experts` once, and sends each device its shard.

    Args:
        experts: On one device or on the mesh. For `ShapeDtypeStruct`s, the result holds those too.
        shared: Whether they are for `shared=`. Shared experts are split over the tensor axis alone.
        activation_dtype: That of the calls to come. In fp8, tensor shards are whole blocks of 128 columns.
        backend: The back end to pack for. None takes the mesh's own.
    """
    checks.instance("experts", experts, Experts, "pass tpu_moe.Experts(gate, up, down)")
    parallel = _for_shared(parallel) if shared else mesh.checked(parallel)
    leaves = jax.tree.leaves(experts)
    if isinstance(parallel.mesh, Mesh) and all(map(_is_on_one_device, leaves)):
        placed = place_from(
            lambda ids, _: cutting.take_experts(updated(experts, layer_index=None), ids.start, _length(ids)),
            parallel,
            num_experts=experts.num_experts,
            intermediate_size=experts.intermediate_size,
            column_block=None,
            activation_dtype=activation_dtype,
            backend=backend,
        )
        return placed if experts.layer_index is None else placed.layer(int(experts.layer_index))

    cut = _cut(parallel, experts.num_experts, experts.intermediate_size, activation_dtype)
    chosen = _packing_backend(backend, experts, parallel)
    run = functools.partial(
        _place_on_mesh, parallel=parallel, cut=_holding_blocks(cut, experts), backend=chosen
    )
    if not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        return run(experts)
    placed = jax.eval_shape(run, experts)
    shards = jax.tree.map(
        lambda a, spec: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=parallel.sharding(*spec)),
        placed.shards,
        _specs(placed.shards, parallel.weight_axes),
    )
    return dataclasses.replace(placed, shards=shards)


def place_from(
    read: Callable[[slice, slice], Experts],
    parallel: Parallel,
    *,
    num_experts: int,
    intermediate_size: int,
    column_block: int | None,
    shared: bool = False,
    activation_dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> ShardedExperts:
    """As `place`, for weights that are read a shard at a time. Each process reads only its own shards.

    Args:
        read: `read(experts, columns)` gives those experts, with those columns of gate and up, those rows
            of down and all of down's bias. A `Quantized` has the `block_shape` of the whole weight.
        column_block: `columns` starts at a multiple of this, which must hold whole scale blocks.
            With None, as act-order needs, `columns` is always all of them.
    """
    parallel = _for_shared(parallel) if shared else mesh.checked(parallel)
    checks.instance("parallel.mesh", parallel.mesh, Mesh, "pass a Mesh, whose devices can hold the shards")
    num_experts = checks.count("num_experts", num_experts)
    size = checks.count("intermediate_size", intermediate_size)
    block = 1 if column_block is None else checks.count("column_block", column_block)
    cut = _cut(parallel, num_experts, size, activation_dtype, block)

    @functools.lru_cache(maxsize=1)
    def read_once(first: int, end: int, first_column: int, end_column: int) -> Experts:
        return _checked_piece(read, slice(first, end), slice(first_column, end_column), size)

    held: dict[jax.Device, Experts] = {}
    with jax.set_mesh(None):  # under a mesh, each piece would be worked on by every device
        for (expert_shard, tensor_shard), devices in sorted(_own_shards(parallel).items()):
            ids = _run_within(expert_shard * cut.shard_experts, cut.shard_experts, num_experts, 1)
            columns = 0, size
            if column_block is not None:
                columns = _run_within(tensor_shard * cut.shard_width, cut.shard_width, size, cut.block)
            piece = read_once(*ids, *columns)
            if column_block is None:
                cut = _holding_blocks(cut, piece)
            shard = _shard_of_piece(piece, cut, tensor_shard, columns[0])
            shard = shard.packed_for(_packing_backend(backend, shard, parallel))
            held |= {device: jax.device_put(shard, device) for device in devices}
    return ShardedExperts(_join(list(held.values()), parallel), cut)


def _for_shared(parallel: Parallel) -> Parallel:
    return dataclasses.replace(mesh.checked(parallel), expert_axis=None)


def _length(run: slice) -> int:
    return run.stop - run.start


def _is_on_one_device(leaf: Any) -> bool:
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return isinstance(leaf, np.ndarray) or (is_concrete and len(leaf.sharding.device_set) == 1)


def _cut(
    parallel: Parallel, num_experts: int, size: int, activation_dtype: DTypeLike | None, block: int = 1
) -> Cut:
    if activation_dtype is not None:
        checks.dtype_in("activation_dtype", activation_dtype, [FP8])
        block = math.lcm(block, ROW_SCALE_WIDTH)
    return Cut(
        num_experts=num_experts,
        intermediate_size=size,
        expert_shards=parallel.size(parallel.expert_axes),
        tensor_shards=parallel.size(parallel.tensor_axes),
        block=block if parallel.tensor_axes else 1,
    )


def _holding_blocks(cut: Cut, experts: Experts) -> Cut:
    if cut.tensor_shards == 1:
        return cut
    return dataclasses.replace(cut, block=math.lcm(cut.block, cutting.scale_block(experts)))


def _packing_backend(name: str | None, experts: Experts, parallel: Parallel) -> Backend:
    dtype = jnp.bfloat16 if experts.dtype is None else experts.dtype
    return backends.choose(name, ("gmm",), dtype, mesh.array_on(parallel)).backend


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
    if piece.output.has_act_order and _length(columns) < size:
        raise ValueError(
            "read gave act-order rows of down, which cannot be read in runs; pass column_block=None"
        )
    return piece


def _shard_of_piece(piece: Experts, cut: Cut, tensor_shard: int, first_column_of_piece: int) -> Experts:
    if piece.num_experts < cut.shard_experts:
        piece = cutting.take_experts(piece, 0, cut.shard_experts)
    if cut.tensor_shards == 1:
        return piece
    first = tensor_shard * cut.shard_width - first_column_of_piece
    shard, is_exact = cutting.take_columns(
        piece, first, tensor_shard == 0, width=cut.shard_width, block=cut.block
    )
    if not is_exact:
        raise ValueError(
            f"tensor_axis has {cut.tensor_shards} shards, so down's {cut.intermediate_size} rows need zero "
            "padding, but its zero_point lies outside the range of its values; widen the values' dtype"
        )
    return shard


def _join(shards: list[Experts], parallel: Parallel) -> Experts:
    """Global arrays from this process's shards, each of which is on its device."""
    dimension = cutting.expert_dimension(shards[0])
    sharding = parallel.sharding(*[None] * dimension, parallel.weight_axes)

    def join(*parts: jax.Array) -> jax.Array:
        shape = list(parts[0].shape)
        shape[dimension] *= parallel.size(parallel.weight_axes)
        return jax.make_array_from_single_device_arrays(tuple(shape), sharding, list(parts))

    return jax.tree.map(join, *shards)


@functools.partial(jax.jit, static_argnames=("parallel", "cut", "backend"))
def _place_on_mesh(experts: Experts, *, parallel: Parallel, cut: Cut, backend: Backend) -> ShardedExperts:
    """`place` for arrays that are traced, or spread over devices already."""
    specs, own_shard = _cut_on_devices(experts, parallel, cut)
    spec = P(*[None] * cutting.expert_dimension(experts), parallel.weight_axes)
    run = mesh.on_each_device(
        parallel, lambda part: own_shard(part).packed_for(backend), (updated(specs, layer_index=None),), spec
    )
    shards = mesh.with_auto_axes(
        parallel, run, mesh.explicit_part(parallel, spec), updated(experts, layer_index=None)
    )
    return ShardedExperts(updated(shards, layer_index=experts.layer_index), cut)


def _specs(experts: Experts, along_experts: Axes, along_columns: Axes = ()) -> Experts:
    """A `PartitionSpec` for each array. Only plain layouts can be split `along_columns`."""
    dimension = cutting.expert_dimension(experts)

    def spec(path: tuple[Any, ...], array: Any) -> P:
        part, field = path[0].name, path[-1].name
        if part == "layer_index":
            return P()
        entries: list[Axes] = [()] * dimension + [along_experts] + [()] * (array.ndim - dimension - 1)
        side = cutting.ROWS if part == "output" else cutting.COLUMNS
        runs_along_columns = field in ("matrix", "values", "scale", "zero_point") or (part, field) == (
            "inputs",
            "bias",
        )
        if along_columns and runs_along_columns and array.shape[side] > 1:
            entries[side] = along_columns
        return P(*entries)

    return jax.tree_util.tree_map_with_path(spec, experts)


def _cut_on_devices(experts: Experts, parallel: Parallel, cut: Cut) -> tuple[Experts, Callable[..., Experts]]:
    divides = cut.num_experts % cut.expert_shards == 0

    def own_shard(part: Experts) -> Experts:
        if not divides:
            first = mesh.shard_index(parallel.expert_axes) * cut.shard_experts
            part = cutting.take_experts(part, first, cut.shard_experts)
        if cut.tensor_shards == 1:
            return part
        index = mesh.shard_index(parallel.tensor_axes)
        return cutting.take_columns(
            part, index * cut.shard_width, index == 0, width=cut.shard_width, block=cut.block
        )[0]

    return _specs(experts, parallel.expert_axes if divides else ()), own_shard


def _splits_in_place(experts: Experts, cut: Cut) -> bool:
    if cut.num_experts % cut.expert_shards:
        return False
    is_opaque = experts.fused or any(isinstance(p.matrix, Weight) for p in experts.projections)
    is_even = cut.shard_width * cut.tensor_shards == cut.intermediate_size
    return cut.tensor_shards == 1 or (is_even and not is_opaque and not experts.output.has_act_order)


@dataclass(frozen=True)
class Access:
    """How a call reaches each device's shard: `own_shard(what shard_map makes of arrays and specs)`."""

    arrays: Experts
    specs: Experts
    own_shard: Callable[[Experts], Experts]
    cut: Cut


def access(
    backend: Backend,
    experts: Experts | ShardedExperts,
    parallel: Parallel,
    *,
    shared: bool,
    fp8_activations: bool,
) -> Access:
    """Experts that nobody placed are read in place if the mesh divides them, or else cut in the call."""
    parallel = _for_shared(parallel) if shared else parallel
    cut = _cut(parallel, experts.num_experts, experts.intermediate_size, FP8 if fp8_activations else None)
    if isinstance(experts, Experts):
        cut = _holding_blocks(cut, experts)
        if not _splits_in_place(experts, cut):
            backend.report("weight_copy", "the weights are cut on every call; call tpu_moe.place() once")
            return Access(experts, *_cut_on_devices(experts, parallel, cut), cut)
        experts = ShardedExperts(experts, cut, side_by_side=True)

    _check_fit(experts.cut, cut, shared)
    if not experts.side_by_side:
        placed = experts.cut

        def with_frozen_padding(part: Experts) -> Experts:
            if placed.tensor_shards == 1:
                return part
            index = mesh.shard_index(parallel.tensor_axes)
            size, width = placed.intermediate_size, placed.shard_width
            real_rows = None if size == width * placed.tensor_shards else size - index * width
            return cutting.freeze_padding(part, real_rows, index == 0)

        return Access(
            experts.shards, _specs(experts.shards, parallel.weight_axes), with_frozen_padding, placed
        )

    def own_shard(part: Experts) -> Experts:
        if not parallel.tensor_axes:
            return part
        bias = cutting.bias_once(part.output.bias, mesh.shard_index(parallel.tensor_axes) == 0)
        return updated(part, output=dataclasses.replace(part.output, bias=bias))

    specs = _specs(experts.shards, parallel.expert_axes, parallel.tensor_axes)
    return Access(experts.shards, specs, own_shard, experts.cut)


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
            f"splits the {ROW_SCALE_WIDTH} columns that share a scale; "
            "pass activation_dtype to tpu_moe.place too"
        )
