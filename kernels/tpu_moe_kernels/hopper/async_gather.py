"""Gathers rows from GMEM into SMEM with `cp.async`, in the swizzled layout that wgmma reads.

`rows` is in `lanes.strided` layout, and a negative row leaves its place as it was.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith

from tpu_moe_kernels.hopper import lanes, ptx
from tpu_moe_kernels.hopper.compat import barrier_address, ref_type
from tpu_moe_kernels.hopper.lanes import Ref
from tpu_moe_kernels.hopper.ptx import Value, constant

THREADS_PER_ROW = 8
SWIZZLE_BYTES = 128


def swizzled(dtype: Any) -> tuple[Any, ...]:
    tile = (8, SWIZZLE_BYTES // jnp.dtype(dtype).itemsize)
    return plgpu.TilingTransform(tile), plgpu.SwizzleTransform(SWIZZLE_BYTES)


def _gather_twin(source: Ref, rows: Array, first_column: Array, shape: tuple[int, ...]) -> Array:
    return lanes.load(source, (rows[: shape[0], None], first_column + jnp.arange(shape[1])[None, :]), None)


def _rows_twin(source: Ref, rows: Array, first_column: Array, stages: Ref, slot: Array) -> None:
    _, slices, count, width = stages.shape
    gathered = _gather_twin(source, rows[::THREADS_PER_ROW], first_column, (count, slices * width))
    stages[slot] = gathered.reshape(count, slices, width).swapaxes(0, 1)


@ptx.with_twin(_rows_twin)
def start_rows(source: Ref, rows: Array, first_column: Array, stages: Ref, slot: Array) -> None:
    """`stages[slot, s, r, c] = source[rows[r], first_column + s * width + c]`; zero past the last column.

    Eight neighbouring threads share a row, 16 bytes each, so `rows` lists each row eight times.
    """
    _, slices, count, _ = stages.shape

    def copy(memref: Value, rows: Any, first_column: Value, stage: Value) -> None:
        thread = ptx.thread_in_warpgroup()
        row, piece = arith.shrui(thread, constant(3)), arith.andi(thread, constant(7))
        # The swizzle puts piece p of row r at p ^ (r % 8).
        place = arith.addi(arith.shli(row, constant(3)), arith.xori(piece, arith.andi(row, constant(7))))
        target = arith.addi(stage, arith.muli(place, constant(16)))
        first_byte = arith.addi(
            arith.muli(first_column, constant(source.dtype.itemsize)), arith.muli(piece, constant(16))
        )
        for s in range(slices):
            byte = arith.addi(first_byte, constant(s * SWIZZLE_BYTES))
            slice_target = arith.addi(target, constant(s * count * SWIZZLE_BYTES))
            _copy_column(source, memref, rows, byte, slice_target, size=16)

    _start(copy, source, rows, first_column, stages, slot, swizzled(stages.dtype))


def _scales_twin(source: Ref, rows: Array, first_column: Array, stages: Ref, slot: Array) -> None:
    stages[slot] = _gather_twin(source, rows, first_column, stages.shape[:0:-1]).T


@ptx.with_twin(_scales_twin)
def start_scales(source: Ref, rows: Array, first_column: Array, stages: Ref, slot: Array) -> None:
    """`stages[slot, s, r] = source[rows[r], first_column + s]`, for float32."""
    _, slices, count = stages.shape

    def copy(memref: Value, rows: Any, first_column: Value, stage: Value) -> None:
        for s in range(slices):
            place = arith.addi(ptx.thread_in_warpgroup(), constant(s * count))
            target = arith.addi(stage, arith.muli(place, constant(4)))
            byte = arith.muli(arith.addi(first_column, constant(s)), constant(4))
            _copy_column(source, memref, rows, byte, target, size=4)

    _start(copy, source, rows, first_column, stages, slot, ())


def _start(
    copy: Any, source: Ref, rows: Array, first_column: Array, stages: Ref, slot: Array, transforms: tuple[Any, ...]
) -> None:
    stage_bytes = int(np.prod(stages.shape[1:])) * stages.dtype.itemsize
    stages_type = ref_type(write=True, transforms=transforms)

    @plgpu.inline_mgpu(
        arg_types=(ref_type(write=False), lanes.strided(rows.shape), ptx.SCALAR, stages_type, ptx.SCALAR)
    )
    def run(_: Any, memref: Value, rows: Any, first_column: Any, smem: Value, slot: Any) -> None:
        stage = arith.addi(ptx.address(smem), arith.muli(ptx.element(slot, ()), constant(stage_bytes)))
        copy(memref, rows, ptx.element(first_column, ()), stage)

    run(source, rows, first_column, stages, slot)


def _copy_column(
    source: Ref, memref: Value, rows: Any, byte: Value, target: Value, *, size: int
) -> None:
    """Copies `size` bytes, from offset `byte`, of each of this thread's rows."""
    pitch = source.shape[1] * source.dtype.itemsize
    past_end = arith.cmpi(arith.CmpIPredicate.uge, byte, constant(pitch))
    start = arith.addi(ptx.address(memref), arith.extui(ptx.integer(64), arith.select(past_end, constant(0), byte)))
    cache = "cg" if size == 16 else "ca"
    for turn, register in enumerate(np.ndindex(rows.registers.shape)):
        # The address is computed here so that the compiler keeps 32 bits a row in registers, not 64.
        ptx.emit(
            f".reg .b64 from; .reg .pred wanted; setp.ge.s32 wanted, $1, 0; mad.wide.u32 from, $1, {pitch}, $2;"
            f"@wanted cp.async.{cache}.shared.global [$0+{turn * lanes.THREADS * size}], [from], {size}, $3;",
            target,
            ptx.element(rows, register),
            start,
            past_end,
        )


def _arrive_twin(barriers: Ref, slot: Array) -> None:
    plgpu.commit_smem()
    plgpu.barrier_arrive(barriers.at[slot])


@ptx.with_twin(_arrive_twin)
def arrive_when_done(barriers: Ref, slot: Array) -> None:
    """One arrival on `barriers.at[slot]`, once the copies that this warpgroup has started have landed."""

    @plgpu.inline_mgpu(arg_types=(ptx.SCALAR,))
    def run(_: Any, address: Any) -> None:
        ptx.emit("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", ptx.element(address, ()))

    run(barrier_address(barriers, slot))


FENCE = True


@ptx.with_twin(lambda: None)
def show_to_wgmma() -> None:
    """Called after that barrier's wait, since wgmma reads SMEM through another proxy than `cp.async` writes."""
    if FENCE:
        ptx.statement("fence.proxy.async.shared::cta;")
