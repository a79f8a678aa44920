"""One slice's product on the fp8 matrix units, into registers that need no zeroing first.

`plgpu.wgmma` always adds to its accumulator. Block scales need a new one for every slice, and
clearing it would take as long as scaling it.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels._jax.mosaic_gpu import arith, ir, ref_type
from tpu_moe_kernels.gpu.common import ptx
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.ptx import Value, constant
from tpu_moe_kernels.gpu.hopper import async_gather
from tpu_moe_kernels.gpu.hopper.async_gather import TILE_BYTES
from tpu_moe_kernels.gpu.hopper.layout import SLAB, SLICE


def _twin(left: Ref, right: Ref, slice_: int = 0) -> Array:
    def multiply(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, left, right.at[:, pl.ds(slice_ * SLICE, SLICE)].transpose((1, 0)))
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((SLAB, right.shape[0]), jnp.float32))


@ptx.with_twin(_twin)
def fp8_product(left: Ref, right: Ref, slice_: int = 0) -> Array:
    """`left[64, 128]` times one slice of `right`, transposed."""
    height, depth = right.shape
    shape, count = (SLAB, height), height // 2
    text = ".reg .b64 a, b; wgmma.fence.sync.aligned;"
    # A descriptor has an address, the distance between groups of 8 rows, both over 16, and the swizzle.
    for i, (name, tiles_across) in enumerate({"a": 1, "b": depth // SLICE}.items()):
        text += f"mov.b64 {name}, {{${count + i}, {tiles_across * TILE_BYTES >> 4 | 1 << 30}}};"
    results = ",".join(f"${i}" for i in range(count))
    for adds in (0, 1, 1, 1):  # 32 bytes deep each
        text += (
            f"wgmma.mma_async.sync.aligned.m64n{height}k32.f32.e4m3.e4m3 {{{results}}}, a, b, {adds}, 1, 1;"
        )
        text += "add.s64 a, a, 2; add.s64 b, b, 2;"
    operand = ref_type(write=False, transforms=async_gather.swizzled(left.dtype))

    @plgpu.inline_mgpu(
        arg_types=(operand, operand),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.float32, layout=plgpu.Layout.WGMMA),
    )
    def run(_: Any, a: Value, b: Value) -> Any:
        addresses = ptx.address(a), arith.addi(ptx.address(b), constant(slice_ * TILE_BYTES))
        starts = [arith.shrui(arith.andi(address, constant(0x3FFFF)), constant(4)) for address in addresses]
        values = iter(
            ptx.emit(
                f"{text} wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
                *starts,
                results=[ir.F32Type.get()] * count,
            )
        )
        return ptx.from_registers(
            lambda _: ptx.vector_of([next(values), next(values)]), shape, plgpu.Layout.WGMMA, jnp.float32
        )

    return run(left, right)
