"""A module's scheme, which the config decides, and the check of its tensors against it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpu_moe.checkpoints.fields import Fields
from tpu_moe.checkpoints.formats import Block, Decoder
from tpu_moe.checkpoints.linear import FLOATS, Linear, Parts
from tpu_moe.weights.quantized import Quantized

HostMatrix = np.ndarray | Quantized

UNSUPPORTED = "that is an unknown quantisation, so load a release of the model without it"

# Activations are quantised only on request, and then with scales of their own.
ACTIVATION_PARTS = {"input_scale", "input_global_scale", "input_zero_point", "activation_scale"}


@dataclass(frozen=True)
class Scheme:
    decoder: Decoder | None  # None for floats
    reason: str  # what in the config decides it, as a clause for messages
    may_be_skipped: bool = False  # the config cannot tell whether the quantiser left the module as floats


SchemeFinder = Callable[[Linear], Scheme]


def scheme_unless_listed(
    decoder: Decoder, key: str, *, is_listed: bool, may_be_skipped: bool = False
) -> Scheme:
    """For a method with one scheme, and under `key` a list of the modules that stay floats."""
    if is_listed:
        return Scheme(None, f"the config's {key} excludes it")
    return Scheme(decoder, f"the config's {key} does not exclude it", may_be_skipped)


def by_any_name(linear: Linear, lookup: Callable[[str], Fields | None], key: str) -> Fields | None:
    """The settings that the config has for a module, under its name in the file or under an alias."""
    found = {name: fields for name in (linear.name, *linear.aliases) if (fields := lookup(name)) is not None}
    first = next(iter(found), "")
    for name, fields in found.items():
        if fields.values != found[first].values:
            raise ValueError(
                f"the config's {key} gives different settings to {first} and {name}, which are names of one "
                "module; narrow its patterns"
            )
    return found.get(first)


def decode(linears: Sequence[Linear], scheme: Scheme) -> tuple[HostMatrix, np.ndarray | None]:
    """The matrices and the biases. Every tensor of the modules must be what the scheme calls for."""
    parts, linear = Parts(linears), linears[0]
    if not linear.parts.keys() - {"bias"}:
        raise parts.missing("weight")
    matrix = _floats(parts, scheme) if parts.dtype("weight") in FLOATS else _quantized(parts, scheme)
    if "weight_shape" in parts:
        # Packed words are padded, so their shape alone does not confirm the sizes.
        stated, sizes = parts.take("weight_shape", ["I32", "I64"], (2,)), [linear.outputs, linear.inputs]
        if faulty := parts.first_failing(stated == sizes):
            raise ValueError(
                f"{faulty.parts['weight_shape']} is {stated[(stated != sizes).any(axis=1)][0].tolist()}, but "
                f"config.json calls for {sizes}; check that it belongs to these weights"
            )
    bias = _bias(parts)
    if unknown := sorted(name for part, name in parts.left.items() if part not in ACTIVATION_PARTS):
        fault = "belongs to an unknown quantisation"
        if linear.role == "other":
            fault = "has no place in the block that config.json describes"
        raise ValueError(
            f"{unknown[0]} {fault}, and the result would be wrong without it; "
            "load another release of the model"
        )
    return matrix, bias


def _floats(parts: Parts, scheme: Scheme) -> np.ndarray:
    linear = parts.linear
    if scheme.decoder is not None and not scheme.may_be_skipped:
        raise ValueError(
            f"{linear.name} holds floats and should be quantised, as {scheme.reason}; "
            "exclude it in quantization_config, or use the config that came with these weights"
        )
    return parts.take("weight", FLOATS, (linear.outputs, linear.inputs)).mT


def _quantized(parts: Parts, scheme: Scheme) -> Quantized:
    linear = parts.linear
    if scheme.decoder is None:
        raise ValueError(
            f"{linear.name} has {', '.join(linear.parts)} and no float weight, but {scheme.reason}; "
            "use the config that came with these weights"
        )
    return scheme.decoder(parts)


def _bias(parts: Parts) -> np.ndarray | None:
    linear = parts.linear
    if not linear.has_bias and "bias" not in parts:
        return None
    bias = parts.take("bias", FLOATS, (linear.outputs,))
    if linear.has_bias:
        return bias
    if faulty := parts.first_failing(bias == 0):  # some GPTQ writers give every module a bias of zeros
        raise ValueError(
            f"{faulty.parts['bias']} has no place in the block that config.json describes, which has no "
            "biases; check that its model_type belongs to these weights"
        )
    return None


def setting(settings: Fields, name: str, known: list[Any], default: Any = None) -> Any:
    """A quantisation setting that must be one of `known`. Strings may be in either case."""
    given = default if settings.get(name) is None else settings.get(name)
    value = given.lower() if isinstance(given, str) else given
    if not any(type(value) is type(option) and value == option for option in known):
        raise ValueError(
            f"the config's {settings.key(name).removesuffix(f'.{name}')} has {name} {given!r}, an unknown "
            f"quantisation; load a release of the model with {' or '.join(map(repr, known))}"
        )
    return value


def block_setting(settings: Fields, name: str) -> Block:
    size = settings.list_of(name, int)
    if len(size) != 2 or min(size) < 1:
        raise settings.error(name, "write [outputs, inputs], as in [128, 128]")
    return size[1], size[0]


def group_setting(settings: Fields, name: str, default: int | None) -> int | None:
    """None for one group, which configs write as -1."""
    size = settings.count(name, default, at_least=-1)
    if size == 0:
        raise settings.error(name, "write a positive integer, or -1 for one group")
    return None if size == -1 else size
