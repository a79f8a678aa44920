"""Per-thread memory access and warp operations, which Pallas's whole-warpgroup model lacks.

`load` and `store` skip any element whose index is out of bounds or negative, so an index of -1 is
a mask. They compute addresses in 64 bits.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels._jax import mosaic_gpu as mgpu
from tpu_moe_kernels._jax.mosaic_gpu import arith, ir, llvm, ref_type
from tpu_moe_kernels.gpu.common import ptx
from tpu_moe_kernels.gpu.common.ptx import Layout, Value

THREADS = 128
WARP = 32
WARPS = THREADS // WARP
Ref = Any
Index = tuple[Array | int, ...]  # for each axis of a ref, a scalar or an array of the result's shape


def strided(shape: tuple[int, ...], vector: int = 1) -> Layout:
    """Threads take turns to hold `vector` consecutive elements."""
    return plgpu.Layout.WG_STRIDED(shape, vec_size=vector)


def row_per_warp(vector: int) -> Layout:
    """A matrix whose row r is in warp r % 4, so that a reduction along a row stays in a warp."""
    tiling = plgpu.Tiling(((WARPS, WARP * vector), (vector,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


EACH_THREAD = strided((THREADS,))


def iota(shape: tuple[int, ...], axis: int, layout: Layout) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def thread_index() -> Array:
    return iota((THREADS,), 0, EACH_THREAD)


def widest_vector(columns: int, *dtypes: Any) -> int:
    """The most elements, up to 16 bytes of each dtype, that can move at once in rows of `columns`."""
    return math.gcd(columns, 16 // max(jnp.dtype(dtype).itemsize for dtype in dtypes))


def quotient(number: Array, divisor: Array | int) -> Array:
    """`//` for numbers that are not negative. Unsigned division is the shorter one."""
    return lax.div(number.astype(jnp.uint32), jnp.asarray(divisor).astype(jnp.uint32)).astype(jnp.int32)


def divide(number: Array, divisor: int) -> tuple[Array, Array]:
    """`divmod` for a scalar that is not negative."""
    whole = quotient(number, divisor)
    return whole, number - whole * divisor


def block_position(minor_size: int) -> tuple[Array, Array]:
    """This block's (major, minor) place in a two-dimensional grid."""
    return divide(lax.axis_index("block"), minor_size)


@dataclass(frozen=True)
class RowChunks:
    """Cuts a row into chunks of `repeats` vectors for each thread."""

    width: int
    vector: int
    repeats: int = 1

    @property
    def size(self) -> int:
        return THREADS * self.vector * self.repeats

    @property
    def count(self) -> int:
        return pl.cdiv(self.width, self.size)

    @property
    def layout(self) -> Layout:
        return strided((self.size,), self.vector)

    def columns(self, chunk: Array | int) -> Array:
        return chunk * self.size + iota((self.size,), 0, self.layout)


def _index_shape(index: Index) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*map(jnp.shape, index))


def _in_bounds(shape: Sequence[int], index: Index) -> Any:
    return functools.reduce(
        jnp.logical_and, [(i >= 0) & (i < size) for i, size in zip(index, shape, strict=True)]
    )


def _load_twin(
    ref: Ref, index: Index, layout: Layout, *, consecutive: bool = True, constant: bool = False
) -> Array:
    # Leading scalars index the ref, so that the race detector sees no read of other blocks' rows.
    leading = [jnp.clip(i, 0, size - 1) for i, size in zip(index, ref.shape, strict=True)]
    scalars = len(list(itertools.takewhile(lambda i: jnp.ndim(i) == 0, index)))
    values = ref[(*leading[:scalars], ...)][tuple(leading[scalars:])]
    return jnp.where(_in_bounds(ref.shape, index), values, jnp.zeros((), ref.dtype))


