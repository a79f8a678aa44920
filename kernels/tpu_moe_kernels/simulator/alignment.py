"""Where a DMA may start and end. The checker tests the constants, and the simulator the rest."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tpu_moe_kernels.simulator.bits import bit_width
from tpu_moe_kernels.simulator.kernel import Kernel
from tpu_moe_kernels.simulator.refs import Bitcast, Dma, Ref, Reshape, Scalar, Space, Window

TILE_ROWS, TILE_COLUMNS = 8, 128
_GRANULE_BYTES = 32  # on v7x too, though a vector there has 64: JAX's own tests copy 8 indices at a time


class Demand(NamedTuple):
    """The sum of `terms` must be a multiple of `multiple`, or else `edge`, where the array ends."""

    terms: tuple[Scalar, ...]
    multiple: int
    what: str
    edge: int = 0

    def violation(self, value: int) -> str | None:
        if value % self.multiple == 0 or value == self.edge:
            return None
        return f"unaligned DMA: {self.what} is {value}, which is not a multiple of {self.multiple}"


@dataclass
class _Extent:
    """The part of one dimension of the whole array that a reference covers."""

    total: int
    size: Scalar
    starts: tuple[Scalar, ...] = ()
    squeezed: bool = False

    def on_tiles(self, tile: int, noun: str) -> Iterator[Demand]:
        yield Demand(self.starts, tile, f"the first {noun}")
        # A fixed size at a moving start cannot count on ending where the array does.
        if isinstance(self.size, int) and not all(isinstance(start, int) for start in self.starts):
            yield Demand((self.size,), tile, f"the number of {noun}s", self.total)
        else:
            yield Demand((*self.starts, self.size), tile, f"the end of the {noun}s", self.total)


def _extents(ref: Ref) -> list[_Extent]:
    aval: Any = ref.root.aval
    extents, width = [_Extent(size, size) for size in aval.shape], bit_width(aval.dtype)
    for step in ref.steps:
        live = [extent for extent in extents if not extent.squeezed]
        if isinstance(step, Reshape):
            extents = [_Extent(size, size) for size in step.shape]
        elif isinstance(step, Bitcast):
            if bit_width(step.dtype) != width:
                rows: Any = live[-2]
                rows.total = rows.size = rows.size * width // bit_width(step.dtype)
                rows.starts, width = (), bit_width(step.dtype)
        else:
            for extent, dim in zip(live, step.dims, strict=True):
                extent.squeezed = not isinstance(dim, Window)
                start, extent.size, _ = dim if isinstance(dim, Window) else Window(dim, 1)
                extent.starts += (start,)
    return extents


def alignment_demands(dma: Dma, kernel: Kernel) -> Iterator[Demand]:
    """All that the hardware asks of the two ends of `dma`."""
    if Space.SMEM in (dma.source.space, dma.target.space):
        return
    for ref in (dma.source, dma.target):
        extents, width = _extents(ref), bit_width(ref.dtype)
        if len(extents) >= 2 and ref.space is Space.HBM and kernel.tensor_core_tiling:
            yield from extents[-1].on_tiles(TILE_COLUMNS, "HBM column")
            if width < 32:
                yield from extents[-2].on_tiles(TILE_ROWS, f"{width}-bit HBM row")
        elif extents:
            yield Demand(extents[-1].starts, 8 * _GRANULE_BYTES // width, f"the offset in {ref.space.name}")
