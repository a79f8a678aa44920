"""How each weight format gets from GMEM into a stage, and from there to wgmma's 64-row operand.

Float and fp8 slabs go to wgmma straight from SMEM. For 16-bit activations, quantised slabs are
decoded in registers, 64 by 64 at a time. `packing.py` describes the arrays.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.hopper import async_gather, lanes, packing, smem
from tpu_moe_kernels.hopper.gmm import decoders
from tpu_moe_kernels.hopper.gmm.schedule import Tile
from tpu_moe_kernels.hopper.gmm.tiles import Tiles
from tpu_moe_kernels.hopper.lanes import Ref
from tpu_moe_kernels.hopper.packing import SLAB, SLICE
from tpu_moe_kernels.operands import Weight

EACH_COLUMN = plgpu.Layout.WGMMA.reduce(1)
"""One value for each of a slab's columns, which are the rows of its accumulator."""


def as_operand(weight: Weight) -> Weight:
    """Merges the expert axis with the next, as TMA takes five axes at most and tiling adds two."""

    def merged(x: Array | None) -> Array | None:
        return None if x is None else x.reshape(-1, *x.shape[2:])

    first_expert = None if weight.first_expert is None else weight.first_expert.reshape(1)
    if weight.scale is None:
        return dataclasses.replace(weight, first_expert=first_expert)
    scale = weight.scale
    if scale.dtype == jnp.float8_e8m0fnu:
        scale = lax.bitcast_convert_type(scale, jnp.uint8)
    return dataclasses.replace(
        weight,
        values=weight.values.reshape(-1, *weight.values.shape[2:]),
        scale=merged(scale),
        zero_point=merged(weight.zero_point),
        first_expert=first_expert,
    )


