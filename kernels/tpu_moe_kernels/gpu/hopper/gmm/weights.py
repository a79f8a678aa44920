"""How each weight format gets from GMEM into a stage, and from there to wgmma's 64-row operand.

Float and fp8 slabs go to wgmma straight from SMEM. For 16-bit activations, quantised slabs are
decoded in registers, 64 by 64 at a time. `../layout.py` describes the arrays.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common import decoders, lanes
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.ptx import Layout
from tpu_moe_kernels.gpu.hopper import async_gather, smem
from tpu_moe_kernels.gpu.hopper.gmm.schedule import Tile
from tpu_moe_kernels.gpu.hopper.gmm.tiles import Tiles
from tpu_moe_kernels.gpu.hopper.layout import EXTREME_FLAGS, SLAB, SLICE, code_offset, may_have_extreme_scales
from tpu_moe_kernels.interface.formats import scale_to_float32
from tpu_moe_kernels.interface.rows import FP8
from tpu_moe_kernels.interface.weight import Transposed, Weight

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
    if scale is not None and weight.layout.scales != "group":
        scale = lax.collapse(scale, 0, 2)
    elif scale is not None and scale.dtype == jnp.float8_e8m0fnu:
        scale = lax.bitcast_convert_type(scale, jnp.uint8)
    first_expert = None if weight.first_expert is None else weight.first_expert.reshape(1)
    return weight.replace(values=values, scale=scale, first_expert=first_expert)


def reader_for(weight: Weight | Transposed, tiles: Tiles, dtype: Any, stages: Any = None) -> "Reader":
    if isinstance(weight, Transposed):
        return TransposedReader(weight, tiles, dtype, stages)
    return (FloatReader if weight.scale is None else QuantizedReader)(weight, tiles, dtype, stages)


def _expert(weight: Weight, group: Array) -> Array:
    return group if weight.first_expert is None else weight.first_expert[0] + group


def extreme_test(weights: Any, dtype: Any) -> Callable[[Array], Array] | None:
    """What tells whether a group's matrices cannot be decoded to `dtype`; None if all can.

    fp8 rows need no decoding, and leave every scale to float32.
    """
    doubtful = [
        w for w in weights if dtype != FP8 and isinstance(w, Weight) and may_have_extreme_scales(w, dtype)
    ]

    def flags_of(weight: Weight, group: Array) -> Array:
        expert = _expert(weight, group)
        if expert.ndim:
            return lanes.load(weight.extreme_scales, (expert,), lanes.EACH_THREAD)
        return weight.extreme_scales[expert]  # type: ignore[index]

    def is_extreme(group: Array) -> Array:
        flags = functools.reduce(jnp.bitwise_or, (flags_of(weight, group) for weight in doubtful))
        return flags & EXTREME_FLAGS[jnp.dtype(dtype).name] != 0

    return is_extreme if doubtful else None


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

    def headroom(self, tile: Tile) -> Array | None:
        """The factor by which the decoder leaves a tile's products too small, if it does."""
        return None

    def column_terms(
        self, tile: Tile, slab: Array | int, layout: Layout
    ) -> tuple[Array | None, Array | None]:
        """A slab's scale that spans the whole depth, and its bias."""
        weight, expert = self.weight, _expert(self.weight, tile.group)
        first = weight.first_column + tile.first_column + slab * SLAB
        is_by_channel = weight.scale is not None and weight.layout.scales == "channel"
        scale, bias = (
            _by_column(source, expert, first, layout)
            for source in (weight.scale if is_by_channel else weight.output_scale, weight.bias)
        )
        if weight.global_scale is not None:
            scale = weight.global_scale[expert] * (1.0 if scale is None else scale)
        return scale, bias


def _by_column(source: Ref | None, expert: Array, first: Array, layout: Layout) -> Array | None:
    """A slab's values of `source[expert]`, from column `first`."""
    if source is None:
        return None
    index = expert, first + lanes.iota((SLAB,), 0, layout)
    return lanes.load(source, index, layout, consecutive=source.shape[1] % 2 == 0).astype(jnp.float32)


