"""Plumbing for the helpers that are written in PTX. Each such helper has a plain Pallas twin."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels._jax import mosaic_gpu as mgpu
from tpu_moe_kernels._jax.mosaic_gpu import arith, ir, llvm
from tpu_moe_kernels.gpu.common.interpreter import interpreting

Value = Any  # an MLIR value
Layout = Any  # a plgpu layout
SCALAR = plgpu.Layout.WG_SPLAT(())

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def with_twin(
    twin: Callable[..., Any],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Gives a helper a stand-in of the same meaning for the interpreter, which cannot run PTX."""

    def decorate(helper: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(helper)
        def choose(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            return (twin if interpreting() else helper)(*args, **kwargs)

        return choose

    return decorate


def integer(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def constant(value: int, bits: int = 32) -> Value:
    return mgpu.c(value, integer(bits))


def emit(text: str, *operands: Value, results: Sequence[Any] = ()) -> tuple[Value, ...]:
    """Emits PTX in a scope of its own. `$0`, `$1`, ... are the results and then the operands."""
    # The threads of a warp must reach a `.sync` instruction together, so it may not move into a branch.
    emitted = mgpu.inline_ptx(
        f"{{ {text} }}",
        *operands,
        result_types=list(results),
        has_side_effects=True,
        convergent=".sync" in text,
    )
    return tuple(emitted or ())


def statement(text: str, *scalars: Array) -> None:
    """PTX with no results, run by every thread of the warpgroup."""

    @plgpu.inline_mgpu(arg_types=(SCALAR,) * len(scalars))
    def run(_: Any, *values: Any) -> None:
        emit(text, *(element(value, ()) for value in values))

    run(*scalars)


@with_twin(lambda text: None)
def mark(text: str) -> None:
    """A comment in the PTX. The compiler does not merge code that ends in different marks."""
    statement(f"/* {text} */")


def elementwise(text: str, x: Array, layout: Layout) -> Array:
    """Applies to each 32-bit element of `x` the PTX that makes `$0` from `$1`, of the same type."""

    @plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    )
    def run(_: Any, values: Any) -> Any:
        def compute(register: tuple[int, ...]) -> Value:
            elements = [element(values, register, i) for i in range(values.registers[register].type.shape[0])]
            return vector_of([emit(text, e, results=[e.type])[0] for e in elements])

        return from_registers(compute, x.shape, layout, x.dtype)

    return run(x)


@with_twin(lambda a, b, c, layout: (a.astype(np.float32) * b + c).astype(a.dtype))
def multiply_add(a: Array, b: Array, c: Array, layout: Layout) -> Array:
    """`a * b + c` with one rounding, which Pallas does not promise."""

    @plgpu.inline_mgpu(
        arg_types=(layout,) * 3, return_type=plgpu.ShapeDtypeStruct(a.shape, a.dtype, layout=layout)
    )
    def run(_: Any, *arrays: Any) -> Any:
        return from_registers(
            lambda i: llvm.intr_fma(*(x.registers[i] for x in arrays)), a.shape, layout, a.dtype
        )

    return run(a, b, c)


def thread_in_warpgroup() -> Value:
    return arith.remui(mgpu.thread_idx(), constant(128))


def address(memref: Value) -> Value:
    """Where a ref starts: 32 bits in SMEM, 64 in GMEM."""
    bits = 32 if mgpu.is_smem_ref(memref) else 64
    return llvm.ptrtoint(integer(bits), mgpu.memref_ptr(memref))


def element(array: Any, register: tuple[int, ...], position: int = 0) -> Value:
    """One of this thread's elements of a fragmented array. A scalar has the same one everywhere."""
    if not array.shape:
        return array.registers.item()
    return llvm.extractelement(array.registers[register], constant(position))


def from_registers(
    make_register: Callable[[tuple[int, ...]], Value], shape: tuple[int, ...], layout: Layout, dtype: Any
) -> Any:
    """A fragmented array, built a register at a time. Only the bits of each register matter."""
    fragments = layout.to_mgpu()
    register_type = fragments.registers_element_type(mgpu.dtype_to_ir_type(dtype))
    registers = np.empty(fragments.registers_shape(shape), object)
    for register in np.ndindex(registers.shape):
        registers[register] = reinterpret(make_register(register), register_type)
    return mgpu.from_registers(registers, fragments, dtype)


def vector_of(values: Sequence[Value]) -> Value:
    vector = llvm.mlir_undef(ir.VectorType.get((len(values),), values[0].type))
    for position, value in enumerate(values):
        vector = llvm.insertelement(vector, value, constant(position))
    return vector


def reinterpret(value: Value, vector_type: Any) -> Value:
    """The same bits as a vector of another type."""
    if not isinstance(value.type, ir.VectorType):
        value = vector_of([value])
    return value if value.type == vector_type else mgpu.bitcast(value, vector_type)
