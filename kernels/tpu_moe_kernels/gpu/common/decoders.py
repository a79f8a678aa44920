"""Turns packed codes into 16-bit floats in wgmma's register layout, exactly."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common import lanes, ptx
from tpu_moe_kernels.gpu.common.lanes import Ref

WORDS = lanes.row_per_warp(4)
OPERAND_SHAPE = (64, 64)
HEADROOM = 2.0**16
"""Keeps a scale finite when it also undoes a tiny float's exponent. Scales may be from 2**-109 to 2**10.

It is the ratio of the smallest bfloat16 to the smallest float32, so the accumulator loses nothing by it.
"""


def _both_halves(bits: int) -> Array:
    return jnp.uint32(bits * 0x10001)


def nibbles(words: Array, code_dtype: Any, dtype: Any) -> tuple[Array, int]:
    """A `[64, 64]` operand from 4-bit codes, and the constant by which every element is too large.

    Each shift and mask serves two codes, one in each half of a word.
    """
    info = jnp.finfo(dtype)
    if code_dtype == jnp.float4_e2m1fn:
        return _scale_up(_as_operand(_float4_pairs(words, dtype), dtype)), 0

    # At 2**nmant a float's last place is worth one, so a code in the low bits is simply added.
    base = (info.nmant + 1 - info.minexp) << info.nmant
    pairs = [_insert_nibbles(words >> jnp.uint32(4 * position), base) for position in range(4)]
    return _as_operand(pairs, dtype), 1 << info.nmant


def _float4_pairs(words: Array, dtype: Any) -> list[Array]:
    """With its bits at the low end of the exponent, a code is a tiny float, a power of two too small."""
    tops = [words << jnp.uint32(12 - 4 * position) for position in range(4)]
    drop = jnp.uint32(jnp.finfo(dtype).nexp - 2)
    return [(top & _both_halves(0x8000)) | ((top & _both_halves(0x7000)) >> drop) for top in tops]


def scaling_decoder(code_dtype: Any, offset: int) -> Callable[[Array, Array], Array]:
    """From words and scales to a bfloat16 `[64, 64]` operand: the codes times their scales, over `HEADROOM`.

    A code's bits are left as a tiny float, so one multiply-add converts, centres and scales two of them.
    Packing added `offset` to each code.
    """
    info, is_float = jnp.finfo(jnp.bfloat16), code_dtype == jnp.float4_e2m1fn
    gain: Any = 2.0**-info.minexp / HEADROOM
    if not is_float:
        # A byte's high nibble stays in place, 16 times too large. Its column has bit 3 set.
        is_high = lanes.iota(OPERAND_SHAPE, 0, plgpu.Layout.WGMMA) & 8 != 0
        gain *= 2**info.nmant
        gain = jnp.where(is_high, gain / 16, gain).astype(jnp.bfloat16)

    def decode(words: Array, scales: Array) -> Array:
        if is_float:
            pairs = _float4_pairs(words, jnp.bfloat16)
        else:
            pairs = [w & _both_halves(mask) for w in (words, words >> jnp.uint32(8)) for mask in (0x0F, 0xF0)]
        addends = scales * (-offset / HEADROOM)
        return _multiply_tiny(_as_operand(pairs, jnp.bfloat16), scales * gain, addends)

    return decode


def _multiply_tiny_twin(tiny: Array, factors: Array, addends: Array) -> Array:
    """XLA flushes subnormals to zero on a CPU, so this counts in units of the smallest."""
    bits = lax.bitcast_convert_type(tiny, jnp.uint16).astype(jnp.int32)
    exponent, fraction = (bits >> 7) & 0xFF, bits & 0x7F
    units = jnp.where(exponent == 0, fraction, (fraction + 0x80) << (exponent - 1)) * (1 - 2 * (bits >> 15))
    # A unit is 2**-133. The barrier keeps XLA from folding its two parts.
    left, right = lax.optimization_barrier((units * 2.0**-33, factors.astype(jnp.float32) * 2.0**-100))
    return (left * right + addends).astype(tiny.dtype)


@ptx.with_twin(_multiply_tiny_twin)
def _multiply_tiny(tiny: Array, factors: Array, addends: Array) -> Array:
    return ptx.multiply_add(tiny, factors, addends, plgpu.Layout.WGMMA)


def _scale_up_twin(tiny: Array) -> Array:
    """XLA flushes subnormals to zero on a CPU, so this reads the codes back."""
    bits = lax.bitcast_convert_type(tiny, jnp.uint16)
    codes = (bits >> 12) & 8 | (bits >> (jnp.finfo(tiny.dtype).nmant - 1)) & 7
    return lax.bitcast_convert_type(codes.astype(jnp.uint4), jnp.float4_e2m1fn).astype(tiny.dtype)


@ptx.with_twin(_scale_up_twin)
def _scale_up(tiny: Array) -> Array:
    return tiny * jnp.asarray(2.0 ** -jnp.finfo(tiny.dtype).minexp, tiny.dtype)


@ptx.with_twin(lambda words, base: words & _both_halves(15) | _both_halves(base))
def _insert_nibbles(words: Array, base: int) -> Array:
    """Mask and merge in one instruction, where the compiler would use two."""
    return ptx.elementwise(f"lop3.b32 $0, $1, 0x000F000F, {base * 0x10001:#x}, 0xEA;", words, WORDS)


def _as_operand_twin(pairs: Sequence[Array], dtype: Any) -> Array:
    elements = lax.bitcast_convert_type(jnp.stack(pairs), dtype)
    return jnp.einsum("puwgqve->wugvpqe", elements.reshape(2, 2, 4, 8, 4, 4, 2)).reshape(OPERAND_SHAPE)


@ptx.with_twin(_as_operand_twin)
def _as_operand(pairs: Sequence[Array], dtype: Any) -> Array:
    """Renames registers: a thread's word w of `pairs[p]` is its register `4 * w + p` of the operand."""

    @plgpu.inline_mgpu(
        arg_types=([WORDS] * 4,),
        return_type=plgpu.ShapeDtypeStruct(OPERAND_SHAPE, dtype, layout=plgpu.Layout.WGMMA),
    )
    def run(_: Any, arrays: Sequence[Any]) -> Any:
        registers = iter(
            [ptx.element(array, (0,) * array.registers.ndim, word) for word in range(4) for array in arrays]
        )
        return ptx.from_registers(lambda _: next(registers), OPERAND_SHAPE, plgpu.Layout.WGMMA, dtype)

    return run(list(pairs))