class FloatReader(Reader):
    def stage_types(self) -> dict[str, Any]:
        shape = self.tiles.stages, self.tiles.depth, self.tiles.columns
        return {"values": _swizzled_stages(shape, self.weight.values.dtype)}

    def loader(self, tile: Tile) -> Loader:
        expert, depth = _expert(self.weight, tile.group), self.tiles.depth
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
        experts, steps = [_expert(part, tile.group) for part in parts], jnp.int32(parts[0].width // depth)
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

    def column_terms(self, tile: Tile, slab: Array | int, layout: Layout) -> tuple[Array | None, None]:
        part, first = self.weight.parts[0], tile.first_column + slab * SLAB
        return _by_column(part.output_scale, _expert(part, tile.group), first, layout), None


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
            codes = self.weight.format.codes
            self._scaling_decoder = decoders.scaling_decoder(codes, code_offset(codes))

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
        scale = self.weight.scale if self.weight.layout.scales == "group" else None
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
        if self.weight.layout.scales == "slab":
            types["slab_scale"] = plgpu.SMEM((tiles.stages, self._slices, slabs), jnp.float32)
        for name, array in self._group_arrays.items():
            columns = max(tiles.columns, 128 // array.dtype.itemsize)  # TMA writes at multiples of 128 bytes
            types[name] = plgpu.SMEM(
                (tiles.stages, tiles.depth // self.weight.layout.group_rows, columns), array.dtype
            )
        return types

    def loader(self, tile: Tile) -> Loader:
        weight, stages, slices = self.weight, self.stages, self._slices
        expert, column = _expert(weight, tile.group), weight.first_column + tile.first_column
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
        place, dtype = (slot, slab, slice_, half), self.dtype
        if self._scaling_decoder is not None:
            words = self._words(*place)
            scales = self._by_group("scale", *place, lambda s: decoders.to_float32(s).astype(dtype))
            return self._scaling_decoder(words, scales)
        decoded, offset = self._decoded_codes(*place)
        if "zero_point" in self.stages:
            decoded -= self._by_group(
                "zero_point", *place, lambda zeros: decoders.integer(zeros, offset, dtype)
            )
        elif offset:
            decoded -= jnp.asarray(offset, dtype)
        if self.weight.layout.scales == "channel":
            return decoded

        slab_scale = self.slab_scale(slot, slab, slice_)

        def each_scale(convert: Callable[[Array], Array]) -> Array:
            if slab_scale is None:
                return self._by_group("scale", *place, convert)
            return plgpu.layout_cast(jnp.broadcast_to(convert(slab_scale), decoded.shape), plgpu.Layout.WGMMA)

        return decoders.scaled(decoded, each_scale, self.weight.scale.dtype)

    def headroom(self, tile: Tile) -> Array | None:
        if self._scaling_decoder is None:
            return None
        factor = jnp.float32(decoders.HEADROOM)
        return factor if tile.is_extreme is None else jnp.where(tile.is_extreme, jnp.float32(1), factor)

    def unscaled_operand(self, slot: Array, slab: Array, row: Array) -> tuple[Array, Array | None]:
        """The exact codes of the operand that holds a step's `row`, and that row's float32 scales.

        The zero points are that row's too, so only its group is right.
        """
        slice_, group = lanes.quotient(row, SLICE), lanes.quotient(row, self.weight.layout.group_rows)
        decoded, offset = self._decoded_codes(slot, slab, slice_, lanes.quotient(row, PART) & 1)

        def of_group(name: str) -> Array:
            return smem.read(self.stages[name], (slot, group, pl.ds(slab * SLAB, SLAB)), EACH_COLUMN)

        if "zero_point" in self.stages:
            zeros = decoders.integer(of_group("zero_point"), offset, self.dtype)
            decoded -= lax.broadcast_in_dim(zeros, decoded.shape, (0,))
        elif offset:
            decoded -= jnp.asarray(offset, self.dtype)
        if "scale" in self.stages:
            return decoded, scale_to_float32(of_group("scale"))
        return decoded, self.slab_scale(slot, slab, slice_)

    def _words(self, slot: Array, slab: Array, slice_: Array | int, half: Array | int) -> Array:
        index = slot, slice_, pl.ds(slab * 8 + half * 4, 4), pl.ds(0, 128)
        return smem.read(self.stages["values"], index, decoders.WORDS)

    def _decoded_codes(
        self, slot: Array, slab: Array, slice_: Array | int, half: Array | int
    ) -> tuple[Array, int]:
        """An operand of bare codes, and the constant by which each is too large."""
        codes = self.weight.format.codes
        if self._has_nibbles:
            decoded, offset = decoders.nibbles(self._words(slot, slab, slice_, half), codes, self.dtype)
        else:
            decoded, offset = decoders.bytes_(self.codes(slot, slab, slice_), half, self.dtype), 0
        return decoded, offset + code_offset(codes)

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
        rows = self.weight.layout.group_rows
        pieces = []
        for row in range(half * PART, (half + 1) * PART, rows):
            index = slot, slice_ * (SLICE // rows) + row // rows, pl.ds(slab * SLAB, SLAB)
            values = convert(smem.read(self.stages[name], index, EACH_COLUMN))
            pieces.append(lax.broadcast_in_dim(values, (SLAB, min(rows, PART)), (0,)))
        return jnp.concatenate(pieces, axis=1)
