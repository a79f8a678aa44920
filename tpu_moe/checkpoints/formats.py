"""From a checkpoint's tensors to one `[inputs, outputs]` matrix in NumPy. No value is rounded again.

Unless a format says otherwise, tensors are `[outputs, inputs]`, and the first of the values that share
a word is in its lowest bits.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from tpu_moe.checkpoints.files import Checkpoint
from tpu_moe.checkpoints.linear import FLOATS, Linear, Parts
from tpu_moe.pytree import assemble
from tpu_moe.quantization import Quantized
from tpu_moe.shapes import config_count

HostMatrix = np.ndarray | Quantized
Decoder = Callable[[Parts], Quantized]
Block = tuple[int, int]  # the (inputs, outputs) that share a scale
Settings = Mapping[str, Any]

# Activations are quantised only on request, and then with scales of their own.
UNUSED_PARTS = {"input_scale", "input_global_scale", "input_zero_point", "activation_scale", "weight_shape"}
UNSIGNED = {4: jnp.uint4, 8: jnp.uint8}
SIGNED = {4: jnp.int4, 8: jnp.int8}


def decode(linear: Linear, decoder: Decoder) -> tuple[HostMatrix, np.ndarray | None]:
    """The matrix and the bias. Every quantiser leaves some modules as floats."""
    parts = Parts(linear)
    matrix: HostMatrix
    if parts.dtype("weight") not in FLOATS:
        matrix = decoder(parts)
    elif linear.input_first:
        matrix = parts.take("weight", FLOATS, (linear.inputs, linear.outputs))
    else:
        matrix = parts.take("weight", FLOATS, (linear.outputs, linear.inputs)).T
    bias = parts.take("bias", FLOATS, (linear.outputs,)) if "bias" in parts else None
    if unknown := sorted(name for part, name in parts.left.items() if part not in UNUSED_PARTS):
        raise ValueError(
            f"{unknown[0]} belongs to an unknown quantisation, and the result would be wrong without it; "
            "load another release of the model"
        )
    return matrix, bias


def decoder_of(checkpoint: Checkpoint) -> Decoder:
    settings = checkpoint.config.get("quantization_config")
    if not settings:
        return _undeclared
    method = settings.get("quant_method") if isinstance(settings, Mapping) else settings
    if method is None and "quant_algo" in settings:
        method = "modelopt"
    if not isinstance(method, str) or method.lower() not in METHODS:
        raise ValueError(
            f"the config's quant_method is {method!r}, an unknown quantisation; "
            f"load a release of the model in floats, or in one of {', '.join(METHODS)}"
        )
    return METHODS[method.lower()](settings)


def _undeclared(parts: Parts) -> Quantized:
    linear = parts.linear
    if not linear.parts:
        raise parts.missing("weight")
    if settings := linear.checkpoint.model_optimizer_settings:
        return _modelopt(settings)(parts)
    raise ValueError(
        f"{linear.name} has {', '.join(linear.parts)} and no float weight, but config.json has no "
        "quantization_config; use the config that came with these weights"
    )


def _fp8(settings: Settings) -> Decoder:
    size = settings.get("weight_block_size")
    block = None if size is None else _block_of("weight_block_size", size)

    def decoder(parts: Parts) -> Quantized:
        # weight_scale_inv is a multiplier, like weight_scale.
        name = "weight_scale" if "weight_scale" in parts else "weight_scale_inv"
        return _bytes(parts, "F8_E4M3", block or (parts.inputs, parts.outputs), name)

    return decoder


def _fp8_per_channel(settings: Settings) -> Decoder:
    return lambda parts: _bytes(parts, "F8_E4M3", (parts.inputs, 1))


def _gptq(settings: Settings) -> Decoder:
    """`qweight[inputs / per word, outputs]`; `scales` and `qzeros` are `[groups, outputs]`."""
    bits = _setting(settings, "bits", [4, 8])
    layout = "checkpoint_format" if "checkpoint_format" in settings else "format"
    zeros_less_one = _setting(settings, layout, ["gptq", "gptq_v2"], "gptq") == "gptq"
    is_symmetric = _setting(settings, "sym", [True, False], True)
    has_act_order = _setting(settings, "desc_act", [True, False], False)
    group_size = _group_size(settings)

    def decoder(parts: Parts) -> Quantized:
        inputs, outputs, name = parts.inputs, parts.outputs, parts.linear.name
        block = group_size or inputs, 1
        groups = _blocks(inputs, block[0])
        words = parts.take("qweight", ["I32"], (_blocks(inputs * bits, 32), outputs))
        values = _unpack(words[..., None], bits).swapaxes(1, 2).reshape(-1, outputs)[:inputs]
        scale = parts.take("scales", FLOATS, (groups, outputs))
        zeros = parts.take("qzeros", ["I32"], (groups, _blocks(outputs * bits, 32))).view(np.uint32)
        if zeros_less_one:
            # Writers subtract from the whole word, so a zero point of 0 has borrowed from its neighbour.
            zeros = zeros + np.uint32(0xFFFFFFFF // (2**bits - 1))
        zero_point = _unpack(zeros, bits)[:, :outputs]

        group_index = _group_index(parts, "g_idx", block[0])
        if group_index is not None and not has_act_order:
            if (np.diff(group_index) < 0).any():
                raise ValueError(f"{name}.g_idx is in act-order; set desc_act to true in config.json")
            group_index = None
        if not is_symmetric:
            return _integers(values, bits, scale, block, zero_point, group_index)
        if (zero_point != 2 ** (bits - 1)).any():
            raise ValueError(
                f"{name}.qzeros is not symmetric; correct sym or checkpoint_format in config.json"
            )
        return _integers(values, bits, scale, block, None, group_index)

    return decoder


def _awq(settings: Settings) -> Decoder:
    """`qweight[inputs, outputs / 8]`, whose nibbles hold the outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    _setting(settings, "bits", [4], 4)
    _setting(settings, "version", ["gemm"], "gemm")
    _setting(settings, "zero_point", [True], True)
    group_size = _group_size(settings)

    def decoder(parts: Parts) -> Quantized:
        def nibbles(part: str, rows: int) -> np.ndarray:
            words = parts.take(part, ["I32"], (rows, _blocks(parts.outputs, 8)))
            in_order = _unpack(words, 4).reshape(rows, -1, 2, 4).swapaxes(2, 3)
            return in_order.reshape(rows, -1)[:, : parts.outputs]

        block = group_size or parts.inputs, 1
        groups = _blocks(parts.inputs, block[0])
        values = nibbles("qweight", parts.inputs)
        scale = parts.take("scales", FLOATS, (groups, parts.outputs))
        return _integers(values, 4, scale, block, nibbles("qzeros", groups))

    return decoder


