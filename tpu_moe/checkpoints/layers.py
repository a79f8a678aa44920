"""What config.json says of the layers: how many there are, and which have experts."""

from collections.abc import Callable
from typing import Any

from tpu_moe.checkpoints.family import Family
from tpu_moe.checkpoints.fields import Fields


def _entry_is(kind: type, *sparse: Any) -> Callable[[Fields, str, int], bool]:
    """For a list with an entry for each layer. Draft layers may lie beyond its end."""
    return lambda fields, key, layer: all(e in sparse for e in fields.list_of(key, kind)[layer : layer + 1])


def _by_frequency(fields: Fields, key: str, layer: int) -> bool:
    if isinstance(fields.get(key), list):
        return _entry_is(int, 1)(fields, key, layer)
    return layer % fields.count(key) == 0


def _is_enumerated(fields: Fields, key: str, layer: int) -> bool:
    if isinstance(fields.get(key), list):
        return layer in fields.list_of(key, int)
    return str(layer) in map(str.strip, fields.text(key).split(","))


def _by_step(fields: Fields, key: str, layer: int) -> bool:
    return (layer + 1) % fields.count(key) == 0


HAS_EXPERTS: dict[str, Callable[[Fields, str, int], bool]] = {
    "first_k_dense_replace": lambda fields, key, layer: layer >= fields.count(key, at_least=0),
    "mlp_only_layers": lambda fields, key, layer: layer not in fields.list_of(key, int),
    "decoder_sparse_step": _by_step,
    "interleave_moe_layer_step": _by_step,
    "moe_layers": lambda fields, key, layer: layer in fields.list_of(key, int),
    "moe_layers_enum": _is_enumerated,
    "moe_layer_freq": _by_frequency,
    "mlp_layer_types": _entry_is(str, "sparse"),
    "layer_types": _entry_is(str, "moe"),
    "layers_block_type": _entry_is(str, "moe"),
    "hybrid_override_pattern": lambda fields, key, layer: fields.text(key)[layer : layer + 1] in "E",
    "enable_moe_block": lambda fields, key, layer: fields.flag(key, False),
}
"""Whether a key lets a layer have experts."""


def count_layers(family: Family, fields: Fields) -> int | None:
    """Without the draft layers. Nemotron's list of layers wins over its count."""
    if "hybrid_override_pattern" in family.layer_keys:
        key = fields.first(*family.layer_keys)
        if fields.get(key) is not None:
            return len(fields.text(key) if key == "hybrid_override_pattern" else fields.list_of(key, str))
    return fields.count("num_hidden_layers", None)


def check_has_experts(family: Family, fields: Fields, layer: int, *, is_draft: bool) -> None:
    """Refuses a layer that the config leaves out or makes dense: transformers would not use its experts.

    `is_draft` is for a layer under `Family.draft_prefix`, which those keys do not cover.
    """
    if is_draft:
        return
    if (count := count_layers(family, fields)) is not None and layer >= count:
        # DeepSeek-V3 and GLM store their draft layers after the last one.
        drafts = 0
        if "draft_layers" in family.settings:
            drafts = fields.count(family.key(fields, "draft_layers"), 0, at_least=0)
        if layer >= count + drafts:
            raise fields.error("num_hidden_layers", f"layer {layer} is beyond it, so pass an earlier one")

    for key in family.layer_keys:
        if fields.get(key) is None:
            continue
        if not HAS_EXPERTS[key](fields, key, layer):
            raise fields.error(
                key, f"that makes layer {layer} dense, yet it has experts, so check that it belongs to them"
            )
        if key != "mlp_only_layers":  # it lists exceptions to the next key, where any other key overrides
            return


def is_hash_routed(family: Family, fields: Fields, layer: int) -> bool:
    if family.expert_table is None or layer >= (count_layers(family, fields) or layer + 1):
        return False
    if fields.get("mlp_layer_types") is None:
        return layer < fields.count("num_hash_layers", family.settings["num_hash_layers"], at_least=0)
    if (kind := fields.list_of("mlp_layer_types", str)[layer : layer + 1]) not in (["moe"], ["hash_moe"]):
        raise fields.error("mlp_layer_types", f"write 'moe' or 'hash_moe' for layer {layer}")
    return kind == ["hash_moe"]
