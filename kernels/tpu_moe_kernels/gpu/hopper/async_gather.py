"""Gathers rows from GMEM into a stage in SMEM with `cp.async`, which TMA on Hopper cannot do.

`rows` is in `lanes.strided` layout, and a negative entry is no row.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels._jax.mosaic_gpu import arith, barrier_address, ref_type
from tpu_moe_kernels.gpu.common import lanes, ptx
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.ptx import Value, constant

THREADS_PER_ROW = 8
SWIZZLE_BYTES = 128
TILE_BYTES = 8 * SWIZZLE_BYTES


def swizzled(dtype: Any) -> tuple[Any, ...]:
    """The layout that wgmma reads: tiles of 8 rows by 128 bytes, with piece p of row r at p ^ r."""
    tile = (8, SWIZZLE_BYTES // jnp.dtype(dtype).itemsize)
    return plgpu.TilingTransform(tile), plgpu.SwizzleTransform(SWIZZLE_BYTES)  # type: ignore[abstract]


def row_numbers(count: int, repeats: int = THREADS_PER_ROW) -> Array:
    """0, 1, ... to at least `count`, each `repeats` times: the form that `rows` takes."""
    shape = (-(-count * repeats // lanes.THREADS) * lanes.THREADS,)
    return lanes.iota(shape, 0, lanes.strided(shape)) >> (repeats.bit_length() - 1)


def _gather_twin(source: Ref, rows: Array, first_column: Array, shape: tuple[int, ...]) -> Array:
    return lanes.load(source, (rows[: shape[0], None], first_column + jnp.arange(shape[1])[None, :]), None)


def _rows_twin(
    source: Ref, rows: Array, first_column: Array, stages: Ref, slot: Array, clear: bool = False
) -> None:
    rows = rows[::THREADS_PER_ROW][: stages.shape[1]]
    gathered = _gather_twin(source, rows, first_column, stages.shape[1:])
    stages[slot] = (
        gathered if clear else jnp.where(rows[:, None] < 0, jnp.full_like(gathered, jnp.nan), gathered)
    )


@ptx.with_twin(_rows_twin)
def start_rows(
    source: Ref, rows: Array, first_column: Array, stages: Ref, slot: Array, clear: bool = False
) -> None:
    """`stages[slot, r, c] = source[rows[r], first_column + c]`, swizzled; zero past the last column.

    Eight neighbouring threads share a row, 16 bytes each. Where there is no row the stage is zeroed
    with `clear`, and otherwise unspecified.
    """
    tiles_across = stages.shape[2] * stages.dtype.itemsize // SWIZZLE_BYTES

    def copy(copy_column: Callable[..., None], stage: Value, first_byte: Value) -> None:
        thread = ptx.thread_in_warpgroup()
        piece, row = (
            arith.andi(thread, constant(7)),
            arith.andi(arith.shrui(thread, constant(3)), constant(7)),
        )
        target = _sum(
            stage,
            arith.muli(arith.shrui(thread, constant(6)), constant(tiles_across * TILE_BYTES)),
            arith.muli(row, constant(SWIZZLE_BYTES)),
            arith.muli(arith.xori(piece, row), constant(16)),
        )
        for tile in range(tiles_across):
            byte = _sum(first_byte, arith.muli(piece, constant(16)), constant(tile * SWIZZLE_BYTES))
            copy_column(byte, _sum(target, constant(tile * TILE_BYTES)), 16, 2 * tiles_across * TILE_BYTES)

    _start(copy, source, rows, first_column, stages, slot, swizzled(stages.dtype), clear)


def _scales_twin(
    source: Ref, rows: Array, first_column: Array, stages: Ref, slot: Array, repeats: int = 1
) -> None:
    stages[slot] = _gather_twin(source, rows[::repeats], first_column, stages.shape[:0:-1]).T


@ptx.with_twin(_scales_twin)
def start_scales(
    source: Ref, rows: Array, first_column: Array, stages: Ref, slot: Array, repeats: int = 1
) -> None:
    """`stages[slot, c, r] = source[rows[r], first_column + c]`, for float32.

    `repeats` neighbouring threads share a row.
    """
    _, columns, count = stages.shape

    def copy(copy_column: Callable[..., None], stage: Value, first_byte: Value) -> None:
        thread = ptx.thread_in_warpgroup()
        row, own_column = arith.divui(thread, constant(repeats)), arith.remui(thread, constant(repeats))
        for first in range(0, columns, repeats):
            byte = arith.muli(_sum(own_column, constant(first)), constant(4))
            target = _sum(stage, arith.muli(byte, constant(count)), arith.muli(row, constant(4)))
            copy_column(_sum(first_byte, byte), target, 4, 4 * lanes.THREADS // repeats)

    _start(copy, source, rows, first_column, stages, slot, (), False)


def _sum(first: Value, *others: Value) -> Value:
    return arith.addi(first, _sum(*others)) if others else first


def _start(
    copy: Callable[..., None],
    source: Ref,
    rows: Array,
    first_column: Array,
    stages: Ref,
    slot: Array,
    transforms: tuple[Any, ...],
    clear: bool,
) -> None:
    """Calls `copy(copy_column, the stage's address, the first column's offset in bytes)`."""
    size = source.dtype.itemsize
    pitch = source.shape[1] * size
    source_type, stages_type = ref_type(write=False), ref_type(write=True, transforms=transforms)

    @plgpu.inline_mgpu(
        arg_types=(source_type, lanes.strided(rows.shape), ptx.SCALAR, stages_type, ptx.SCALAR)
    )
    def run(_: Any, memref: Value, rows: Any, first_column: Any, smem: Value, slot: Any) -> None:
        def copy_column(byte: Value, target: Value, length: int, target_stride: int) -> None:
            """Copies `length` bytes, from offset `byte`, of each of this thread's rows."""
            past_end = arith.cmpi(arith.CmpIPredicate.uge, byte, constant(pitch))
            start = _sum(
                ptx.address(memref), arith.extui(ptx.integer(64), arith.select(past_end, constant(0), byte))
            )
            instruction = f"cp.async.{'cg' if length == 16 else 'ca'}.shared.global"
            for turn, register in enumerate(np.ndindex(rows.registers.shape)):
                row, zeros = ptx.element(rows, register), past_end
                if clear:
                    zeros = arith.ori(zeros, arith.cmpi(arith.CmpIPredicate.slt, row, constant(0)))
                    row = arith.maxsi(row, constant(0))
                # The address is computed here so that the compiler keeps 32 bits a row in registers, not 64.
                ptx.emit(
                    ".reg .b64 from; .reg .pred wanted; setp.ge.s32 wanted, $1, 0;"
                    f"mad.wide.u32 from, $1, {pitch}, $2;"
                    f"@wanted {instruction} [$0+{turn * target_stride}], [from], {length}, $3;",
                    target,
                    row,
                    start,
                    zeros,
                )

        stage_bytes = constant(math.prod(stages.shape[1:]) * size)
        stage = _sum(ptx.address(smem), arith.muli(ptx.element(slot, ()), stage_bytes))
        copy(copy_column, stage, arith.muli(ptx.element(first_column, ()), constant(size)))

    run(source, rows, first_column, stages, slot)


def _arrive_twin(barriers: Ref, slot: Array) -> None:
    plgpu.commit_smem()
    plgpu.barrier_arrive(barriers.at[slot])


@ptx.with_twin(_arrive_twin)
def arrive_when_done(barriers: Ref, slot: Array) -> None:
    """One arrival on `barriers.at[slot]`, once the copies that this warpgroup has started have landed."""
    ptx.statement("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier_address(barriers, slot))


@ptx.with_twin(plgpu.commit_smem)
def proxy_fence() -> None:
    """Orders a thread's `cp.async` data and its own reads with wgmma and TMA, which use another proxy.

    It is `plgpu.commit_smem` without the wait for other threads. Consumers call it: in the producer it
    would wait for the copies in flight, and so hold back the next ones.
    """
    ptx.statement("fence.proxy.async.shared::cta;")
