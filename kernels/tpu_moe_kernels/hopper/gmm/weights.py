"""How each weight format gets from GMEM into a stage, and from there to wgmma's 64-row operand.

Float and fp8 slabs go to wgmma straight from SMEM. For 16-bit activations, quantised slabs are
decoded in registers, 64 by 64 at a time. `packing.py` describes the arrays.
"""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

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
from tpu_moe_kernels.hopper.ptx import Layout
from tpu_moe_kernels.operands import Transposed, Weight

Loader = Callable[[Array, Array, Ref], None]  # of a step, its slot and its barrier
PART = 64  # the depth of one operand
EACH_COLUMN = plgpu.Layout.WGMMA.reduce(1)
"""One value for each of a slab's columns, which are the rows of its accumulator."""


def as_operand(weight: Any) -> Any:
    """A packed weight with its arrays in the shapes that the kernel indexes."""
    if isinstance(weight, Transposed):
        return Transposed(tuple(map(as_operand, weight.parts)))
    values, scale = weight.values, weight.scale
    if values.dtype.itemsize == 1:  # TMA takes five axes, and tiling adds two
        values = lax.collapse(values, 0, 2)
    if packing.scale_kind(weight) in ("slab", "channel"):
        scale = lax.collapse(scale, 0, 2)
    elif scale is not None and scale.dtype == jnp.float8_e8m0fnu:
        scale = lax.bitcast_convert_type(scale, jnp.uint8)
    first_expert = None if weight.first_expert is None else weight.first_expert.reshape(1)
    return dataclasses.replace(weight, values=values, scale=scale, first_expert=first_expert)


def reader_for(weight: Weight | Transposed, tiles: Tiles, dtype: Any, stages: Any = None) -> "Reader":
    if isinstance(weight, Transposed):
        return TransposedReader(weight, tiles, dtype, stages)
    return (FloatReader if weight.scale is None else QuantizedReader)(weight, tiles, dtype, stages)


def _expert(weight: Weight, tile: Tile) -> Array:
    return tile.group if weight.first_expert is None else weight.first_expert[0] + tile.group


def _swizzled_stages(shape: tuple[int, ...], dtype: Any) -> Any:
    return plgpu.SMEM(shape, dtype, transforms=async_gather.swizzled(dtype))


@dataclass
class Reader(ABC):
    weight: Any  # inside the kernel, of GMEM refs
    tiles: Tiles
    dtype: Any  # of the rows
    stages: dict[str, Ref]
    decodes: ClassVar[bool] = False

    @abstractmethod
    def stage_types(self) -> dict[str, Any]:
        """The SMEM that holds `tiles.stages` steps of this weight."""

    @abstractmethod
    def loader(self, tile: Tile) -> Loader:
        """What starts the copies of one step of a tile."""

    @abstractmethod
    def operand(self, slot: Array, slab: Array, slice_: Array | int, half: int) -> Any:
        """Part `2 * slice_ + half` of a slab, transposed: `[64, 64]`, in SMEM or registers."""

    @property
    def tma_copies(self) -> int:
        return 1

    def _copy(self, window: Ref, name: str, slot: Array, barrier: Ref) -> None:
        plgpu.copy_gmem_to_smem(window, self.stages[name].at[slot], barrier)

    def column_terms(
        self, tile: Tile, slab: Array | int, layout: Layout
    ) -> tuple[Array | None, Array | None]:
        """A slab's scale that spans the whole depth, and its bias."""
        weight, expert = self.weight, _expert(self.weight, tile)

        def by_column(source: Ref) -> Array:
            columns = weight.first_column + tile.first_column + slab * SLAB + lanes.iota((SLAB,), 0, layout)
            return lanes.load(source, (expert, columns), layout).astype(jnp.float32)

        scale = by_column(weight.scale) if packing.scale_kind(weight) == "channel" else None
        if weight.global_scale is not None:
            scale = weight.global_scale[expert] * (1.0 if scale is None else scale)
        return scale, None if weight.bias is None else by_column(weight.bias)


