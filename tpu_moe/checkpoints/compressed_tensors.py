"""Which scheme a module has under compressed-tensors.

`ignore` comes first. Then a module takes the group that targets its exact name, or else the first regex
in alphabetical order that matches it, or else its class. Of two groups with one target, the later wins.
"""

import functools
import re
from dataclasses import dataclass

from tpu_moe.checkpoints import formats
from tpu_moe.checkpoints.fields import REQUIRED, Fields
from tpu_moe.checkpoints.formats import Block, Decoder
from tpu_moe.checkpoints.linear import Linear
from tpu_moe.checkpoints.schemes import (
    UNSUPPORTED,
    Scheme,
    SchemeFinder,
    block_setting,
    by_any_name,
    group_setting,
    setting,
)

CLASSES = ("Linear", "Module")  # torch.nn.Linear and its base
PACKED, NVFP4, MXFP4 = "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"
MXFP8 = "mxfp8-quantized"
FORMATS = {
    ("int", 4): [PACKED, "int-quantized", "naive-quantized"],
    ("int", 8): [PACKED, "int-quantized", "naive-quantized"],
    ("float", 4): [NVFP4, MXFP4],
    ("float", 8): ["float-quantized", "naive-quantized", MXFP8],
}
"""The formats that can hold each type and width of weight."""


@dataclass
class Targets:
    """Module names, "re:" patterns and class names, each with the object that lists it."""

    names: dict[str, Fields]
    patterns: dict[str, re.Pattern[str]]

    @staticmethod
    def listed_in(owners: list[Fields], name: str, default: object = ()) -> "Targets":
        names = {target: owner for owner in owners for target in owner.list_of(name, str, default)}
        regexes = sorted(target for target in names if target.startswith("re:"))
        return Targets(names, {target: names[target].regex(name, target[3:]) for target in regexes})

    def by_name(self, module: str) -> Fields | None:
        matches = (target for target, pattern in self.patterns.items() if pattern.match(module))
        return self.names.get(module) or next((self.names[target] for target in matches), None)

    def by_class(self) -> Fields | None:
        return next((self.names[name] for name in CLASSES if name in self.names), None)


def compressed_tensors(settings: Fields) -> SchemeFinder:
    _check_only_quantised(settings)
    if settings.get("quantization_config") is not None:
        settings = settings.child("quantization_config")
    known = sorted({format for possible in FORMATS.values() for format in possible})
    model_format = setting(settings, "format", [*known, "mixed-precision", "dense"], "dense")
    groups = settings.child("config_groups")
    targets = Targets.listed_in([groups.child(name, REQUIRED) for name in groups], "targets", REQUIRED)
    ignored = Targets.listed_in([settings], "ignore")
    has_named_targets = bool(targets.names.keys() - CLASSES)
    decoder_of = functools.cache(lambda group: _decoder(group, model_format))

    def scheme_of(linear: Linear) -> Scheme:
        if ignored.by_name(linear.name) or ignored.by_class():
            return Scheme(None, f"the config's {settings.key('ignore')} excludes it")
        group = by_any_name(linear, targets.by_name, groups.path) if has_named_targets else None
        group = group or targets.by_class()
        if group is None:
            return Scheme(None, f"none of the config's {groups.path} targets it")
        if group.get("weights") is None:
            return Scheme(None, f"the config's {group.path} targets it and quantises no weights")
        # The library quantises only nn.Linear, which a stack of experts is not.
        may_be_skipped = linear.stack is not None or (
            linear.may_be_floats and any(map(ignored.by_name, linear.aliases))
        )
        return Scheme(decoder_of(group), f"the config's {group.path} targets it", may_be_skipped)

    return scheme_of


def _check_only_quantised(settings: Fields) -> None:
    settings.refuse("moe_sparsity_config", because=UNSUPPORTED)
    setting(settings.child("sparsity_config"), "format", ["dense"], "dense")
    transforms = settings.child("transform_config").child("config_groups")
    for transform in map(transforms.child, transforms):
        for use in transform.list_of("apply", dict):
            if Fields(use, transform.key("apply")).text("location").lower() in ("input", "output"):
                raise ValueError(
                    "the config's transform_config rotates activations, an unknown quantisation; "
                    "load a release of the model without it"
                )


def _decoder(group: Fields, model_format: str) -> Decoder:
    weights = group.child("weights")
    kind = setting(weights, "type", ["int", "float"], "int")
    bits = setting(weights, "num_bits", [4, 8], 8)
    setting(weights, "dynamic", [False], False)
    strategy, block = _strategy(weights)
    possible = FORMATS[kind, bits]
    default = model_format if model_format in possible else _implied_format(group, kind, bits, block)
    format = setting(group, "format", possible, default)

    if format in (NVFP4, MXFP4, MXFP8):
        setting(weights, "group_size", [16 if format == NVFP4 else 32])
    if format != NVFP4 and strategy == "tensor_group":
        raise weights.error("strategy", UNSUPPORTED)
    if kind == "float":
        setting(weights, "symmetric", [True], True)
        grouped: dict[str, Decoder] = {
            NVFP4: formats.compressed_nvfp4,
            MXFP4: formats.compressed_mxfp4,
            MXFP8: formats.MXFP8,
        }
        return grouped.get(format) or formats.Fp8(block)

    is_symmetric = weights.flag("symmetric", True)
    if format == PACKED and not is_symmetric and strategy not in ("group", "channel"):
        raise weights.error("strategy", "packed zero points need 'group' or 'channel'")
    order = setting(weights, "actorder", [False, "weight", "static", True, "group", "dynamic"], False)
    return formats.CompressedIntegers(
        bits, block, format == PACKED, is_symmetric, has_act_order=order in (True, "group", "dynamic")
    )


def _strategy(weights: Fields) -> tuple[str, Block]:
    size = group_setting(weights, "group_size", None)
    implied = "group" if size else "tensor" if weights.get("group_size") is None else "channel"
    strategy = setting(weights, "strategy", ["tensor", "channel", "group", "tensor_group", "block"], implied)
    if (size is not None) != (strategy in ("group", "tensor_group")):
        raise weights.error("group_size", f"that does not fit the strategy {strategy!r}, so correct one")
    if strategy == "block":
        return strategy, block_setting(weights, "block_structure")
    weights.refuse("block_structure", because=f"that does not fit the strategy {strategy!r}, so correct one")
    return strategy, formats.PER_TENSOR if strategy == "tensor" else (size, 1)


def _implied_format(group: Fields, kind: str, bits: int, block: Block) -> str:
    """What the library picks for a group that states no format."""
    if kind == "float" and bits == 8:
        has_exponents = group.child("weights").text("scale_dtype", "").endswith("uint8")
        return MXFP8 if has_exponents and block == (32, 1) else "float-quantized"
    if kind == "float":
        return NVFP4 if block[0] == 16 else MXFP4
    inputs = group.child("input_activations")
    if bits == 4 or not inputs.values:
        return PACKED
    is_int = setting(inputs, "type", ["int", "float"], "int") == "int"
    return PACKED if is_int and inputs.count("num_bits", 8) != 8 else "naive-quantized"
