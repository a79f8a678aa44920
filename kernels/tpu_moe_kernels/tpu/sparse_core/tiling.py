"""The chip's SparseCores, and the width of the column blocks that a kernel works in."""

from dataclasses import dataclass

from jax.experimental.pallas import tpu as pltpu

from tpu_moe_kernels.tpu.sparse_core.words import TILE_COLUMNS

GRANULE = 16
"""The words in 64 bytes. Every DMA moves a multiple of this, from a multiple of this."""

GATHERS_IN_FLIGHT = 4
"""How many gathers a subcore keeps in flight while it works, so that they hide each other's latency."""

_VMEM_SHARE = 7 / 8  # the compiler spills registers into the rest
_NARROW = 1024  # columns; reading the routes again for fewer than these costs over 1%
_CELLS_TO_SHARE = 32  # for each subcore; with fewer, one cell more or less is over 3% of its work
_BOOKKEEPING = 128  # what a row costs beside its data, in columns


@dataclass(frozen=True)
class Chip:
    cores: int
    subcores: int  # on the whole chip
    lanes: int
    vmem_bytes: int  # of one subcore

    @classmethod
    def current(cls) -> "Chip":
        info = pltpu.get_tpu_info()
        if (sparse := info.sparse_core) is None:
            raise ValueError(
                f"TPU {info.chip_version} has no SparseCore that Pallas can use; use XLA's gathers."
            )
        subcores = sparse.num_cores * sparse.num_subcores
        return cls(sparse.num_cores, subcores, sparse.num_lanes, sparse.vmem_capacity_bytes)

    def block_width(
        self, columns: int, *, row_blocks: int, column_bytes: int, other_bytes: int, unit: int = TILE_COLUMNS
    ) -> int:
        """The divisor of `columns`, a multiple of `unit`, with which the busiest subcore has least to do.

        Wide blocks spend less on bookkeeping, and narrow ones share out more evenly. A subcore's buffers
        take `column_bytes` for each column of the block, and `other_bytes` whatever its width.
        """
        widest = (self.vmem_bytes * _VMEM_SHARE - other_bytes) / column_bytes
        fitting = [
            width for width in range(unit, min(columns, int(widest)) + 1, unit) if columns % width == 0
        ]

        def busiest(width: int) -> float:
            blocks = row_blocks * (columns // width) / self.subcores
            return (max(blocks, 1) + 1) * (width + _BOOKKEEPING)

        narrow = self._narrowest(columns, row_blocks)
        return min([width for width in fitting if width >= narrow] or fitting[-1:], key=busiest)

    def blocks_in_span(self, blocks: int, width: int, *, row_blocks: int) -> int:
        """How many column blocks a subcore does with one listing of the routes. They are a *span*.

        Wide spans read and list the routes fewer times, and narrow ones share out more evenly.
        """
        widest = max(
            row_blocks * blocks // (_CELLS_TO_SHARE * self.subcores),
            self._narrowest(blocks * width, row_blocks) // width,
        )
        return max(span for span in range(1, blocks + 1) if blocks % span == 0 and span <= max(widest, 1))

    def _narrowest(self, columns: int, row_blocks: int) -> int:
        # With so little work that most subcores would idle, latency matters more than bytes.
        return _NARROW if 2 * row_blocks * columns >= _NARROW * self.subcores else _NARROW // 2
