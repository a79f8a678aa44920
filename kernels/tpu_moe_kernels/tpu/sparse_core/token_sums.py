"""The arithmetic of both gather-reduce kernels: float32 sums for a tile of tokens, written out once.

Routes arrive in token order. A token's first route overwrites its sum and the others add to it, so only
a token with no route is cleared. When the routes pass the end of a tile, the tile is rounded and sent.
"""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from tpu_moe_kernels._jax.sparse_core import as_words
from tpu_moe_kernels.interface.sizes import round_up
from tpu_moe_kernels.tpu.sparse_core import routes
from tpu_moe_kernels.tpu.sparse_core import subcore as sub
from tpu_moe_kernels.tpu.sparse_core.block_write import BlockWrite
from tpu_moe_kernels.tpu.sparse_core.routes import TILE_TOKENS, RouteList, RowReader
from tpu_moe_kernels.tpu.sparse_core.subcore import Index, Ref
from tpu_moe_kernels.tpu.sparse_core.tiling import Chip
from tpu_moe_kernels.tpu.sparse_core.words import TILE_COLUMNS, stored_rows

_UPPER_HALF = -(1 << 16)


class Source(enum.Enum):
    """What a word of x holds, as (rows, columns)."""

    FLOAT32 = (1, 1)
    BFLOAT16 = (2, 1)
    PACKED = (1, 2)

    def __init__(self, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns


@dataclass(frozen=True)
class ReducePlan:
    chip: Chip
    source: Source
    out_dtype: jnp.dtype
    tokens: int
    top_k: int
    columns: int  # of the output, before padding
    batch: int  # tiles whose routes are listed at once
    width: int  # of a column block

    @classmethod
    def fit(
        cls,
        chip: Chip,
        source: Source,
        out_dtype: jnp.dtype,
        routes_shape: tuple[int, ...],
        columns: int,
        stored_columns: int,
        *,
        batch: int,
        buffers: int,
    ) -> "ReducePlan":
        """The plan for a kernel that holds `buffers` vectors of rows at once."""
        tokens, top_k = routes_shape
        sum_bytes = TILE_TOKENS * (4 + out_dtype.itemsize)  # one tile being summed, and one being written
        width = chip.block_width(
            stored_columns,
            row_blocks=pl.cdiv(tokens, TILE_TOKENS),
            column_bytes=buffers * chip.lanes * 4 // source.columns + sum_bytes,
            other_bytes=3 * 4 * batch * TILE_TOKENS * top_k,
            unit=TILE_COLUMNS * source.columns,
        )
        return cls(chip, source, out_dtype, tokens, top_k, columns, batch, width)

    @property
    def tiles(self) -> int:
        return pl.cdiv(self.tokens, TILE_TOKENS)

    @property
    def blocks(self) -> int:
        return pl.cdiv(self.columns, self.width)

    @property
    def out_shape(self) -> tuple[int, int]:
        return stored_rows(self.tokens, self.out_dtype), round_up(self.columns, TILE_COLUMNS)

    def __str__(self) -> str:
        return (
            f"{self.source.name.lower()} rows; blocks of {TILE_TOKENS} tokens x {self.width} columns "
            f"on {self.chip.subcores} subcores"
        )


class ReduceScratch(NamedTuple):
    routes: RouteList
    weights: Ref  # by route number
    reader: RowReader
    sums: Ref  # float32 [slots, TILE_TOKENS, width]. A float32 output is written from two slots in turn
    rounded: Ref | None  # a tile of a bfloat16 output, as word rows
    newest: Ref  # the last token whose sum has begun
    written: Ref  # semaphore

    @classmethod
    def of(cls, plan: ReducePlan) -> "ReduceScratch":
        capacity = plan.batch * TILE_TOKENS * plan.top_k
        rounds = plan.out_dtype != jnp.float32
        word = jnp.dtype(jnp.float32 if plan.source is Source.FLOAT32 else jnp.int32)
        return cls(
            routes=RouteList.scratch(capacity),
            weights=pltpu.VMEM((capacity,), jnp.float32),
            reader=RowReader.scratch(plan.chip.lanes, plan.width // plan.source.columns, word),
            sums=pltpu.VMEM((1 if rounds else 2, TILE_TOKENS, plan.width), jnp.float32),
            rounded=pltpu.VMEM((TILE_TOKENS // 2, plan.width), jnp.int32) if rounds else None,
            newest=pltpu.SMEM((1,), jnp.int32),
            written=pltpu.SemaphoreType.DMA,
        )


@dataclass(frozen=True)
class TokenSums:
    """One column block of a run of tiles: `load`, then `add` each route in order, then `finish`.

    Tokens and tiles are counted from the start of the run.
    """

    plan: ReducePlan
    scratch: ReduceScratch
    out: Ref
    block: Index
    first_tile: Index
    tiles: Index

    def load(self, rows: Ref, weights: Ref) -> Index:
        """Lists the valid routes, and counts them."""
        scratch, top_k = self.scratch, self.plan.top_k
        scratch.newest[0] = jnp.int32(-1)
        sub.load_blocks(
            weights, scratch.weights, self.first_tile, self.tiles, TILE_TOKENS * top_k, scratch.written
        )
        return scratch.routes.load(rows, self.first_tile, self.tiles, top_k, self.plan.chip.lanes)

    def add(self, entry: Index, gathered: Ref, row: Index) -> None:
        """Adds a listed route, whose words are `gathered[row]`."""
        plan, scratch, lanes = self.plan, self.scratch, self.plan.chip.lanes
        number = sub.splat(scratch.routes.numbers, entry, lanes)
        weight = plsc.load_gather(scratch.weights, [number])
        token = sub.divide(number, plan.top_k)[0]
        if plan.source is Source.BFLOAT16:
            to_upper_half = (~sub.splat(scratch.routes.rows, entry, lanes) & 1) << 4

        def values(words: Array) -> list[Array]:
            if plan.source is Source.FLOAT32:
                return [words]
            # A bfloat16 is the upper half of the float32 of the same value.
            if plan.source is Source.BFLOAT16:
                halves = [(words << to_upper_half) & _UPPER_HALF]
            else:
                halves = [words << 16, words & _UPPER_HALF]
            return [lax.bitcast_convert_type(half, jnp.float32) for half in halves]

        def accumulate(is_first: bool) -> None:
            place = self._place(token)

            @sub.for_each_vector(gathered.shape[1], lanes, plan.source.columns)
            def _(in_words: slice, *in_columns: slice) -> None:
                for value, columns in zip(values(gathered[row, in_words]), in_columns, strict=True):
                    if is_first:
                        scratch.sums[(*place, columns)] = value * weight
                    else:
                        scratch.sums[(*place, columns)] += value * weight

        is_new = token != scratch.newest[0]
        self._advance(token)
        pl.when(is_new)(lambda: accumulate(is_first=True))
        pl.when(~is_new)(lambda: accumulate(is_first=False))

    def finish(self) -> None:
        self._advance(self.tiles * TILE_TOKENS)
        self._write(self.tiles - 1).wait()

    def _slot(self, tile: Index) -> Index:
        return tile & 1 if self.scratch.rounded is None else 0

    def _place(self, token: Index) -> tuple[Index, Index]:
        return self._slot(sub.divide(token, TILE_TOKENS)), token & (TILE_TOKENS - 1)

    def _advance(self, target: Index) -> None:
        """Clears the tokens that were skipped on the way to `target`, and sends the tiles before its own."""
        lanes = self.plan.chip.lanes

        @pl.loop(self.scratch.newest[0] + 1, target + 1)
        def _(token: Index) -> None:
            place = self._place(token)
            pl.when((place[1] == 0) & (token > 0))(lambda: self._send(sub.divide(token, TILE_TOKENS) - 1))

            @pl.when(token < target)
            def _() -> None:
                zeros = jnp.zeros((lanes,), jnp.float32)

                @sub.for_each_vector(self.plan.width, lanes)
                def _(_: slice, columns: slice) -> None:
                    self.scratch.sums[(*place, columns)] = zeros

        self.scratch.newest[0] = target

    def _write(self, tile: Index) -> BlockWrite:
        scratch = self.scratch
        buffer = scratch.sums.at[self._slot(tile)] if scratch.rounded is None else scratch.rounded
        return BlockWrite(
            buffer, sub.word_rows(self.out), (self.first_tile + tile, self.block), scratch.written
        )

    def _send(self, tile: Index) -> None:
        sums, rounded, lanes = self.scratch.sums, self.scratch.rounded, self.plan.chip.lanes
        pl.when(tile > 0)(lambda: self._write(tile - 1).wait())
        if rounded is not None:

            @plsc.parallel_loop(0, self.plan.width, lanes)
            def _(column: Index) -> None:
                columns = pl.ds(column, lanes)
                for pair in range(TILE_TOKENS // 2):
                    even, odd = sums[0, 2 * pair, columns], sums[0, 2 * pair + 1, columns]
                    rounded[pair, columns] = as_words(
                        plsc.pack(even, odd, format=plsc.PackFormat.INTERLEAVED)
                    )

        self._write(tile).start()


def flat_routes(rows: Array, weights: Array) -> tuple[Array, Array]:
    """Both as the kernels take them: flat, in whole tiles."""
    return routes.by_tile(rows, -1).reshape(-1), routes.by_tile(weights, 0).reshape(-1)