class FloatReader(Reader):
    def stage_types(self) -> dict[str, Any]:
        shape = self.tiles.stages, self.tiles.depth, self.tiles.columns
        return {"values": _swizzled_stages(shape, self.weight.values.dtype)}

    def loader(self, tile: Tile) -> Loader:
        expert, depth = _expert(self.weight, tile), self.tiles.depth
        columns = pl.ds(
            pl.multiple_of(self.weight.first_column + tile.first_column, SLAB), self.tiles.columns
        )

        def load(step: Array, slot: Array, barrier: Ref) -> None:
            self._copy(
                self.weight.values.at[expert, pl.ds(step * depth, depth), columns], "values", slot, barrier
            )

        return load

    def operand(self, slot: Array, slab: Array, slice_: Array | int, half: int) -> Any:
        rows = pl.ds((2 * slice_ + half) * PART, PART)
        return self.stages["values"].at[slot, rows, pl.ds(slab * SLAB, SLAB)].transpose((1, 0))


class TransposedReader(Reader):
    """The steps go through one part's columns and then the next's. A step never spans two parts."""

    def stage_types(self) -> dict[str, Any]:
        shape = self.tiles.stages, self.tiles.columns, self.tiles.depth
        return {"values": _swizzled_stages(shape, self.weight.parts[0].values.dtype)}

    def loader(self, tile: Tile) -> Loader:
        parts, depth = self.weight.parts, self.tiles.depth
        experts, steps = [_expert(part, tile) for part in parts], jnp.int32(parts[0].width // depth)
        rows = pl.ds(pl.multiple_of(tile.first_column, SLAB), self.tiles.columns)

        def load(step: Array, slot: Array, barrier: Ref) -> None:
            def from_part(i: int) -> None:
                columns = pl.ds(parts[i].first_column + lax.rem(step, steps) * depth, depth)
                self._copy(parts[i].values.at[experts[i], rows, columns], "values", slot, barrier)

            lax.switch(lax.div(step, steps), [functools.partial(from_part, i) for i in range(len(parts))])

        return load

    def operand(self, slot: Array, slab: Array, slice_: Array | int, half: int) -> Any:
        return self.stages["values"].at[
            slot, pl.ds(slab * SLAB, SLAB), pl.ds((2 * slice_ + half) * PART, PART)
        ]

    def column_terms(self, tile: Tile, slab: Array | int, layout: Layout) -> tuple[None, None]:
        return None, None


class QuantizedReader(Reader):
    decodes = True

    def __init__(self, *fields: Any) -> None:
        super().__init__(*fields)
        # Made here, outside the kernel's loops, so that its constants are traced only once.
        self._scaling_decoder = None
        if (
            self.stages is not None
            and self._has_nibbles
            and self.dtype == jnp.bfloat16
            and list(self._group_arrays) == ["scale"]
            and decoders.holds_scales(self.dtype, self.weight.scale.dtype)
        ):
            self._scaling_decoder = decoders.scaling_decoder(packing.code_dtype(self.weight))

    @property
    def _slices(self) -> int:
        return self.tiles.depth // SLICE

    @property
    def _has_nibbles(self) -> bool:
        return self.weight.values.dtype == jnp.uint32

    @property
    def _rows_per_slab(self) -> int:
        return 8 if self._has_nibbles else SLAB

    @property
    def _group_arrays(self) -> dict[str, Any]:
        """The arrays that have a value for each column and group of rows."""
        scale = self.weight.scale if packing.scale_kind(self.weight) == "group" else None
        arrays = {"scale": scale, "zero_point": self.weight.zero_point}
        return {name: array for name, array in arrays.items() if array is not None}

    @property
    def tma_copies(self) -> int:
        return 1 + len(self._group_arrays)

    def stage_types(self) -> dict[str, Any]:
        tiles, slabs = self.tiles, self.tiles.columns // SLAB
        shape = tiles.stages, self._slices, slabs * self._rows_per_slab, 128
        types = {
            "values": (plgpu.SMEM if self._has_nibbles else _swizzled_stages)(shape, self.weight.values.dtype)
        }
        if packing.scale_kind(self.weight) == "slab":
            types["slab_scale"] = plgpu.SMEM((tiles.stages, self._slices, slabs), jnp.float32)
        for name, array in self._group_arrays.items():
            columns = max(tiles.columns, 128 // array.dtype.itemsize)  # TMA writes at multiples of 128 bytes
            types[name] = plgpu.SMEM(
                (tiles.stages, tiles.depth // packing.group_rows(self.weight), columns), array.dtype
            )
        return types

    def loader(self, tile: Tile) -> Loader:
        weight, stages, slices = self.weight, self.stages, self._slices
        expert, column = _expert(weight, tile), weight.first_column + tile.first_column
        rows = pl.ds((column >> 6) * self._rows_per_slab, stages["values"].shape[2])
        if "slab_scale" in stages:
            slabs, slab = weight.values.shape[-2] // self._rows_per_slab, (column >> 6) + lanes.thread_index()
            is_read = slab < jnp.minimum((column + self.tiles.columns) >> 6, slabs)
            scale_rows = jnp.where(is_read, expert * slabs + slab, -1)

        def load(step: Array, slot: Array, barrier: Ref) -> None:
            if self._has_nibbles:
                window = weight.values.at[expert, pl.ds(step * slices, slices), rows]
            else:
                window = weight.values.at[
                    pl.ds(expert * pl.cdiv(weight.depth, SLICE) + step * slices, slices), rows
                ]
            self._copy(window, "values", slot, barrier)
            for name, array in self._group_arrays.items():
                _, groups, columns = stages[name].shape
                window = array.at[expert, pl.ds(step * groups, groups), pl.ds(column, columns)]
                self._copy(window, name, slot, barrier)
            if "slab_scale" in stages:
                async_gather.start_scales(weight.scale, scale_rows, step * slices, stages["slab_scale"], slot)

        return load

    def operand(self, slot: Array, slab: Array, slice_: Array | int, half: int) -> Any:
        code_dtype, place, dtype = packing.code_dtype(self.weight), (slot, slab, slice_, half), self.dtype
        if self._has_nibbles:
            index = slot, slice_, pl.ds(slab * 8 + half * 4, 4), pl.ds(0, 128)
            words = smem.read(self.stages["values"], index, decoders.WORDS)
            if self._scaling_decoder is not None:
                scales = self._by_group("scale", *place, lambda s: decoders.to_float32(s).astype(dtype))
                return self._scaling_decoder(words, scales)
            decoded, offset = decoders.nibbles(words, code_dtype, dtype)
        else:
            decoded, offset = decoders.bytes_(self.codes(slot, slab, slice_), half, dtype), 0
        offset += packing.code_offset(code_dtype)
        if "zero_point" in self.stages:
            decoded -= self._by_group(
                "zero_point", *place, lambda zeros: decoders.integer(zeros, offset, dtype)
            )
        elif offset:
            decoded -= jnp.asarray(offset, dtype)
        if packing.scale_kind(self.weight) == "channel":
            return decoded

        slab_scale = self.slab_scale(slot, slab, slice_)

        def each_scale(convert: Callable[[Array], Array]) -> Array:
            if slab_scale is None:
                return self._by_group("scale", *place, convert)
            return plgpu.layout_cast(jnp.broadcast_to(convert(slab_scale), decoded.shape), plgpu.Layout.WGMMA)

        return decoders.scaled(decoded, each_scale, self.weight.scale.dtype)

    def column_terms(
        self, tile: Tile, slab: Array | int, layout: Layout
    ) -> tuple[Array | None, Array | None]:
        scale, bias = super().column_terms(tile, slab, layout)
        if self._scaling_decoder is not None:
            scale = jnp.float32(decoders.HEADROOM) * (1.0 if scale is None else scale)
        return scale, bias

    def codes(self, slot: Array, slab: Array | int, slice_: Array | int, slabs: int = 1) -> Ref:
        """One slice of some slabs of 8-bit codes, transposed and not scaled: `[64 * slabs, 128]` in SMEM."""
        return self.stages["values"].at[slot, slice_, pl.ds(slab * SLAB, slabs * SLAB)]

    def slab_scale(self, slot: Array, slab: Array | int, slice_: Array | int) -> Array | None:
        return self.stages["slab_scale"][slot, slice_, slab] if "slab_scale" in self.stages else None

    def _by_group(
        self,
        name: str,
        slot: Array,
        slab: Array,
        slice_: Array | int,
        half: int,
        convert: Callable[[Array], Array],
    ) -> Array:
        """The scale or zero point of each element of an operand."""
        rows = packing.group_rows(self.weight)
        pieces = []
        for row in range(half * PART, (half + 1) * PART, rows):
            index = slot, slice_ * (SLICE // rows) + row // rows, pl.ds(slab * SLAB, SLAB)
            values = convert(smem.read(self.stages[name], index, EACH_COLUMN))
            pieces.append(lax.broadcast_in_dim(values, (SLAB, min(rows, PART)), (0,)))
        return jnp.concatenate(pieces, axis=1)
