"""Moves whole blocks between registers and SMEM that is not tiled, and rows from there to GMEM.

`plgpu.load` and `ref[...] = ` would do, but Mosaic then searches for a tiling of the ref, which is slow
and may fail. An index here has a scalar or a `pl.ds` for each axis, and is not checked.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels._jax import mosaic_gpu as mgpu
from tpu_moe_kernels._jax.mosaic_gpu import arith, ir, ref_type
from tpu_moe_kernels.gpu.common import lanes, ptx
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.ptx import Layout, Value

Index = tuple[Any, ...]
NO_SWIZZLE = 16


def transforms(swizzle: int) -> tuple[Any, ...]:
    return () if swizzle == NO_SWIZZLE else (plgpu.SwizzleTransform(swizzle),)  # type: ignore[abstract]


def _starts(index: Index) -> list[Array]:
    return [jnp.asarray(i.start if isinstance(i, pl.Slice) else i, jnp.int32) for i in index]


def _window(memref: Value, index: Index, starts: Sequence[Any]) -> Value:
    offsets = [arith.index_castui(ir.IndexType.get(), ptx.element(start, ())) for start in starts]
    window = [
        mgpu.ds(o, int(i.size)) if isinstance(i, pl.Slice) else o for o, i in zip(offsets, index, strict=True)
    ]
    return mgpu.memref_slice(memref, tuple(window))


@ptx.with_twin(lambda ref, index, layout, swizzle=NO_SWIZZLE: ref[index])
def read(ref: Ref, index: Index, layout: Layout, swizzle: int = NO_SWIZZLE) -> Array:
    shape = tuple(int(i.size) for i in index if isinstance(i, pl.Slice))

    @plgpu.inline_mgpu(
        arg_types=(ref_type(write=False, transforms=transforms(swizzle)), [ptx.SCALAR] * len(index)),
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout=layout),
    )
    def run(_: Any, memref: Value, starts: Sequence[Any]) -> Any:
        return mgpu.FragmentedArray.load_untiled(
            _window(memref, index, starts),
            layout=layout.to_mgpu(),
            swizzle=swizzle,
            is_signed=mgpu.is_signed(ref.dtype),
            optimized=False,
        )

    return run(ref, _starts(index))


def _write_twin(
    ref: Ref, index: Index, values: Array, swizzle: int = NO_SWIZZLE, transpose: bool = False
) -> None:
    ref[index] = values.T if transpose else values


@ptx.with_twin(_write_twin)
def write(ref: Ref, index: Index, values: Array, swizzle: int = NO_SWIZZLE, transpose: bool = False) -> None:
    """`ref[index] = values`, or their transpose, for values in an accumulator's layout."""
    ref_and_index = ref_type(write=True, transforms=transforms(swizzle)), [ptx.SCALAR] * len(index)

    @plgpu.inline_mgpu(arg_types=(*ref_and_index, plgpu.Layout.WGMMA))
    def run(_: Any, memref: Value, starts: Sequence[Any], source: Any) -> None:
        target = _window(memref, index, starts)
        if transpose:
            target = mgpu.memref_transpose(target, (1, 0))
            if ref.dtype.itemsize == 4:  # `stmatrix` transposes only 16-bit pairs, so these go one by one
                source = source.to_layout(mgpu.WGMMA_LAYOUT_ACC_32BIT)
        source.store_untiled(target, swizzle=swizzle, optimized=False)

    run(ref, _starts(index), values)


def _send_twin(source: Ref, out: Ref, corner: tuple[Array, Array], shape: tuple[Array, int]) -> None:
    rows, columns = jnp.indices((source.shape[0], shape[1]), jnp.int32)
    index = jnp.where(rows < shape[0], corner[0] + rows, -1), corner[1] + columns
    lanes.store(out, index, source[...][:, : shape[1]], None, runs=True)


@ptx.with_twin(_send_twin)
def send_rows(source: Ref, out: Ref, corner: tuple[Array, Array], shape: tuple[Array, int]) -> None:
    """Starts to copy the first `shape` of `source` to `corner` of `out`, as far as that reaches.

    TMA's tiles have a fixed height, so each row is a copy of its own, in whole runs of 16 bytes.
    """
    (first_row, first_column), (count, columns), size = corner, shape, out.dtype.itemsize
    length = jnp.minimum(columns, out.shape[1] - first_column) * size

    @plgpu.inline_mgpu(arg_types=(ref_type(write=False), ref_type(write=True), [ptx.SCALAR] * 4))
    def run(_: Any, source_memref: Value, out_memref: Value, scalars: Sequence[Any]) -> None:
        # A warp starts its copies one by one, so the rows are dealt out over the warps.
        ptx.emit(
            ".reg .b32 row, warp, from; .reg .b64 to; .reg .pred wanted;"
            "shr.u32 warp, $0, 5; and.b32 row, $0, 31; mad.lo.u32 row, row, 4, warp;"
            f"setp.lt.s32 wanted, row, $4; mad.lo.u32 from, row, {source.shape[1] * size}, $1;"
            f"add.u32 row, row, $3; setp.lt.and.u32 wanted, row, {out.shape[0]}, wanted;"
            f"mad.wide.u32 to, row, {out.shape[1] * size}, $2; mad.wide.u32 to, $5, {size}, to;"
            "@wanted cp.async.bulk.global.shared::cta.bulk_group [to], [from], $6;"
            "cp.async.bulk.commit_group;",
            ptx.thread_in_warpgroup(),
            ptx.address(source_memref),
            ptx.address(out_memref),
            *(ptx.element(scalar, ()) for scalar in scalars),
        )

    run(source, out, [first_row, count, first_column, length])


@ptx.with_twin(lambda: None)
def wait_for_sent_rows() -> None:
    """Waits until this warpgroup's `send_rows` have read their source."""
    ptx.statement("cp.async.bulk.wait_group.read 0;")
    lanes.sync()