def _gpt_oss_mxfp4(settings: Settings) -> Decoder:
    def decoder(parts: Parts) -> Quantized:
        grid = parts.outputs, _blocks(parts.inputs, 32)
        packed = parts.take("blocks", ["U8"], (*grid, 16)).reshape(parts.outputs, -1)
        scale = parts.take("scales", ["U8"], grid).view(jnp.float8_e8m0fnu)
        return _quantized(_unpack(packed, 4).view(jnp.float4_e2m1fn).T[: parts.inputs], scale.T, (32, 1))

    return decoder


def _modelopt(settings: Settings) -> Decoder:
    if _setting(settings, "quant_algo", ["nvfp4", "fp8"]) == "fp8":
        return _fp8({})
    return lambda parts: _fp4(parts, "weight", 16, _scalar(parts, "weight_scale_2"))


def _compressed_tensors(settings: Settings) -> Decoder:
    transforms = (settings.get("transform_config") or {}).get("config_groups", {}).values()
    if any(use["location"] in ("input", "output") for group in transforms for use in group["apply"]):
        raise ValueError(
            "the config's transform_config rotates activations, an unknown quantisation; "
            "load a release of the model without it"
        )
    schemes = [group.get("weights") for group in (settings.get("config_groups") or {}).values()]

    def decoder(parts: Parts) -> Quantized:
        # Groups name their targets after transformers' modules, which need not be the names in the file.
        # A scheme fixes the tensors' dtypes and shapes, so those tell which one applies.
        errors = []
        for scheme in filter(None, schemes):
            try:
                return _compressed_weight(scheme, parts)
            except ValueError as error:
                errors.append(str(error))
                parts.left = dict(parts.linear.parts)
        raise ValueError(". Or: ".join(dict.fromkeys(errors)) or "config_groups quantises no weights")

    return decoder


