"""Products of decoded operands with a few rows, by `mma.sync`.

With few rows, an SM's time goes to decoding. A warp's own matrix instruction has wgmma's register
layouts, but needs no fence or wait around each operand, which makes a tile about 15% quicker.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels._jax.mosaic_gpu import arith, ir, llvm, ref_type
from tpu_moe_kernels.gpu.common import ptx
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.ptx import Value, constant
from tpu_moe_kernels.gpu.hopper import async_gather
from tpu_moe_kernels.gpu.hopper.async_gather import SWIZZLE_BYTES, TILE_BYTES
from tpu_moe_kernels.gpu.hopper.gmm.weights import PART

MOST_ROWS = 16  # each warp reads all the rows from SMEM, so with more of them wgmma is quicker
LAYOUT = plgpu.Layout.WGMMA


def _twin(totals: Sequence[Array], operands: Sequence[Array], rows: Ref, part: Array | int) -> list[Array]:
    values = rows[pl.ds(0, totals[0].shape[1]), pl.ds(part * PART, PART)]
    return [
        total + jnp.dot(operand, values.T, preferred_element_type=jnp.float32)
        for total, operand in zip(totals, operands, strict=True)
    ]


@ptx.with_twin(_twin)
def add_products(
    totals: Sequence[Array], operands: Sequence[Array], rows: Ref, part: Array | int
) -> list[Array]:
    """Adds to each `total[64, height]` its `operand[64, 64]` times a part of `rows[:height]`, transposed."""
    shape, name = totals[0].shape, "bf16" if rows.dtype == jnp.bfloat16 else "f16"
    rows_type = ref_type(write=False, transforms=async_gather.swizzled(rows.dtype))

    @plgpu.inline_mgpu(
        arg_types=([LAYOUT] * len(totals), [LAYOUT] * len(totals), rows_type, ptx.SCALAR),
        return_type=[plgpu.ShapeDtypeStruct(shape, jnp.float32, layout=LAYOUT)] * len(totals),
    )
    def run(_: Any, totals: Sequence[Any], operands: Sequence[Any], memref: Value, part: Any) -> list[Any]:
        first = arith.addi(ptx.address(memref), arith.muli(ptx.element(part, ()), constant(TILE_BYTES)))
        tiles = [
            _load_tile(arith.addi(first, constant(tile * rows.shape[1] // PART * TILE_BYTES)))
            for tile in range(shape[1] // 8)
        ]

        def add(total: Any, operand: Any) -> Any:
            words = [llvm.bitcast(ptx.integer(32), pair) for pair in operand.registers.flat]
            pairs: list[Value] = []
            for tile, before in zip(tiles, total.registers.reshape(-1, 2), strict=True):
                sums: Sequence[Value] = [
                    llvm.extractelement(pair, constant(i)) for pair in before for i in (0, 1)
                ]
                for k in range(PART // 16):
                    sums = _multiply_add(name, words[4 * k : 4 * k + 4], tile[2 * k : 2 * k + 2], sums)
                pairs += ptx.vector_of(sums[:2]), ptx.vector_of(sums[2:])
            return ptx.from_registers(lambda _: pairs.pop(0), shape, LAYOUT, jnp.float32)

        return list(map(add, totals, operands))

    return run(list(totals), list(operands), rows, jnp.int32(part))


def _load_tile(address: Value) -> list[Value]:
    """A swizzled tile of 8 rows by 64 columns: a register for each 8 columns."""
    thread = ptx.thread_in_warpgroup()
    row, piece = arith.andi(thread, constant(7)), arith.andi(arith.shrui(thread, constant(3)), constant(3))
    start = arith.addi(address, arith.muli(row, constant(SWIZZLE_BYTES)))
    return [
        word
        for first_piece in (0, 4)
        for word in ptx.emit(
            "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];",
            arith.addi(
                start, arith.muli(arith.xori(arith.addi(piece, constant(first_piece)), row), constant(16))
            ),
            results=[ptx.integer(32)] * 4,
        )
    ]


def _multiply_add(name: str, a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]) -> Sequence[Value]:
    return ptx.emit(
        f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
        *a,
        *b,
        *c,
        results=[ir.F32Type.get()] * 4,
    )
