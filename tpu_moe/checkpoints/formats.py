"""From a checkpoint's tensors to one `[inputs, outputs]` matrix in NumPy. No value is rounded again.

Unless a format says otherwise, tensors are `[outputs, inputs]`, and the first of the values that share
a word is in its lowest bits.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from tpu_moe.checkpoints.linear import FLOATS, Linear, Parts
from tpu_moe.weights.quantized import Quantized

Decoder = Callable[[Parts], Quantized]
Block = tuple[int | None, int | None]  # the (inputs, outputs) that share a scale; None is the whole axis

PER_TENSOR: Block = None, None
PER_CHANNEL: Block = None, 1
UNSIGNED = {4: jnp.uint4, 8: jnp.uint8}
SIGNED = {4: jnp.int4, 8: jnp.int8}


@dataclass(frozen=True)
class Fp8:
    block: Block

    def __call__(self, parts: Parts) -> Quantized:
        block = _sized(self.block, parts)
        values = parts.take("weight", ["F8_E4M3"], (parts.outputs, parts.inputs))
        # weight_scale_inv is a multiplier, like weight_scale.
        name = "weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"
        return _quantized(values.T, _scales(parts, name, FLOATS, block), block)


@dataclass(frozen=True)
class Gptq:
    """`qweight[inputs / per word, outputs]`; `scales` and `qzeros` are `[groups, outputs]`."""

    bits: int
    group_size: int | None
    is_symmetric: bool
    has_act_order: bool
    zeros_less_one: bool

    def __call__(self, parts: Parts) -> Quantized:
        inputs, outputs, name, bits = parts.inputs, parts.outputs, parts.linear.name, self.bits
        block = _sized((self.group_size, 1), parts)
        groups = _blocks(inputs, block[0])
        words = parts.take("qweight", ["I32"], (_blocks(inputs * bits, 32), outputs))
        values = _unpack(words[..., None], bits).swapaxes(1, 2).reshape(-1, outputs)[:inputs]
        scale = parts.take("scales", FLOATS, (groups, outputs))
        zeros = parts.take("qzeros", ["I32"], (groups, _blocks(outputs * bits, 32))).view(np.uint32)
        if self.zeros_less_one:
            # The ones were subtracted from whole words, with borrows between fields, so add to whole words.
            zeros = zeros + np.uint32(0xFFFFFFFF // (2**bits - 1))
        zero_point = _unpack(zeros, bits)[:, :outputs]

        group_index = _group_index(parts, "g_idx", block[0], required=self.has_act_order)
        if group_index is not None and not self.has_act_order:
            if (np.diff(group_index) < 0).any():
                raise ValueError(f"{name}.g_idx is in act-order; set desc_act to true in config.json")
            group_index = None
        if not self.is_symmetric:
            return _integers(values, bits, scale, block, zero_point, group_index)
        if (zero_point != 2 ** (bits - 1)).any():
            raise ValueError(
                f"{name}.qzeros is not symmetric; correct sym or checkpoint_format in config.json"
            )
        return _integers(values, bits, scale, block, None, group_index)


@dataclass(frozen=True)
class Awq:
    """`qweight[inputs, outputs / 8]`, whose nibbles hold the outputs 0, 2, 4, 6, 1, 3, 5, 7."""

    group_size: int | None

    def __call__(self, parts: Parts) -> Quantized:
        def nibbles(part: str, rows: int) -> np.ndarray:
            words = parts.take(part, ["I32"], (rows, _blocks(parts.outputs, 8)))
            in_order = _unpack(words, 4).reshape(rows, -1, 2, 4).swapaxes(2, 3)
            return in_order.reshape(rows, -1)[:, : parts.outputs]

        block = _sized((self.group_size, 1), parts)
        groups = _blocks(parts.inputs, block[0])
        values = nibbles("qweight", parts.inputs)
        scale = parts.take("scales", FLOATS, (groups, parts.outputs))
        return _integers(values, 4, scale, block, nibbles("qzeros", groups))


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
            codes = _unpack(words, bits).T[:inputs]
        else:
            codes = _with_offset(parts.take("weight", ["I8"], (outputs, inputs))).T
        scale = _scales(parts, "weight_scale", FLOATS, block)
        zero_point = None
        if not self.is_symmetric and self.is_packed:
            # Zero points are packed along the outputs, and carry the same offset as the values.
            zeros = parts.take("weight_zero_point", ["I32"], (_blocks(outputs * bits, 32), len(scale)))
            zero_point = _unpack(zeros.T, bits)[:, :outputs]
        elif not self.is_symmetric:
            zero_point = _with_offset(_scales(parts, "weight_zero_point", ["I8"], block))
        group_index = _group_index(parts, "weight_g_idx", block[0], required=self.has_act_order)
        return _integers(codes, bits, scale, block, zero_point, group_index)


def gpt_oss_mxfp4(parts: Parts) -> Quantized:
    grid = parts.outputs, _blocks(parts.inputs, 32)
    packed = parts.take("blocks", ["U8"], (*grid, 16)).reshape(parts.outputs, -1)
    scale = parts.take("scales", ["U8"], grid).view(jnp.float8_e8m0fnu)
    return _quantized(_unpack(packed, 4).view(jnp.float4_e2m1fn).T[: parts.inputs], scale.T, (32, 1))


def compressed_mxfp4(parts: Parts) -> Quantized:
    return _fp4(parts, "weight_packed", 32, None)


def compressed_nvfp4(parts: Parts) -> Quantized:
    divisor = _scalar(parts, "weight_global_scale")
    # Beyond this range the reciprocal is infinite or zero, and zero would pass for a valid scale.
    if not 2.0**-126 <= abs(divisor) <= 2.0**126:
        raise ValueError(
            f"{parts.linear.parts['weight_global_scale']} is {divisor}, whose reciprocal is no normal "
            "float32; quantise the model again"
        )
    return _fp4(parts, "weight_packed", 16, 1 / divisor)


def model_optimizer_nvfp4(parts: Parts) -> Quantized:
    return _fp4(parts, "weight", 16, _scalar(parts, "weight_scale_2"))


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
    if linear.columns is not None and half % block and 2 * _blocks(half, block) == _blocks(2 * half, block):
        raise ValueError(
            f"{linear.name} joins gate and up, {half} outputs each, and does not say whether its blocks of "
            f"{block} start again at the up half; load a release that stores them apart"
        )


def _quantized(
    values: np.ndarray, scale: np.ndarray, block: tuple[int, int], **others: np.ndarray | None
) -> Quantized:
    """One matrix, with no expert axis and with its arrays still on the host."""
    return Quantized.unchecked(values, scale, block_shape=block, **others)


def _fp4(parts: Parts, part: str, group: int, global_scale: np.ndarray | None) -> Quantized:
    """NVFP4 if there is a global scale, and otherwise MXFP4."""
    packed = parts.take(part, ["U8"], (parts.outputs, _blocks(parts.inputs, 2)))
    if global_scale is None:
        scale = _scales(parts, "weight_scale", ["U8"], (group, 1)).view(jnp.float8_e8m0fnu)
    else:
        scale = _scales(parts, "weight_scale", ["F8_E4M3"], (group, 1))
    values = _unpack(packed, 4).view(jnp.float4_e2m1fn).T[: parts.inputs]
    return _quantized(values, scale, (group, 1), global_scale=global_scale)


def _integers(
    codes: np.ndarray,
    bits: int,
    scale: np.ndarray,
    block: tuple[int, int],
    zero_point: np.ndarray | None,
    group_index: np.ndarray | None = None,
) -> Quantized:
    """From unsigned codes. With no zero point they stand for `code - 2^(bits-1)`: the top bit flips."""
    if zero_point is None:
        values = (codes ^ np.uint8(1 << (bits - 1))).view(SIGNED[bits])
    else:
        values, zero_point = codes.view(UNSIGNED[bits]), zero_point.view(UNSIGNED[bits])
    return _quantized(values, scale, block, zero_point=zero_point, group_index=group_index)


def _with_offset(values: np.ndarray) -> np.ndarray:
    """int8 values as unsigned codes, `value + 128`."""
    return values.view(np.uint8) ^ np.uint8(128)


def _unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """The 4- or 8-bit fields along the last axis, each in a byte."""
    fields = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return fields
    pairs = fields.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def _scales(parts: Parts, part: str, dtypes: Collection[str], block: tuple[int, int]) -> np.ndarray:
    """One value for each block, as `[input blocks, output blocks]`. Writers may drop trailing axes of 1."""
    grid = _blocks(parts.outputs, block[1]), _blocks(parts.inputs, block[0])
    squeezed = [grid[:1]] * (grid[1] == 1) + [()] * (grid == (1, 1))
    return parts.take(part, dtypes, grid, *squeezed).T


def _scalar(parts: Parts, part: str) -> np.ndarray:
    return parts.take(part, FLOATS, (), (1,)).astype(np.float32)


def _group_index(parts: Parts, part: str, group: int, *, required: bool) -> np.ndarray | None:
    if part not in parts and (not required or group >= parts.inputs):
        return None
    index = parts.take(part, ["I32"], (parts.inputs,))
    if (np.sort(index) != np.arange(parts.inputs) // group).any():
        raise ValueError(
            f"{parts.linear.name}.{part} does not put {group} inputs in each group; "
            "check group_size in config.json"
        )
    return index if group < parts.inputs else None


def _blocks(size: int, block: int) -> int:
    return -(-size // block)