def stage_types(weight: Weight, tiles: Tiles) -> dict[str, Any]:
    """The SMEM that holds `tiles.stages` steps of this weight."""
    values = weight.values
    if weight.scale is None:
        shape = (tiles.stages, tiles.depth, tiles.columns)
        return dict(values=plgpu.SMEM(shape, values.dtype, transforms=async_gather.swizzled(values.dtype)))

    slices = tiles.depth // SLICE
    transforms = () if values.dtype == jnp.uint32 else async_gather.swizzled(values.dtype)
    shape = (tiles.stages, slices, tiles.columns // SLAB * _rows_per_slab(weight), 128)
    types = dict(values=plgpu.SMEM(shape, values.dtype, transforms=transforms))
    if packing.scale_kind(weight) == "slab":
        types["slab_scale"] = plgpu.SMEM((tiles.stages, slices, tiles.columns // SLAB), jnp.float32)
    for name, array in _group_arrays(weight).items():
        # TMA writes at multiples of 128 bytes.
        shape = (tiles.stages, tiles.depth // packing.group_rows(weight), max(tiles.columns, 128))
        types[name] = plgpu.SMEM(shape, array.dtype)
    return types


def tma_copies(weight: Weight) -> int:
    return 1 + len(_group_arrays(weight))


def _group_arrays(weight: Weight) -> dict[str, Any]:
    """The arrays that have a value for each column and group of rows."""
    arrays = dict(scale=weight.scale if packing.scale_kind(weight) == "group" else None, zero_point=weight.zero_point)
    return {name: array for name, array in arrays.items() if array is not None}


def _rows_per_slab(weight: Weight) -> int:
    return 8 if weight.values.dtype == jnp.uint32 else SLAB


@dataclass(frozen=True)
class WeightReader:
    weight: Weight  # of GMEM refs
    stages: dict[str, Ref]
    tiles: Tiles
    first_expert: Array | int

    @property
    def decodes(self) -> bool:
        return self.weight.scale is not None

    def start_copy(self, tile: Tile, step: Array, slot: Array, barrier: Ref) -> None:
        """Run by the producer."""
        weight, tiles = self.weight, self.tiles
        expert = self.first_expert + tile.group
        column = weight.first_column + tile.first_column

        def copy(source: Ref, name: str) -> None:
            plgpu.copy_gmem_to_smem(source, self.stages[name].at[slot], barrier)

        if not self.decodes:
            columns = pl.ds(pl.multiple_of(column, SLAB), tiles.columns)
            copy(weight.values.at[expert, pl.ds(step * tiles.depth, tiles.depth), columns], "values")
            return

        slices = tiles.depth // SLICE
        first_slice = expert * pl.cdiv(weight.depth, SLICE) + step * slices
        slab, slab_rows = column >> 6, _rows_per_slab(weight)
        rows = pl.ds(slab * slab_rows, tiles.columns // SLAB * slab_rows)
        copy(weight.values.at[pl.ds(first_slice, slices), rows], "values")
        for name, source in _group_arrays(weight).items():
            _, groups, columns = self.stages[name].shape
            copy(source.at[pl.ds(first_slice * (groups // slices), groups), pl.ds(column, columns)], name)
        if "slab_scale" in self.stages:
            slabs = weight.values.shape[1] // slab_rows
            wanted = slab + lanes.thread_index()
            is_read = wanted < jnp.minimum(slab + tiles.columns // SLAB, slabs)
            sources = jnp.where(is_read, expert * slabs + wanted, -1)
            async_gather.start_scales(weight.scale, sources, step * slices, self.stages["slab_scale"], slot)

    def operand(self, slot: Array, slab: Array, part: int, dtype: Any) -> Any:
        """Rows `64 * part` onwards of a slab, transposed: `[64, 64]` of `dtype`, in SMEM or registers."""
        values = self.stages["values"]
        if not self.decodes:
            return values.at[slot, pl.ds(part * 64, 64), pl.ds(slab * SLAB, SLAB)].transpose((1, 0))

        slice_, half = divmod(part, 2)
        code_dtype = packing.code_dtype(self.weight)
        if values.dtype == jnp.uint32:
            words = smem.read(values, (slot, slice_, pl.ds(slab * 8 + half * 4, 4), pl.ds(0, 128)), decoders.WORDS)
            decoded, offset = decoders.nibbles(words, code_dtype, dtype)
        else:
            decoded, offset = decoders.bytes_(self.fp8_operand(slot, slab, slice_), half, dtype), 0
        offset += packing.code_offset(code_dtype)
        if "zero_point" in self.stages:
            decoded -= self._by_group("zero_point", slot, slab, part, dtype, offset)
        elif offset:
            decoded -= jnp.asarray(offset, dtype)
        return self._scaled(decoded, slot, slab, part)

    def fp8_operand(self, slot: Array, slab: Array, slice_: int) -> Ref:
        """One slice of a slab of 8-bit codes, transposed and not scaled: `[64, 128]` in SMEM."""
        return self.stages["values"].at[slot, slice_, pl.ds(slab * SLAB, SLAB)]

    def slab_scale(self, slot: Array, slab: Array, slice_: int) -> Array | None:
        return self.stages["slab_scale"][slot, slice_, slab] if "slab_scale" in self.stages else None

    def _scaled(self, decoded: Array, slot: Array, slab: Array, part: int) -> Array:
        if packing.scale_kind(self.weight) == "channel":
            return decoded
        assert self.weight.scale is not None
        # A scale may be too small for float16, though its products are not.
        fits = decoded.dtype in (jnp.bfloat16, self.weight.scale.dtype)
        dtype = decoded.dtype if fits else jnp.float32
        scale = self.slab_scale(slot, slab, part // 2)
        scale = self._by_group("scale", slot, slab, part, dtype) if scale is None else scale.astype(dtype)
        return (decoded.astype(dtype) * scale).astype(decoded.dtype)

    def _by_group(self, name: str, slot: Array, slab: Array, part: int, dtype: Any, offset: int = 0) -> Array:
        """The scale or zero point of each element of an operand."""
        rows = packing.group_rows(self.weight)
        pieces = []
        for row in range(part * 64, (part + 1) * 64, rows):
            values = smem.read(self.stages[name], (slot, row // rows, pl.ds(slab * SLAB, SLAB)), EACH_COLUMN)
            values = decoders.scale(values, dtype) if name == "scale" else decoders.integer(values, offset, dtype)
            pieces.append(lax.broadcast_in_dim(values, (SLAB, min(rows, 64)), (0,)))
        return jnp.concatenate(pieces, axis=1)

    def finisher(self, tile: Tile, slab: Array) -> Callable[[Array], Array]:
        """What applies, to part of a slab's accumulator, the bias and the scales that span the depth."""
        weight = self.weight
        expert = self.first_expert + tile.group

        def by_column(source: Ref) -> Array:
            columns = weight.first_column + tile.first_column + slab * SLAB + lanes.iota((SLAB,), 0, EACH_COLUMN)
            return lanes.load(source, (expert, columns), EACH_COLUMN).astype(jnp.float32)

        scale = by_column(weight.scale) if packing.scale_kind(weight) == "channel" else None
        if weight.global_scale is not None:
            scale = weight.global_scale[expert] * (1.0 if scale is None else scale)
        bias = None if weight.bias is None else by_column(weight.bias)

        def finish(product: Array) -> Array:
            for operation, values in (jnp.multiply, scale), (jnp.add, bias):
                if values is not None:
                    product = operation(product, lax.broadcast_in_dim(values, product.shape, range(values.ndim)))
            return product

        return finish


def smem_bytes(types: Any) -> int:
    """Each SMEM allocation starts at a multiple of 1024 bytes."""
    buffers = [t for t in jax.tree.leaves(types) if not isinstance(t, plgpu.Barrier)]
    return sum(packing.round_up(t.inner_aval.size * t.dtype.itemsize, 1024) for t in buffers)