@ptx.with_twin(_load_twin)
def load(
    ref: Ref, index: Index, layout: Layout, *, consecutive: bool = True, constant: bool = False
) -> Array:
    """`ref[index]`, or zero out of bounds.

    With `consecutive`, each of the layout's vectors is one aligned run in memory, read at once.
    `constant` promises that `ref` is in GMEM and that the kernel does not write it.
    """
    shape = _index_shape(index)

    @plgpu.inline_mgpu(
        arg_types=(ref_type(write=False), _index_types(index, layout)),
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout=layout),
    )
    def run(_: Any, memref: Value, indices: Sequence[Any]) -> Any:
        vector = ir.VectorType(layout.to_mgpu().registers_element_type(ptx.integer(32))).shape[0]
        size, space = ref.dtype.itemsize, "global.nc" if constant else _space(memref)

        def read(register: tuple[int, ...]) -> Value:
            run = min(vector, 16 // size) if consecutive else 1
            places = [_locate(memref, indices, register, i) for i in range(0, vector, run)]
            loads = [_load_bytes(space, *place, run * size) for place in places]
            return ptx.vector_of(list(itertools.chain(*loads)))

        return ptx.from_registers(read, shape, layout, ref.dtype)

    return run(ref, _index_arrays(index))


@ptx.with_twin(lambda mask, position: mask[...].ravel()[position])
def flag(mask: Ref, position: Array) -> Array:
    """One element of a bool array in GMEM, which has a byte for each. Mosaic GPU would read it as bits."""

    @plgpu.inline_mgpu(
        arg_types=(ref_type(write=False), ptx.SCALAR),
        return_type=plgpu.ShapeDtypeStruct((), jnp.int32, layout=ptx.SCALAR),
    )
    def run(_: Any, memref: Value, position: Any) -> Any:
        address = arith.addi(ptx.address(memref), arith.extui(ptx.integer(64), ptx.element(position, ())))
        [byte] = ptx.emit("ld.global.u8 $0, [$1];", address, results=[ptx.integer(32)])
        return mgpu.FragmentedArray.splat(byte, (), is_signed=True)

    return run(mask, position) != 0


def _store_twin(
    ref: Ref, index: Index, values: Array, layout: Layout, *, runs: bool = False, streaming: bool = False
) -> None:
    length = values.shape[-1] if runs else 1
    starts = [jnp.broadcast_to(i, values.shape).reshape(-1, length)[:, 0] for i in index]
    valid = jnp.broadcast_to(_in_bounds(ref.shape, index), values.shape).reshape(-1, length).sum(1, jnp.int32)

    @pl.loop(0, len(valid))
    def _(run: Array) -> None:
        *row, column = [start[run] for start in starts]
        for size in {length, ref.shape[-1] % length} - {0}:

            @pl.when(valid[run] == size)
            def _(size: int = size) -> None:
                ref[(*row, pl.ds(column, size))] = values.reshape(-1, length)[run, :size]


@ptx.with_twin(_store_twin)
def store(
    ref: Ref, index: Index, values: Array, layout: Layout, *, runs: bool = False, streaming: bool = False
) -> None:
    """`ref[index] = values`, where in bounds. Each of the layout's vectors is one aligned run in memory.

    `runs` tells the twin that so is each row of `values`, which saves it much time.
    What is stored with `streaming` is the first to leave L2.
    """

    @plgpu.inline_mgpu(arg_types=(ref_type(write=True), _index_types(index, layout), layout))
    def run(_: Any, memref: Value, indices: Sequence[Any], source: Any) -> None:
        for register in np.ndindex(source.registers.shape):
            size = mgpu.bytewidth(source.registers[register].type)
            word, count = _words(size)
            words = ptx.reinterpret(source.registers[register], ir.VectorType.get((count,), word))
            operands = [llvm.extractelement(words, ptx.constant(i)) for i in range(count)]
            if size == 1:  # PTX has no 8-bit registers
                operands = [arith.extui(ptx.integer(16), operands[0])]
            fields = ",".join(f"${i + 2}" for i in range(count))
            instruction = f"st.{_space(memref, streaming)}.{_suffix(size)}"
            ptx.emit(
                f"@$1 {instruction} [$0], {{{fields}}};", *_locate(memref, indices, register, 0), *operands
            )

    run(ref, _index_arrays(index), values)


def _count_twin(ref: Ref, index: Index, layout: Layout) -> None:
    ones = jnp.broadcast_to(_in_bounds(ref.shape, index), _index_shape(index)).astype(ref.dtype)
    ref[...] = ref[...].at[index].add(ones, mode="clip")


@ptx.with_twin(_count_twin)
def count(ref: Ref, index: Index, layout: Layout) -> None:
    """Atomically adds one to the SMEM counter `ref[index]` for each element in bounds."""

    @plgpu.inline_mgpu(arg_types=(ref_type(write=True), _index_types(index, layout)))
    def run(_: Any, memref: Value, indices: Sequence[Any]) -> None:
        registers = next(i.registers for i in indices if i.shape)
        for register in np.ndindex(registers.shape):
            for position in range(registers[register].type.shape[0]):
                ptx.emit("@$1 red.shared.add.u32 [$0], 1;", *_locate(memref, indices, register, position))

    run(ref, _index_arrays(index))


def _index_arrays(index: Index) -> list[Array]:
    return [jnp.asarray(i, jnp.int32) for i in index]


def _index_types(index: Index, layout: Layout) -> list[Layout]:
    return [layout if jnp.ndim(i) else ptx.SCALAR for i in index]


def _locate(
    memref: Value, indices: Sequence[Any], register: tuple[int, ...], position: int
) -> tuple[Value, Value]:
    """The address of one element, and whether it is in bounds."""
    address, in_bounds = ptx.address(memref), ptx.constant(1, 1)
    strides, _ = memref.type.get_strides_and_offset()
    for index, size, stride in zip(indices, memref.type.shape, strides, strict=True):
        i = ptx.element(index, register, position)
        in_bounds = arith.andi(in_bounds, arith.cmpi(arith.CmpIPredicate.ult, i, ptx.constant(size)))
        if i.type != address.type:
            i = arith.extui(address.type, i)
        stride_bytes = mgpu.c(stride * mgpu.bytewidth(memref.type.element_type), address.type)
        address = arith.addi(address, arith.muli(i, stride_bytes))
    return address, in_bounds


def _load_bytes(space: str, address: Value, in_bounds: Value, size: int) -> list[Value]:
    word, count = _words(size)
    fields = [f"${i}" for i in range(count)]
    zeros = "".join(f"mov.b{max(word.width, 16)} {field}, 0; " for field in fields)
    instruction = f"ld.{space}.{_suffix(size)}"
    loaded = ptx.emit(
        f"{zeros} @${count + 1} {instruction} {{{','.join(fields)}}}, [${count}];",
        address,
        in_bounds,
        results=[ptx.integer(max(word.width, 16))] * count,
    )
    return [arith.trunci(word, loaded[0])] if size == 1 else list(loaded)


def _words(size: int) -> tuple[Any, int]:
    """The type and number of the words that hold `size` bytes."""
    return ptx.integer(8 * min(size, 4)), max(size // 4, 1)


def _suffix(size: int) -> str:
    return {1: "b8", 2: "b16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[size]


def _space(memref: Value, streaming: bool = False) -> str:
    return "shared" if mgpu.is_smem_ref(memref) else "global.cs" if streaming else "global"


@ptx.with_twin(lambda: None)
def sync() -> None:
    """Waits for the warpgroup's other threads, and makes their SMEM writes visible."""
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def clear(counters: Ref) -> None:
    """Zeroes int32 SMEM whose size is a multiple of 128."""
    counters[...] = plgpu.layout_cast(jnp.zeros(counters.shape, jnp.int32), strided(counters.shape))
    sync()


def _rank_twin(keys: Array) -> Array:
    by_warp = keys.reshape(WARPS, WARP)
    return jnp.tril(by_warp[:, :, None] == by_warp[:, None, :], -1).sum(axis=2, dtype=jnp.int32).ravel()


@ptx.with_twin(_rank_twin)
def rank_in_warp(keys: Array) -> Array:
    """For each thread, how many earlier threads of its warp hold the same key."""
    return ptx.elementwise(
        ".reg .b32 same, earlier; match.any.sync.b32 same, $1, -1; mov.u32 earlier, %lanemask_lt;"
        "and.b32 same, same, earlier; popc.b32 $0, same;",
        keys,
        EACH_THREAD,
    )


@ptx.with_twin(lambda x: x.reshape(WARPS, WARP).cumsum(axis=1).ravel())
def _warp_cumsum(x: Array) -> Array:
    rounds = "".join(
        f"shfl.sync.up.b32 other|exists, total, {distance}, 0, -1; @exists add.s32 total, total, other;"
        for distance in (1, 2, 4, 8, 16)
    )
    return ptx.elementwise(
        f".reg .b32 total, other; .reg .pred exists; mov.b32 total, $1; {rounds} mov.b32 $0, total;",
        x,
        EACH_THREAD,
    )


def chunk_indices(length: int) -> list[Array]:
    """Cuts `range(length)` into a chunk for each thread. Array j has each chunk's j-th index."""
    chunk = pl.cdiv(length, THREADS)
    first = thread_index() * chunk
    return [first + j for j in range(chunk)]


def sums_before(values: Sequence[Array], warp_totals: Ref) -> list[Array]:
    """The exclusive prefix sum of values laid out as `chunk_indices`. `warp_totals` is SMEM int32[4]."""
    thread = thread_index()
    *before, total = itertools.accumulate(values, initial=jnp.zeros_like(thread))
    through = _warp_cumsum(total)
    is_last_lane = thread & (WARP - 1) == WARP - 1
    store(warp_totals, (jnp.where(is_last_lane, thread >> 5, -1),), through, EACH_THREAD)
    sync()
    offset = through - total
    for warp in range(WARPS - 1):
        offset += jnp.where(thread >= (warp + 1) * WARP, warp_totals[warp], 0)
    return [offset + value for value in before]
