"""The ragged gather, as a pipeline over `pl.Indirect` blocks.

    out[i] = x[indices[i]]    for start <= i < end

The grid of row chunks and column blocks is v1's. Each subcore takes an equal run of the cells that lie
wholly in the range, four to a step. While it moves one step's bits into place, the pipeline gathers the
next step's cells, each with one indirect DMA, and writes the last step's. The cells at the range's two
ends go through v1's code, so no row outside the range is read.
"""

import functools

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_moe_kernels._jax.sparse_core import pipeline
from tpu_moe_kernels.tpu.sparse_core import subcore as sub
from tpu_moe_kernels.tpu.sparse_core.core_map_helper import launch
from tpu_moe_kernels.tpu.sparse_core.ragged_gather_v1 import CellMover, GatherPlan, interleave
from tpu_moe_kernels.tpu.sparse_core.subcore import Index, Ref
from tpu_moe_kernels.tpu.sparse_core.tiling import GATHERS_IN_FLIGHT, GRANULE, Chip
from tpu_moe_kernels.tpu.sparse_core.words import per_word

_BATCH_ROWS = 1024  # the rows whose indices a subcore loads at once
_INDEX_WORDS = _BATCH_ROWS + 2 * GRANULE  # a batch may start and end inside a granule


def plan(chip: Chip, dtype: jnp.dtype, rows: int, columns: int) -> GatherPlan:
    buffers = 2 * GATHERS_IN_FLIGHT + 1  # two steps of the pipeline, and a cell for v1's code
    return GatherPlan.fit(chip, dtype, rows, columns, buffers=buffers, other_bytes=4 * _INDEX_WORDS)


def _stream(
    plan: GatherPlan, refs: tuple[Ref, Ref, Ref], first_cell: Index, steps: Index, loaded: Ref, semaphore: Ref
) -> None:
    """Gathers `steps` steps of whole cells, whose indices fit in `loaded`."""
    x, indices, out = refs
    lanes, fields = plan.chip.lanes, per_word(plan.dtype)
    first_granule = sub.divide(plan.locate(first_cell)[0] * lanes, GRANULE)
    end_cell = first_cell + steps * GATHERS_IN_FLIGHT
    end_granule = sub.divide_up(sub.divide_up(end_cell, plan.blocks) * lanes, GRANULE)
    sub.load_blocks(indices, loaded, first_granule, end_granule - first_granule, GRANULE, semaphore)

    # Each cell of a step is an operand of the pipeline, since JAX gives a `pl.Indirect` only two buffers.
    operands = range(GATHERS_IN_FLIGHT)

    def place(operand: int, step: Index) -> tuple[Index, Index]:
        return plan.locate(first_cell + step * GATHERS_IN_FLIGHT + operand)

    def indices_of(chunk: Index) -> Array:
        return loaded[pl.ds(pl.multiple_of(chunk * lanes - first_granule * GRANULE, lanes), lanes)]

    def source(operand: int, step: Index) -> tuple[Array, Index]:
        chunk, block = place(operand, step)
        return sub.divide(indices_of(chunk), fields), block

    gathered = [
        pl.BlockSpec((pl.Indirect(lanes), plan.width), functools.partial(source, i)) for i in operands
    ]
    if fields == 1:
        # Nothing to move: write straight from the buffers that the rows arrived in.
        def write(step: Index, *cells: Ref) -> None:
            targets = [out.at[tuple(map(sub.aligned, place(i, step), cells[i].shape))] for i in operands]
            pltpu.sync_copy(list(cells), targets)

        pipeline(write, steps, gathered)(*[x for _ in operands])
        return

    def move_bits(step: Index, *buffers: Ref) -> None:
        for i in operands:
            interleave(buffers[i], indices_of(place(i, step)[0]), buffers[GATHERS_IN_FLIGHT + i])

    height = lanes // fields
    whole_chunks = out.at[: out.shape[0] // height * height] if out.shape[0] % height else out
    written = [pl.BlockSpec((height, plan.width), functools.partial(place, i)) for i in operands]
    pipeline(move_bits, steps, gathered, written)(*[ref for ref in (x, whole_chunks) for _ in operands])


def run(plan: GatherPlan, x: Array, indices: Array, bounds: Array) -> Array:
    """`bounds` is a granule that begins with `start` and `end`; an empty range is (0, 0)."""
    chip, blocks = plan.chip, plan.blocks
    batch = _BATCH_ROWS // chip.lanes * blocks // GATHERS_IN_FLIGHT  # steps

    def body(
        subcore: Index, x: Ref, indices: Ref, bounds: Ref, out: Ref, scratch: tuple[CellMover, Ref]
    ) -> None:
        mover, loaded = scratch
        refs = sub.word_rows(x), indices, sub.word_rows(out)
        start, end = sub.load_range(bounds, 0, mover.indices, chip.lanes)
        first_whole = sub.divide_up(start, chip.lanes) * blocks
        whole_cells = sub.greatest(sub.divide(end, chip.lanes) * blocks - first_whole, 0)
        steps = sub.divide(whole_cells, GATHERS_IN_FLIGHT)
        end_whole = first_whole + steps * GATHERS_IN_FLIGHT

        # The first subcores take one more step each, and the last ones the cells at the ends.
        share = sub.divide(steps, chip.subcores)
        spare = steps - share * chip.subcores
        first_step = subcore * share + sub.least(subcore, spare)
        count = share + jnp.where(subcore < spare, 1, 0)

        if plan.rows >= chip.lanes:

            @pl.loop(0, sub.divide_up(count, batch))
            def _(number: Index) -> None:
                done = number * batch
                first = first_whole + (first_step + done) * GATHERS_IN_FLIGHT
                _stream(plan, refs, first, sub.least(count - done, batch), loaded, mover.semaphore)

        first_cell = sub.divide(start, chip.lanes) * blocks
        head = first_whole - first_cell
        edges = head + sub.divide_up(end, chip.lanes) * blocks - end_whole
        first_edge = chip.subcores - 1 - subcore

        @pl.loop(0, sub.divide_up(edges - first_edge, chip.subcores))
        def _(turn: Index) -> None:
            edge = first_edge + turn * chip.subcores
            mover.move(plan, refs, edge + jnp.where(edge < head, first_cell, end_whole - head), start, end)

    return launch(
        body,
        (x, indices, bounds),
        name="ragged_gather_v2",
        chip=chip,
        out_shape=plan.out_shape,
        out_dtype=x.dtype,
        scratch=(CellMover.scratch(plan), pltpu.VMEM((_INDEX_WORDS,), jnp.int32)),
        cost=plan.cost,
    )
