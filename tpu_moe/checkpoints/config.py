"""What config.json says of one layer's block, read with transformers' order of precedence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tpu_moe import activations
from tpu_moe.checkpoints.families import FAMILIES, MULTIMODAL, Family
from tpu_moe.checkpoints.fields import REQUIRED, Fields
from tpu_moe.shapes import SIZE_NAMES, LayerShape
from tpu_moe_kernels.interface.operands import Activation, RouterOptions

HIDDEN_ACTS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


@dataclass(frozen=True, kw_only=True)
class BlockConfig:
    family: Family
    fields: Fields  # the layer's overrides, then the text model's fields, then the family's defaults
    quantization: Fields
    shape: LayerShape
    shared_width: int  # 0 with no shared expert
    options: RouterOptions
    activation: str | Activation


def block_config(config: Mapping[str, Any], layer: int) -> BlockConfig:
    top = Fields(config)
    top.refuse(
        "configuration_files",
        because="the version of transformers picks among them, so save the one you want as config.json",
    )
    family, text = _text_model(top)
    fields = text.over(Fields({"hidden_act": "silu", **family.settings}))
    if (overrides := _overrides(text, layer)) is not None:
        fields = overrides.over(fields)
    quantization = top.child("quantization_config")
    if not quantization.values:
        quantization = top.child("text_config").child("quantization_config")

    # The tensors must bear each size out, so another family's name for one is safe as a last resort.
    keys = {size: _size_key(fields, family.size_names.get(size, ()), SIZE_NAMES[size]) for size in SIZE_NAMES}
    shape = LayerShape(**{size: fields.count(key) for size, key in keys.items()})
    return BlockConfig(
        family=family,
        fields=fields,
        quantization=quantization,
        shape=shape,
        shared_width=_shared_width(family, fields, shape.intermediate),
        options=_router_options(family, fields, shape),
        activation=_activation(family, fields),
    )


def check_has_experts(config: BlockConfig, layer: int) -> None:
    """Refuses a layer that the config leaves out or makes dense: transformers would not use its experts."""
    fields, settings = config.fields, config.family.settings
    # DeepSeek and GLM store their draft layers after the last one.
    drafts = 0
    if "num_mtp_layers" in settings:
        drafts = fields.count(fields.first("num_nextn_predict_layers", "num_mtp_layers"), 0, at_least=0)
    if layer >= fields.count("num_hidden_layers", layer + 1) + drafts:
        raise fields.error("num_hidden_layers", f"layer {layer} is beyond it, so pass an earlier one")

    step = "interleave_moe_layer_step"
    is_dense = {
        "first_k_dense_replace": lambda name: layer < fields.count(name, at_least=0),
        "mlp_only_layers": lambda name: layer in fields.list_of(name, int),
        "decoder_sparse_step": lambda name: (layer + 1) % fields.count(name) > 0,
        "moe_layers": lambda name: layer not in fields.list_of(name, int),
        step: lambda name: fields.get("moe_layers") is None and (layer + 1) % fields.count(name) > 0,
    }
    for name in settings:
        if name in is_dense and fields.get(name) is not None and is_dense[name](name):
            raise fields.error(
                name, f"that makes layer {layer} dense, yet it has experts, so check that it belongs to them"
            )


def _text_model(top: Fields) -> tuple[Family, Fields]:
    """A multimodal model's block reads only `text_config`, and a text model's only the top level."""
    text, outer_type = top.child("text_config"), top.get("model_type")
    is_known = isinstance(outer_type, str) and outer_type in FAMILIES
    if not text.values or (is_known and outer_type not in MULTIMODAL):
        return _family(top), top
    top.refuse("per_layer_config", because="the layers are the text model's, so move it under text_config")
    if not is_known:
        return _family(text), text
    if text.get("model_type") is not None and _family(text) is not _family(top):
        raise text.error(
            "model_type", f"a {outer_type} model has a {outer_type}_text, so correct one of them"
        )
    return _family(top), text


def _family(fields: Fields) -> Family:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(
            f"the config's {fields.key('model_type')} is {model_type!r}, an unknown family; load one of "
            f"{', '.join(FAMILIES)}, or build tpu_moe.Experts from the model's arrays"
        )
    return FAMILIES[model_type]


def _overrides(text: Fields, layer: int) -> Fields | None:
    """The layer's entry in `per_layer_config`, whose keys may be padded with zeros."""
    entries, found = text.child("per_layer_config"), None
    for key in entries:
        if not (key.isascii() and key.isdecimal()):
            raise text.error("per_layer_config", f"write a layer's number in place of {key!r}")
        entry = entries.child(key, REQUIRED)
        if key.lstrip("0") != str(layer).lstrip("0"):
            continue
        if found is not None:
            raise text.error("per_layer_config", f"it lists layer {layer} twice, so remove one entry")
        if set(entry.list_of("skip", str)) - {"attention", "self_attn"}:
            raise entry.error("skip", "the layer may not run its block at all, so load another layer")
        entry.refuse("model_type", "quantization_config", because="set it for the whole model")
        found = entry
    return found


def _size_key(fields: Fields, own: tuple[str, ...], others: tuple[str, ...]) -> str:
    if own and fields.get(key := fields.first(*own)) is not None:
        return key
    return fields.first(*own, *others)


def _router_options(family: Family, fields: Fields, shape: LayerShape) -> RouterOptions:
    settings = family.settings
    for name in "scoring_func", "topk_method":
        if name in settings:
            fields.choice(name, [settings[name]])
    groups, candidates = None, shape.num_experts
    if "n_group" in settings and (count := fields.count("n_group", None)) is not None:
        if shape.num_experts % count:
            raise fields.error("n_group", f"write a divisor of the {shape.num_experts} experts")
        if (kept := fields.count("topk_group")) > count:
            raise fields.error("topk_group", f"write n_group, {count}, or less")
        groups, candidates = (count, kept), shape.num_experts // count * kept
    if shape.top_k > candidates:
        raise fields.error("num_experts_per_tok", f"the router picks among {candidates}, so write no more")
    return RouterOptions(
        top_k=shape.top_k,
        score=family.score,
        renormalize=fields.flag("norm_topk_prob", False)
        if "norm_topk_prob" in settings
        else family.renormalize,
        groups=groups,
        scale=fields.number("routed_scaling_factor") if "routed_scaling_factor" in settings else 1.0,
    )


def _activation(family: Family, fields: Fields) -> str | Activation:
    if "swiglu_limit" not in family.settings:
        return HIDDEN_ACTS[fields.choice("hidden_act", HIDDEN_ACTS)]
    if (limit := fields.number("swiglu_limit")) <= 0:
        raise fields.error("swiglu_limit", "write a positive number")
    return activations.SwigluOai(limit, fields.number("swiglu_alpha"))


def _shared_width(family: Family, fields: Fields, intermediate: int) -> int:
    if "shared_expert_intermediate_size" in family.settings:
        return fields.count("shared_expert_intermediate_size", at_least=0)
    if "n_shared_experts" in family.settings:
        return intermediate * fields.count("n_shared_experts", 0, at_least=0)
    return 0 if family.shared is None else intermediate
