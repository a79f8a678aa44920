"""Mosaic GPU below Pallas, for the helpers that are written in PTX, and what differs between its versions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic_gpu import core as gpu_core
from jax._src.pallas.mosaic_gpu import lowering
from jax.experimental.mosaic.gpu import (
    FragmentedArray,
    c,
    ds,
    memref_slice,
    memref_transpose,
    warpgroup_barrier,
)
from jax.experimental.mosaic.gpu.fragmented_array import WGMMA_LAYOUT_ACC_32BIT
from jax.experimental.mosaic.gpu.utils import (
    bitcast,
    bytewidth,
    dtype_to_ir_type,
    inline_ptx,
    is_signed,
    is_smem_ref,
    memref_ptr,
    thread_idx,
)
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

__all__ = [
    "WGMMA_LAYOUT_ACC_32BIT",
    "FragmentedArray",
    "arith",
    "bitcast",
    "bytewidth",
    "c",
    "ds",
    "dtype_to_ir_type",
    "inline_ptx",
    "ir",
    "is_signed",
    "is_smem_ref",
    "llvm",
    "memref_ptr",
    "memref_slice",
    "memref_transpose",
    "thread_idx",
    "warpgroup_barrier",
]


def from_registers(registers: Any, layout: Any, dtype: Any) -> FragmentedArray:
    return FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed(dtype))


def ref_type(*, write: bool, transforms: tuple[Any, ...] = ()) -> plgpu.RefType:
    """The type of a ref given to `inline_mgpu`. From 0.12 a kernel's inputs must be declared read-only."""
    access = {"write": write} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(transforms, **access)


_barrier_address = Primitive("barrier_address")
_barrier_address.def_abstract_eval(lambda _: jax.core.ShapedArray((), jnp.int32))


@lowering.register_lowering_rule(_barrier_address, *gpu_core.WGxWG_SEMANTICS)
def _(_: Any, barriers: Any) -> Any:
    return llvm.ptrtoint(ir.IntegerType.get_signless(32), barriers[0].get_ptr())


def barrier_address(barriers: Any, index: jax.Array) -> jax.Array:
    """Where `barriers.at[index]` is in SMEM, for PTX: `inline_mgpu` does not take barriers."""
    return _barrier_address.bind(barriers) + 8 * index


_unmarked = Primitive("unmarked")
_unmarked.def_abstract_eval(lambda aval: aval.update(manual_axis_type=jax.sharding.ManualAxisType()))
mlir.register_lowering(_unmarked, lambda _, operand: [operand])


def without_varying_axes(array: jax.Array) -> jax.Array:
    """`array`, with `shard_map`'s record of the mesh axes that it varies over wiped from its type."""
    return _unmarked.bind(array) if jax.typeof(array).manual_axis_type.varying else array
