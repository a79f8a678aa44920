"""From a checkpoint's tensors to `[experts, inputs, outputs]` on the host. No value is rounded again.

Unless a format says otherwise, an expert's tensors are `[outputs, inputs]`, and the first of the values
that share a word is in its lowest bits.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from tpu_moe.checkpoints.linear import FLOATS, Linear, Parts
from tpu_moe.checkpoints.nibbles import Nibbles, in_every_byte, paired_rows, unpack
from tpu_moe.weights.quantized import Quantized

Decoder = Callable[[Parts], Quantized]
Block = tuple[int | None, int | None]  # the (inputs, outputs) that share a scale; None is the whole axis

PER_TENSOR: Block = None, None
PER_CHANNEL: Block = None, 1
EXPONENTS = ("F8_E8M0", "U8")  # scales that are powers of two, 2^(byte - 127)
UNSIGNED = {4: np.dtype(jnp.uint4), 8: np.dtype(jnp.uint8)}
SIGNED = {4: np.dtype(jnp.int4), 8: np.dtype(jnp.int8)}
FP4 = np.dtype(jnp.float4_e2m1fn)


@dataclass(frozen=True)
class Fp8:
    block: Block
    scale_dtypes: tuple[str, ...] = FLOATS
    may_be_per_tensor: bool = False  # the config leaves it open, and a single scale means one thing only

    def __call__(self, parts: Parts) -> Quantized:
        values = parts.take("weight", ["F8_E4M3"], (parts.outputs, parts.inputs))
        name, half = _scale_part(parts), parts.linear.columns
        shape = parts.shape(name)
        if self.block == PER_TENSOR and half is not None and half.step is None and shape == (2, 1):
            block = parts.inputs, parts.outputs // 2  # transformers gives gate and up a scale each
        elif self.may_be_per_tensor and shape is not None and math.prod(shape) == 1:
            block = _sized(PER_TENSOR, parts)
        else:
            block = _sized(self.block, parts)
        return _quantized(values.mT, _scales(parts, name, self.scale_dtypes, block), block)


MXFP8 = Fp8((32, 1), EXPONENTS)


@dataclass(frozen=True)
class Gptq:
    """`qweight[inputs / per word, outputs]`; `scales` and `qzeros` are `[groups, outputs]`."""

    bits: int
    group_size: int | None
    is_symmetric: bool
    has_act_order: bool
    zeros_less_one: bool

    def __call__(self, parts: Parts) -> Quantized:
        inputs, outputs, bits = parts.inputs, parts.outputs, self.bits
        block = _sized((self.group_size, 1), parts)
        groups = _blocks(inputs, block[0])
        words = parts.take("qweight", ["I32"], (_blocks(inputs * bits, 32), outputs))
        values = _fields(words, -2, inputs, bits, signed=self.is_symmetric)
        scale = parts.take("scales", FLOATS, (groups, outputs))
        zeros = parts.take("qzeros", ["I32"], (groups, _blocks(outputs * bits, 32))).view(np.uint32)
        if self.zeros_less_one:
            # The ones were subtracted from whole words, with borrows between fields, so add to whole words.
            zeros = zeros + np.uint32(0xFFFFFFFF // (2**bits - 1))

        group_index = _group_index(parts, "g_idx", block[0], required=self.has_act_order)
        if group_index is not None and not self.has_act_order:
            if faulty := parts.first_failing(np.diff(group_index) >= 0):
                raise ValueError(f"{faulty.name}.g_idx is in act-order; set desc_act to true in config.json")
            group_index = None
        if not self.is_symmetric:
            zero_point = _fields(zeros, -1, outputs, bits)
            return _quantized(values, scale, block, zero_point=zero_point, group_index=group_index)
        zero_codes = (unpack(zeros) if bits == 4 else np.ascontiguousarray(zeros).view(np.uint8))[
            ..., :outputs
        ]
        if faulty := parts.first_failing(zero_codes == 2 ** (bits - 1)):
            raise ValueError(
                f"{faulty.name}.qzeros is not symmetric; correct sym or checkpoint_format in config.json"
            )
        return _quantized(values, scale, block, group_index=group_index)


@dataclass(frozen=True)
class Awq:
    """`qweight[inputs, outputs / 8]`, whose nibbles hold the outputs 0, 2, 4, 6, 1, 3, 5, 7."""

    group_size: int | None

    def __call__(self, parts: Parts) -> Quantized:
        def codes(part: str, rows: int) -> Any:
            words = parts.take(part, ["I32"], (rows, _blocks(parts.outputs, 8))).view(np.uint32)
            return Nibbles(words, -1, UNSIGNED[4], _interleave_halves)[..., : parts.outputs]

        block = _sized((self.group_size, 1), parts)
        groups = _blocks(parts.inputs, block[0])
        values = codes("qweight", parts.inputs)
        scale = parts.take("scales", FLOATS, (groups, parts.outputs))
        return _quantized(values, scale, block, zero_point=codes("qzeros", groups))


@dataclass(frozen=True)
class CompressedIntegers:
    """compressed-tensors' integers: packed into words with an offset, or one int8 to a byte."""

    bits: int
    block: Block
    is_packed: bool
    is_symmetric: bool
    has_act_order: bool

    def __call__(self, parts: Parts) -> Quantized:
        inputs, outputs, bits, block = parts.inputs, parts.outputs, self.bits, _sized(self.block, parts)
        if self.is_packed:
            words = parts.take("weight_packed", ["I32"], (outputs, _blocks(inputs * bits, 32)))
            values = _fields(words.mT, -2, inputs, bits, signed=self.is_symmetric)
        else:
            values = self._from_bytes(parts, "weight", parts.take("weight", ["I8"], (outputs, inputs)).mT)
        scale = _scales(parts, "weight_scale", FLOATS, block)
        zero_point = None
        if not self.is_symmetric and self.is_packed:
            # Zero points are packed along the outputs, and carry the same offset as the values.
            zeros = parts.take("weight_zero_point", ["I32"], (_blocks(outputs * bits, 32), scale.shape[1]))
            zero_point = _fields(zeros.mT, -1, outputs, bits)
        elif not self.is_symmetric:
            zeros = _scales(parts, "weight_zero_point", ["I8"], block)
            zero_point = self._from_bytes(parts, "weight_zero_point", zeros)
        group_index = _group_index(parts, "weight_g_idx", block[0], required=self.has_act_order)
        return _quantized(values, scale, block, zero_point=zero_point, group_index=group_index)

    def _from_bytes(self, parts: Parts, part: str, values: np.ndarray) -> np.ndarray:
        """Signed values as they are; or, to go with a zero point, as the codes `value + 2^(bits-1)`."""
        offset = 2 ** (self.bits - 1)
        if self.bits == 4:
            in_range = (values.min(axis=(1, 2)) >= -offset) & (values.max(axis=(1, 2)) < offset)
            if faulty := parts.first_failing(in_range):
                raise ValueError(
                    f"{faulty.parts[part]} holds values beyond 4 bits; check num_bits in config.json"
                )
        if self.is_symmetric:
            return values.view(SIGNED[self.bits])
        return (values.view(np.uint8) + np.uint8(offset)).view(UNSIGNED[self.bits])


