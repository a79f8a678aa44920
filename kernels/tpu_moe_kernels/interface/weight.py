"""`Weight`, the one form in which matrices reach a back end, and `Layout`, how its arrays are arranged."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from tpu_moe_kernels.interface.formats import FLOAT, BlockShape, Format, balance, spread


@dataclass(frozen=True)
class Layout(ABC):
    """An arrangement of a weight's arrays. Packing is plain JAX, so it runs on any device.

    Users checkpoint packed weights. Any change to what `pack` writes needs a new `version`, which is part
    of every leaf's name, and a migration.
    """

    name: ClassVar[str]
    version: ClassVar[int]

    @abstractmethod
    def pack(self, weight: "Weight") -> "Weight":
        """A plain weight that spans its arrays, in this layout."""

    @abstractmethod
    def unpack(self, weight: "Weight") -> "Weight":
        """The exact inverse of `pack`."""

    def matrix_axes(self, format: Format) -> int:
        """How many axes one matrix's values have."""
        return 2

    def block_shape(self, format: Format) -> BlockShape:
        """The blocks that the stored scales cover, which may be parts of the format's own."""
        return format.block_shape


@dataclass(frozen=True)
class PlainLayout(Layout):
    """The arrays as users give them."""

    name = "plain"
    version = 2

    def pack(self, weight: "Weight") -> "Weight":
        return weight

    def unpack(self, weight: "Weight") -> "Weight":
        return weight


PLAIN = PlainLayout()


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, kw_only=True)
class Weight:
    """A `[depth, width]` matrix for each group of rows, read in place from arrays that may hold more.

        matrix(g) = decoded[first_expert + g, :, first_column : first_column + width]

    `first_expert` picks one layer of a stack, and `first_column` one half of a fused gate and up. The shapes
    below are the plain layout's; other layouts keep only the leading axis. uint4 is held as int4's bits.
    """

    values: Array  # [G, depth, N]: floats, or the format's codes
    scale: Array | None = None  # [G, ceil(depth / block rows), ceil(N / block columns)]
    zero_point: Array | None = None  # integers, of scale's shape
    global_scale: Array | None = None  # float32 [G]
    extreme_scales: Array | None = None  # int32 [G]: flags with which a layout marks matrices for its decoder
    row_order: Array | None = None  # [G, depth]: row i meets the input's column row_order[g, i]

    # Only in a call, never stored.
    bias: Array | None = None  # [G, N]
    output_scale: Array | None = None  # float32 [G, the product's columns]; only for float values
    first_expert: Array | None = None  # int32 scalar; None is 0

    depth: int
    width: int
    first_column: int = 0
    format: Format = FLOAT
    layout: Layout = PLAIN

    @property
    def leading(self) -> tuple[int, ...]:
        """`(G,)`. A stored stack of layers has `(layers, E)`."""
        return self.values.shape[: -self.layout.matrix_axes(self.format)]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.leading, self.depth, self.width)

    @property
    def block_shape(self) -> BlockShape:
        return self.layout.block_shape(self.format)

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.width)

    def replace(self, **changes: Any) -> "Weight":
        return dataclasses.replace(self, **changes)

    def decoded(self, axis: int) -> tuple[Array, Array | None]:
        """A plain weight's matrices, and a factor that multiplies them, which is None for floats.

        Quantised ones come in float32. The factor is constant along `axis`, -2 or -1; see `balance`.
        """
        if self.scale is None:
            return self.values[..., self.columns], None
        scale, factor = balance(self.scale.astype(jnp.float32), axis)
        if self.global_scale is not None:
            global_scale, global_factor = balance(self.global_scale[..., None, None], axis)
            scale, factor = scale * global_scale, factor * global_factor
        matrices = self.format.decode(self.values, scale, self.zero_point)[..., self.columns]
        factor = spread(factor, self.block_shape, self.values.shape)
        return matrices, factor if factor.shape[-1] == 1 else factor[..., self.columns]

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(self, name) for name in _ARRAYS], tuple(getattr(self, name) for name in _STATIC)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        """Such as `hopper_v2_int4_values`, so that a checkpoint cannot be restored as another layout."""
        arrays, structure = self.tree_flatten()
        codes = jnp.dtype(self.format.codes).name if self.format.is_quantized else "float"
        prefix = f"{self.layout.name}_v{self.layout.version}_{codes}"
        keys = [jax.tree_util.GetAttrKey(f"{prefix}_{name}") for name in _ARRAYS]
        return list(zip(keys, arrays, strict=True)), structure

    @classmethod
    def tree_unflatten(cls, structure: tuple[Any, ...], arrays: Any) -> "Weight":
        return cls(**dict(zip((*_ARRAYS, *_STATIC), (*arrays, *structure), strict=True)))


_STATIC = ("depth", "width", "first_column", "format", "layout")
_ARRAYS = tuple(field.name for field in dataclasses.fields(Weight) if field.name not in _STATIC)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transposed:
    """Weights of one shape as the backward pass reads them. Their biases are left out.

        lhs @ matrix(g) = sum over i of lhs[:, i * w : (i + 1) * w] @ parts[i].matrix(g).T

    w is the width of a part. Only a single part may have an `output_scale`.
    """

    parts: tuple[Weight, ...]

    @property
    def depth(self) -> int:
        return len(self.parts) * self.parts[0].width

    @property
    def width(self) -> int:
        return self.parts[0].depth


Weights = tuple[Weight, ...] | tuple[Transposed]
"""What one matmul multiplies its rows by."""


def alone(weight: Weight | Transposed) -> Weights:
    return (weight,)  # type: ignore[return-value]
