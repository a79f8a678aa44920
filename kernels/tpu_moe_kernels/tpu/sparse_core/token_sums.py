"""The arithmetic of both gather-reduce kernels: a token's rows, added in registers in float32.

Two neighbouring tokens share each word of a bfloat16 output. So a pair with few routes, as most are on
an expert shard, is summed, rounded and stored in one pass over the columns. Any other token is summed up
to four rows a pass, in float32 in VMEM. There is a loop for each number of rows, so none has a branch or
a mask, and no token's arithmetic touches another's values. Routes are always added in order.
"""

import enum
import functools
from collections.abc import Callable, Sequence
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
from tpu_moe_kernels.tpu.sparse_core.routes import TILE_TOKENS, RouteList
from tpu_moe_kernels.tpu.sparse_core.row_stream import SLOTS, RowRing, RowStream
from tpu_moe_kernels.tpu.sparse_core.subcore import Index, Ref
from tpu_moe_kernels.tpu.sparse_core.tiling import Chip
from tpu_moe_kernels.tpu.sparse_core.words import TILE_COLUMNS, per_word, stored_rows

_UPPER_HALF = -(1 << 16)
PAIRED_ROUTES = 2  # the most that each token may have, for a pair to take one pass
PASS_ROWS = 4  # the most rows that one pass adds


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
    ) -> "ReducePlan":
        tokens, top_k = routes_shape
        ring_bytes = SLOTS * chip.lanes * 4 // source.columns
        # One tile is being summed and one written. A bfloat16 output also has a pair's unrounded sums.
        sum_bytes = 2 * TILE_TOKENS * out_dtype.itemsize + (0 if out_dtype == jnp.float32 else 2 * 4)
        width = chip.block_width(
            stored_columns,
            row_blocks=pl.cdiv(tokens, TILE_TOKENS),
            column_bytes=ring_bytes + sum_bytes,
            other_bytes=4 * 4 * batch * TILE_TOKENS * top_k,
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
    def span(self) -> int:
        """The column blocks for each listing of the routes."""
        return self.chip.blocks_in_span(self.blocks, self.width, row_blocks=self.tiles)

    @property
    def spans(self) -> int:
        return self.blocks // self.span

    @property
    def out_shape(self) -> tuple[int, int]:
        return stored_rows(self.tokens, self.out_dtype), round_up(self.columns, TILE_COLUMNS)

    @property
    def cost(self) -> pl.CostEstimate:
        """With every route valid."""
        terms = self.tokens * self.top_k * self.columns
        moved = terms * 4 // self.source.columns + self.tokens * self.columns * self.out_dtype.itemsize
        return pl.CostEstimate(flops=2 * terms, transcendentals=0, bytes_accessed=moved)

    def __str__(self) -> str:
        return (
            f"{self.source.name.lower()} rows; blocks of {TILE_TOKENS} tokens x {self.width} columns "
            f"on {self.chip.subcores} subcores"
        )


class ReduceScratch(NamedTuple):
    routes: RouteList
    weights: Ref  # by route number
    ring: RowRing
    tiles: Ref  # two tiles of the output, as word rows
    unrounded: Ref | None  # for a bfloat16 output, the float32 sums of a pair that takes several passes
    written: Ref  # semaphore

    @classmethod
    def of(cls, plan: ReducePlan) -> "ReduceScratch":
        capacity = plan.batch * TILE_TOKENS * plan.top_k
        rounds = plan.out_dtype != jnp.float32
        word = jnp.dtype(jnp.float32 if plan.source is Source.FLOAT32 else jnp.int32)
        tile_rows = TILE_TOKENS // per_word(plan.out_dtype)
        return cls(
            routes=RouteList.scratch(capacity),
            weights=pltpu.VMEM((capacity,), jnp.float32),
            ring=RowRing.scratch(plan.chip.lanes, plan.width // plan.source.columns, word),
            tiles=pltpu.VMEM((2 * tile_rows, plan.width), jnp.int32 if rounds else jnp.float32),
            unrounded=pltpu.VMEM((2, plan.width), jnp.float32) if rounds else None,
            written=pltpu.SemaphoreType.DMA,
        )


def reduce_tiles(
    plan: ReducePlan,
    scratch: ReduceScratch,
    refs: tuple[Ref, Ref, Ref, Ref],
    span: Index,
    first_tile: Index,
    tiles: Index,
    *,
    indirect: bool,
) -> None:
    """Sums and writes a span of column blocks of a run of tiles. `refs` are x, rows, weights and out."""
    x, rows, weights, out = refs
    count = scratch.routes.load(rows, first_tile, tiles, plan.top_k, plan.chip.lanes)
    sub.load_blocks(weights, scratch.weights, first_tile, tiles, TILE_TOKENS * plan.top_k, scratch.written)
    tile_rows = scratch.tiles.shape[0] // 2

    @sub.for_each_in_block(span, plan.span)
    def _(block: Index) -> None:
        stream = RowStream(
            scratch.ring, sub.word_rows(x), scratch.routes.rows, plan.source.rows, block, count, indirect
        )
        stream.begin()

        def write(tile: Index) -> BlockWrite:
            buffer = scratch.tiles.at[sub.aligned(tile & 1, tile_rows)]
            return BlockWrite(buffer, sub.word_rows(out), (first_tile + tile, block), scratch.written)

        @pl.loop(0, tiles)
        def _(tile: Index) -> None:
            sub.for_each_in_block(tile, tile_rows)(_TokenSums(plan, scratch, stream).fill)
            pl.when(tile > 0)(lambda: write(tile - 1).wait())
            write(tile).start()

        write(tiles - 1).wait()


_Term = Callable[[slice], list[Array]]
"""A route's weighted values at a vector of words: a float32 vector for each column that a word holds."""


@dataclass(frozen=True)
class _TokenSums:
    """Tokens and word rows of the output are counted from the start of the listed routes."""

    plan: ReducePlan
    scratch: ReduceScratch
    stream: RowStream

    def fill(self, word_row: Index) -> None:
        """Computes the next word row of the output: a float32 token, or a pair of bfloat16 ones."""
        tiles, unrounded = self.scratch.tiles, self.scratch.unrounded
        row = word_row & (tiles.shape[0] - 1)
        if unrounded is None:
            self._sum_token(word_row, tiles, row)
            return

        first, middle, end = self._bounds(2 * word_row, tokens=2)
        even, odd = middle - first, end - middle

        def in_one_pass() -> None:
            def with_even(evens: int) -> None:
                sub.switch(odd, PAIRED_ROUTES + 1, functools.partial(self._sum_pair, row, first, evens))

            self.stream.wait(first, end)
            sub.switch(even, PAIRED_ROUTES + 1, with_even)
            self.stream.release(first, end)

        is_short = (even <= PAIRED_ROUTES) & (odd <= PAIRED_ROUTES)
        lax.cond(is_short, in_one_pass, lambda: self._sum_long_pair(row, 2 * word_row, unrounded))

    def _bounds(self, token: Index, tokens: int) -> list[Index]:
        """The entries at which the routes of each of `tokens` tokens start, and where the last one's end."""
        numbers = token + sub.least(jnp.arange(self.plan.chip.lanes, dtype=jnp.int32), tokens)
        bounds = plsc.load_gather(self.scratch.routes.ranks, [numbers * self.plan.top_k])
        return [bounds[lane] for lane in range(tokens + 1)]

    def _term(self, entry: Index) -> _Term:
        source, scratch, lanes = self.plan.source, self.scratch, self.plan.chip.lanes
        row = self.stream.row_of(entry)
        weight = plsc.load_gather(scratch.weights, [sub.splat(scratch.routes.numbers, entry, lanes)])
        if source is Source.BFLOAT16:
            to_upper_half = (~sub.splat(scratch.routes.rows, entry, lanes) & 1) << 4

        def weighted(in_words: slice) -> list[Array]:
            words = scratch.ring.rows[row, in_words]
            if source is Source.FLOAT32:
                return [words * weight]
            # A bfloat16 is the upper half of the float32 of the same value.
            if source is Source.BFLOAT16:
                halves = [(words << to_upper_half) & _UPPER_HALF]
            else:
                halves = [words << 16, words & _UPPER_HALF]
            return [lax.bitcast_convert_type(half, jnp.float32) * weight for half in halves]

        return weighted

    def _for_each_vector(self, body: Callable[..., None]) -> None:
        words = self.scratch.ring.rows.shape[1]
        sub.for_each_vector(words, self.plan.chip.lanes, self.plan.source.columns)(body)

    def _sum_pair(self, row: Index, first: Index, evens: int, odds: int) -> None:
        """Sums and rounds two tokens that have `evens` and `odds` routes, from entry `first`."""
        terms = [self._term(first + route) for route in range(evens + odds)]
        zeros = self._zeros()

        @self._for_each_vector
        def _(in_words: slice, *in_columns: slice) -> None:
            values = [term(in_words) for term in terms]
            sums = _added(values[:evens] or [zeros]), _added(values[evens:] or [zeros])
            for columns, even, odd in zip(in_columns, *sums, strict=True):
                self.scratch.tiles[row, columns] = _rounded(even, odd)

    def _sum_long_pair(self, row: Index, first_token: Index, unrounded: Ref) -> None:
        @pl.loop(0, 2)
        def _(token: Index) -> None:
            self._sum_token(first_token + token, unrounded, token)

        @sub.for_each_vector(self.plan.width, self.plan.chip.lanes)
        def _(_: slice, columns: slice) -> None:
            self.scratch.tiles[row, columns] = _rounded(unrounded[0, columns], unrounded[1, columns])

    def _sum_token(self, token: Index, sums: Ref, row: Index) -> None:
        """Leaves a token's sum in `sums[row]`. The first pass takes the rows that make the others full."""
        first, end = self._bounds(token, tokens=1)
        later_passes = sub.divide(sub.greatest(end - first - 1, 0), PASS_ROWS)
        first_pass_end = end - later_passes * PASS_ROWS

        @pl.loop(0, later_passes + 1)
        def _(number: Index) -> None:
            pass_end = first_pass_end + number * PASS_ROWS
            pass_first = sub.greatest(pass_end - PASS_ROWS, first)
            add = functools.partial(self._add_rows, sums, row, pass_first)
            self.stream.wait(pass_first, pass_end)
            lax.cond(
                number == 0,
                lambda: sub.switch(pass_end - pass_first, PASS_ROWS + 1, add),
                lambda: add(PASS_ROWS, to_earlier=True),
            )
            self.stream.release(pass_first, pass_end)

    def _add_rows(self, sums: Ref, row: Index, first: Index, count: int, to_earlier: bool = False) -> None:
        terms = [self._term(first + route) for route in range(count)]
        zeros = self._zeros()

        @self._for_each_vector
        def _(in_words: slice, *in_columns: slice) -> None:
            values = [[sums[row, columns] for columns in in_columns]] if to_earlier else []
            values += [term(in_words) for term in terms]
            for columns, total in zip(in_columns, _added(values or [zeros]), strict=True):
                sums[row, columns] = total

    def _zeros(self) -> list[Array]:
        return [jnp.zeros((self.plan.chip.lanes,), jnp.float32)] * self.plan.source.columns


def _added(values: Sequence[list[Array]]) -> list[Array]:
    """Adds lists of vectors, element by element, from the first to the last."""
    return [functools.reduce(lax.add, column) for column in zip(*values, strict=True)]


def _rounded(even: Array, odd: Array) -> Array:
    """Two tokens' sums as bfloat16, in the words that they share."""
    return as_words(plsc.pack(even, odd, format=plsc.PackFormat.INTERLEAVED))


def flat_routes(rows: Array, weights: Array) -> tuple[Array, Array]:
    """Both as the kernels take them: flat, in whole tiles."""
    return routes.by_tile(rows, -1).reshape(-1), routes.by_tile(weights, 0).reshape(-1)