def gpt_oss_mxfp4(parts: Parts) -> Quantized:
    grid = parts.outputs, _blocks(parts.inputs, 32)
    packed = parts.take("blocks", ["U8"], (*grid, 16))
    scale = parts.take("scales", ["U8"], grid).view(jnp.float8_e8m0fnu)
    values = paired_rows(packed.reshape(len(packed), parts.outputs, -1).mT, FP4)[..., : parts.inputs, :]
    return _quantized(values, scale.mT, (32, 1))


def compressed_mxfp4(parts: Parts) -> Quantized:
    return _fp4(parts, "weight_packed", 32, ["U8"])


def deepseek_fp4(parts: Parts) -> Quantized:
    return _fp4(parts, "weight", 32, (*EXPONENTS, *FLOATS), code_dtypes=("I8", "U8"))


def compressed_nvfp4(parts: Parts) -> Quantized:
    divisor = _scalar(parts, "weight_global_scale")
    # Beyond this range the reciprocal is infinite or zero, and zero would pass for a valid scale.
    is_sound = (abs(divisor) >= 2.0**-126) & (abs(divisor) <= 2.0**126)
    if faulty := parts.first_failing(is_sound):
        raise ValueError(
            f"{faulty.parts['weight_global_scale']} is {divisor[~is_sound][0]}, whose reciprocal is no "
            "normal float32; quantise the model again"
        )
    return _fp4(parts, "weight_packed", 16, ["F8_E4M3"], 1 / divisor)


def model_optimizer_nvfp4(parts: Parts) -> Quantized:
    return _fp4(parts, "weight", 16, ["F8_E4M3"], _scalar(parts, "weight_scale_2"))


def _sized(block: Block, parts: Parts) -> tuple[int, int]:
    """The block in numbers. One far beyond the matrix is cut down, as kernels may pad to a whole block."""
    inputs, outputs = (
        size if wanted is None else min(wanted, 128 * _blocks(size, 128))
        for wanted, size in zip(block, (parts.inputs, parts.outputs), strict=True)
    )
    _check_halves(parts.linear, outputs)
    return inputs, outputs


