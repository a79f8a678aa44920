"""`ShardedExperts`, and how each device finds its own shard of them."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from tpu_moe import mesh
from tpu_moe.mesh import Axes, Parallel
from tpu_moe.parallel import cutting
from tpu_moe.parallel.cutting import Cut
from tpu_moe.pytree import exportable
from tpu_moe.weights.experts import Experts


@exportable
@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False)
class ShardedExperts:
    """Experts on a mesh, for `fused_moe_gmm(..., parallel=)`. A pytree; `place` makes one.

    A packed weight is opaque but for its expert axis, so the shards follow one another along that axis,
    in the order of `Parallel.weight_axes`. With `side_by_side`, tensor shards lie along I instead.
    """

    shards: Experts
    cut: Cut
    column_order: Array | None = None  # that of `cutting.TensorShard`, which only `unpack` reads
    side_by_side: bool = False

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

    def unpack(self) -> Experts:
        """The `Experts` that were placed, with no packing or padding. They suit any mesh."""
        shards = self.shards.unpack()
        return shards if self.side_by_side else cutting.join((shards, self.column_order), self.cut)

    def specs(self, parallel: Parallel) -> Experts:
        """How `shard_map` splits `shards`."""
        if self.side_by_side:
            return specs_of(self.shards, parallel.expert_axes, parallel.tensor_axes)
        return specs_of(self.shards, parallel.weight_axes)

    def own_shard(self, parallel: Parallel, part: Experts) -> Experts:
        """Inside `shard_map`: what this device computes with, given its `part` of `shards`."""
        if self.cut.tensor_shards == 1:
            return part
        index = mesh.shard_index(parallel.tensor_axes)
        if self.side_by_side:
            return part.with_parts(down_bias=cutting.bias_once(part.parts["down_bias"], index == 0))
        size, width = self.cut.intermediate_size, self.cut.shard_width
        real_rows = None if size == width * self.cut.tensor_shards else size - index * width
        return cutting.freeze_padding(part, real_rows, index == 0)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return (self.shards, self.column_order), (self.cut, self.side_by_side)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        """The name has the grid, as two meshes' tensor shards may have the same shapes in another order."""
        children, structure = self.tree_flatten()
        grid = f"_{self.cut.expert_shards}x{self.cut.tensor_shards}" if self.cut.tensor_shards > 1 else ""
        keys = map(jax.tree_util.GetAttrKey, (f"shards_v2{grid}", "column_order"))
        return list(zip(keys, children, strict=True)), structure

    @classmethod
    def tree_unflatten(cls, structure: tuple[Any, ...], children: Any) -> "ShardedExperts":
        return cls(children[0], structure[0], children[1], structure[1])


def specs_of(experts: Experts, along_experts: Axes, along_columns: Axes = ()) -> Experts:
    """A `PartitionSpec` for each array. Only plain layouts can be split `along_columns`."""
    dimension = cutting.expert_dimension(experts)

    def spec(path: tuple[Any, ...], array: Any) -> P:
        part, field = path[0].name, path[-1].name
        if part == "layer_index":
            return P()
        entries: list[Axes] = [()] * dimension + [along_experts] + [()] * (array.ndim - dimension - 1)
        side = None if field in ("group_index", "global_scale") else cutting.side_of(part)
        # A scale that spans all of I goes whole to every tensor shard.
        if along_columns and side is not None and array.shape[side] > 1:
            entries[side] = along_columns
        return P(*entries)

    return jax.tree_util.tree_map_with_path(spec, experts)