def _compressed_weight(scheme: Settings, parts: Parts) -> Quantized:
    inputs, outputs = parts.inputs, parts.outputs
    bits = _setting(scheme, "num_bits", [4, 8])
    is_float = _setting(scheme, "type", ["int", "float"], "int") == "float"
    strategy = _setting(scheme, "strategy", ["tensor", "channel", "group", "tensor_group", "block"])
    block = (_group_size(scheme) or inputs, 1) if strategy != "tensor" else (inputs, outputs)
    if strategy == "block":
        block = _block_of("block_structure", scheme.get("block_structure"))

    if is_float and bits == 4:
        # The global scale is stored as a divisor.
        global_scale = 1 / _scalar(parts, "weight_global_scale") if strategy == "tensor_group" else None
        return _fp4(parts, "weight_packed", block[0], global_scale)
    if is_float or (bits == 8 and "weight" in parts):
        return _bytes(parts, "F8_E4M3" if is_float else "I8", block)

    words = parts.take("weight_packed", ["I32"], (outputs, _blocks(inputs * bits, 32)))
    scale = _scales(parts, "weight_scale", FLOATS, block)
    zero_point = None
    if not scheme.get("symmetric", True):
        # Zero points are packed along the outputs, and carry the same offset as the values.
        zeros = parts.take("weight_zero_point", ["I32"], (_blocks(outputs * bits, 32), len(scale)))
        zero_point = _unpack(zeros.T, bits)[:, :outputs]
    group_index = _group_index(parts, "weight_g_idx", block[0])
    return _integers(_unpack(words, bits).T[:inputs], bits, scale, block, zero_point, group_index)


METHODS: dict[str, Callable[[Settings], Decoder]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8_per_channel,
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _gpt_oss_mxfp4,
    "modelopt": _modelopt,
}
"""By the config's `quant_method`."""


def _quantized(values: np.ndarray, scale: np.ndarray, block: Block, **others: np.ndarray | None) -> Quantized:
    """One matrix, with no expert axis and with its arrays still on the host."""
    fields = dict.fromkeys(["zero_point", "group_index", "global_scale"]) | others
    return assemble(Quantized, values=values, scale=scale, block_shape=block, **fields)


def _bytes(parts: Parts, dtype: str, block: Block, scale: str = "weight_scale") -> Quantized:
    values = parts.take("weight", [dtype], (parts.outputs, parts.inputs))
    return _quantized(values.T, _scales(parts, scale, FLOATS, block), block)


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
    block: Block,
    zero_point: np.ndarray | None,
    group_index: np.ndarray | None = None,
) -> Quantized:
    """From unsigned codes. With no zero point they stand for `code - 2^(bits-1)`: the top bit flips."""
    if zero_point is None:
        values = (codes ^ np.uint8(1 << (bits - 1))).view(SIGNED[bits])
    else:
        values, zero_point = codes.view(UNSIGNED[bits]), zero_point.view(UNSIGNED[bits])
    return _quantized(values, scale, block, zero_point=zero_point, group_index=group_index)


def _unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """The 4- or 8-bit fields along the last axis, each in a byte."""
    fields = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return fields
    pairs = fields.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def _scales(parts: Parts, part: str, dtypes: Any, block: Block) -> np.ndarray:
    grid = _blocks(parts.outputs, block[1]), _blocks(parts.inputs, block[0])
    squeezed = [grid[:1]] * (grid[1] == 1) + [()] * (grid == (1, 1))
    return parts.take(part, dtypes, grid, *squeezed).T


def _scalar(parts: Parts, part: str) -> np.ndarray:
    return parts.take(part, FLOATS, (), (1,)).astype(np.float32)


def _group_index(parts: Parts, part: str, group: int) -> np.ndarray | None:
    if part not in parts:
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


def _block_of(name: str, size: Any) -> Block:
    if not isinstance(size, list) or len(size) != 2:
        raise ValueError(f"the config's {name} is {size!r}; it should be [outputs, inputs], as in [128, 128]")
    return config_count(name, size[1]), config_count(name, size[0])


def _group_size(settings: Settings) -> int | None:
    """None for one group."""
    size = settings.get("group_size")
    return None if size in (None, -1) else config_count("group_size", size)


def _setting(settings: Settings, name: str, known: list[Any], default: Any = None) -> Any:
    value = default if settings.get(name) is None else settings[name]
    if (value.lower() if isinstance(value, str) else value) not in known:
        raise ValueError(
            f"the config's quantization_config has {name} {value!r}, an unknown quantisation; "
            f"load a release of the model with {' or '.join(map(repr, known))}"
        )
    return value.lower() if isinstance(value, str) else value