def _check_halves(linear: Linear, block: int) -> None:
    """Refuses gate and up in one tensor if its scales would fit blocks that restart at the up half too."""
    half = linear.outputs // 2
    is_in_halves = linear.columns is not None and linear.columns.step is None
    if is_in_halves and half % block and 2 * _blocks(half, block) == _blocks(2 * half, block):
        raise ValueError(
            f"{linear.name} joins gate and up, {half} outputs each, and does not say whether its blocks of "
            f"{block} start again at the up half; load a release that stores them apart"
        )


def _quantized(values: Any, scale: np.ndarray, block: tuple[int, int], **others: Any) -> Quantized:
    """With its arrays still on the host, where 4-bit ones may be `Nibbles`."""
    return Quantized.unchecked(values, scale, block_shape=block, **others)


def _fp4(
    parts: Parts,
    part: str,
    group: int,
    scale_dtypes: Collection[str],
    global_scale: np.ndarray | None = None,
    code_dtypes: Collection[str] = ("U8",),
) -> Quantized:
    packed = parts.take(part, code_dtypes, (parts.outputs, _blocks(parts.inputs, 2))).view(np.uint8)
    scale = _scales(parts, _scale_part(parts), scale_dtypes, (group, 1))
    values = paired_rows(packed.mT, FP4)[..., : parts.inputs, :]
    return _quantized(values, scale, (group, 1), global_scale=global_scale)


def _fields(words: np.ndarray, axis: int, size: int, bits: int, *, signed: bool = False) -> Any:
    """The first `size` unsigned codes that int32 words hold along `axis`; `signed` subtracts `2^(bits-1)`."""
    cut = (..., slice(size), slice(None)) if axis == -2 else (..., slice(size))
    dtype = (SIGNED if signed else UNSIGNED)[bits]
    if bits == 4:
        fields = Nibbles(words.view(np.uint32), axis, dtype)
        return (replace(fields, recode=_flip_top_bits) if signed else fields)[cut]
    in_bytes = (words ^ in_every_byte(0x80, words.dtype) if signed else words)[..., None].view(dtype)
    shape = (len(words), -1, words.shape[2]) if axis == -2 else (*words.shape[:2], -1)
    return np.moveaxis(in_bytes, -1, axis).reshape(shape)[cut]


def _flip_top_bits(words: np.ndarray) -> np.ndarray:
    """Each nibble less 8, in two's complement."""
    return words ^ in_every_byte(0x88, words.dtype)


def _interleave_halves(words: np.ndarray) -> np.ndarray:
    """Each word's nibbles 0, 4, 1, 5, 2, 6, 3, 7: the middle bytes swap, then each half's middle nibbles."""
    for shift, mask in (8, 0x0000FF00), (4, 0x00F000F0):
        differences = words >> shift
        differences ^= words
        differences &= mask
        differences *= 1 + 2**shift
        words = np.bitwise_xor(words, differences, out=differences)
    return words


def _scales(parts: Parts, part: str, dtypes: Collection[str], block: tuple[int, int]) -> np.ndarray:
    """One value for each block, as `[input blocks, output blocks]`. Writers may drop trailing axes of 1."""
    grid = _blocks(parts.outputs, block[1]), _blocks(parts.inputs, block[0])
    squeezed: list[tuple[int, ...]] = [grid[:1]] * (grid[1] == 1) + [()] * (grid == (1, 1))
    if parts.linear.is_transposed and 1 in grid:  # fbgemm transposes a weight, but not always its scales
        squeezed.append(grid[::-1])
    scales = parts.take(part, dtypes, grid, *squeezed).mT
    return scales.view(jnp.float8_e8m0fnu) if scales.dtype == np.uint8 else scales


def _scale_part(parts: Parts) -> str:
    """Writers differ in the name alone: weight_scale_inv is a multiplier too."""
    return next(filter(parts.__contains__, ("weight_scale_inv", "scale")), "weight_scale")


def _scalar(parts: Parts, part: str) -> np.ndarray:
    return parts.take(part, FLOATS, (), (1,)).astype(np.float32)


def _group_index(parts: Parts, part: str, group: int, *, required: bool) -> np.ndarray | None:
    if part not in parts and (not required or group >= parts.inputs):
        return None
    index = parts.take(part, ["I32"], (parts.inputs,))
    if faulty := parts.first_failing(np.sort(index) == np.arange(parts.inputs, dtype=np.int32) // group):
        raise ValueError(
            f"{faulty.name}.{part} does not put {group} inputs in each group; check group_size in config.json"
        )
    return index if group < parts.inputs else None


def _blocks(size: int, block: int) -> int:
    return -(-size // block)