def bytes_(codes_ref: Ref, half: Array | int, dtype: Any) -> Array:
    """A `[64, 64]` operand from one half of `[64, 128]` int8 or fp8 codes."""
    codes = plgpu.load(codes_ref, layout=plgpu.Layout.WGMMA)
    if isinstance(half, int):
        return _widen(codes[:, half * 64 : (half + 1) * 64], dtype)
    return lax.cond(half == 0, lambda: _widen(codes[:, :64], dtype), lambda: _widen(codes[:, 64:], dtype))


def _widen(codes: Array, dtype: Any) -> Array:
    if codes.dtype == jnp.int8:
        return codes.astype(dtype)
    # Hopper converts fp8 to float16 only.
    halves = codes.astype(jnp.float16)
    return halves if dtype == jnp.float16 else halves.astype(jnp.float32).astype(dtype)


def holds_scales(dtype: Any, scale_dtype: Any) -> bool:
    """Whether `dtype` has every value of `scale_dtype`, in which uint8 stands for e8m0."""
    return scale_dtype in (dtype, jnp.float8_e4m3fn) or (dtype, scale_dtype) == (jnp.bfloat16, jnp.uint8)


def scaled(codes: Array, scales: Callable[[Callable[[Array], Array]], Array], scale_dtype: Any) -> Array:
    """The codes times their scales, rounded once. `scales(convert)` has each element's `convert(scale)`.

    A scale is never rounded first: a weight's scales are often alike, so their errors would add up.
    """
    dtype = codes.dtype
    if holds_scales(dtype, scale_dtype):
        return codes * scales(lambda scale: to_float32(scale).astype(dtype))
    if dtype == jnp.float16:  # the scale may be too small for it, though the products are not
        return (codes.astype(jnp.float32) * scales(to_float32)).astype(dtype)

    def upper(scale: Array) -> Array:
        return to_float32(scale).astype(dtype)

    def lower(scale: Array) -> Array:
        return (to_float32(scale) - upper(scale).astype(jnp.float32)).astype(dtype)

    return ptx.multiply_add(codes, scales(upper), codes * scales(lower), plgpu.Layout.WGMMA)


def to_float32(scale: Array) -> Array:
    if scale.dtype == jnp.uint8:  # e8m0 is float32's exponent, but for its two ends, which are never decoded
        return lax.bitcast_convert_type(scale.astype(jnp.uint32) << jnp.uint32(23), jnp.float32)
    return scale.astype(jnp.float32)


def integer(values: Array, offset: int, dtype: Any) -> Array:
    return (values.astype(jnp.int32) + offset).astype(jnp.float32).astype(dtype)
