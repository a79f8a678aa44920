"""What config.json says of one layer's block, read with transformers' order of precedence."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tpu_moe import activations
from tpu_moe.checkpoints.families import FAMILIES, MULTIMODAL
from tpu_moe.checkpoints.family import Family
from tpu_moe.checkpoints.fields import REQUIRED, Fields
from tpu_moe.checkpoints.layers import is_hash_routed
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
    model_width: int
    shape: LayerShape  # of the routed experts, whose rows are narrower than the model's if `is_latent`
    is_latent: bool
    has_latent_norm: bool
    norm_epsilon: float | None
    shared_width: int  # 0 with no shared expert
    options: RouterOptions
    hashed_tokens: int  # the rows of a hash-routed layer's table; 0 in any other layer
    activation: str | Activation
    shared_activation: str | Activation


def block_config(config: Mapping[str, Any], layer: int) -> BlockConfig:
    top = Fields(config)
    top.refuse(
        "configuration_files",
        because="the version of transformers picks among them, so save the one you want as config.json",
    )
    family, text = _text_model(top)
    fields = text.over(family.defaults())
    if (overrides := _overrides(text, layer)) is not None:
        fields = overrides.over(fields)
    quantization = top.child("quantization_config")
    if not quantization.values:
        quantization = top.child("text_config").child("quantization_config")

    for key, values in family.fixed.items():
        if (value := fields.get(key)) is not None and not any(
            type(value) is type(v) and value == v for v in values
        ):
            raise fields.error(
                key, f"this family's block is known only with {' or '.join(map(repr, values))}"
            )

    model_width = fields.count("hidden_size")
    latent_width = None if family.latent is None else fields.count(family.key(fields, "latent_width"), None)
    shape = LayerShape(
        hidden=latent_width or model_width,
        intermediate=_size(family, fields, "intermediate"),
        num_experts=_size(family, fields, "num_experts"),
        top_k=fields.count(_top_k_key(family, fields)),
    )
    has_latent_norm = "latent_norm" in family.vectors and fields.flag("latent_moe_use_norm", False)
    activation, shared_activation = ACTIVATIONS[family.activation](family, fields, layer)
    return BlockConfig(
        family=family,
        fields=fields,
        quantization=quantization,
        model_width=model_width,
        shape=shape,
        is_latent=latent_width is not None,
        has_latent_norm=has_latent_norm and latent_width is not None,
        norm_epsilon=fields.positive("rms_norm_eps") if "rms_norm_eps" in family.settings else None,
        shared_width=_shared_width(family, fields, shape.intermediate),
        options=_router_options(family, fields, shape),
        hashed_tokens=fields.count("vocab_size") if is_hash_routed(family, fields, layer) else 0,
        activation=activation,
        shared_activation=shared_activation,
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
        expected = MULTIMODAL[outer_type]
        raise text.error("model_type", f"a {outer_type} model has a {expected}, so correct one of them")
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


def _size(family: Family, fields: Fields, size: str) -> int:
    # The tensors must bear the size out, so another family's name for it is safe as a last resort.
    key = family.key(fields, size)
    return fields.count(fields.first(key, *SIZE_NAMES[size]) if fields.get(key) is None else key)


def _top_k_key(family: Family, fields: Fields) -> str:
    return family.key(fields, "top_k") if "top_k" in family.keys else "num_experts_per_tok"


def _router_options(family: Family, fields: Fields, shape: LayerShape) -> RouterOptions:
    settings = family.settings
    groups, candidates = None, shape.num_experts
    if "n_group" in settings and (count := fields.count(key := family.key(fields, "n_group"), None)):
        if shape.num_experts % count:
            raise fields.error(key, f"write a divisor of the {shape.num_experts} experts")
        if (kept := fields.count("topk_group")) > count:
            raise fields.error("topk_group", f"write {key}, {count}, or less")
        groups, candidates = (count, kept), shape.num_experts // count * kept
    if shape.top_k > candidates:
        raise fields.error(
            _top_k_key(family, fields), f"the router picks among {candidates}, so write no more"
        )
    renormalize, scale = family.renormalize, 1.0
    if "norm_topk_prob" in settings:
        renormalize = fields.flag(family.key(fields, "norm_topk_prob"), False)
    if "routed_scaling_factor" in settings:
        # A null could mean no scale or the default one, so it is taken only where the two agree.
        if_null = 1.0 if settings["routed_scaling_factor"] == 1 else REQUIRED
        scale = fields.number(family.key(fields, "routed_scaling_factor"), if_null)
    return RouterOptions(
        top_k=shape.top_k, score=family.score, renormalize=renormalize, groups=groups, scale=scale
    )


def _shared_width(family: Family, fields: Fields, intermediate: int) -> int:
    if "shared_width" in family.settings:
        return fields.count(family.key(fields, "shared_width"), at_least=0)
    if "n_shared_experts" in family.settings:
        return intermediate * fields.count(family.key(fields, "n_shared_experts"), 0, at_least=0)
    return intermediate if family.shared_experts else 0


def _named(family: Family, fields: Fields) -> str:
    return HIDDEN_ACTS[fields.choice(family.key(fields, "hidden_act"), HIDDEN_ACTS)]


def _named_or_situ(family: Family, fields: Fields) -> str | Activation:
    if fields.choice("hidden_act", [*HIDDEN_ACTS, "situ"]) != "situ":
        return _named(family, fields)
    up_key = "activation_situ_linear_beta"
    up_limit = None if fields.get(up_key) is None else fields.positive(up_key)
    return activations.Situ(fields.positive("activation_situ_beta"), up_limit)


def _limit_of_layer(fields: Fields, key: str, layer: int) -> str | Activation:
    """From a list with a limit for each layer, where 0 or null is none."""
    if (limits := fields.get(key)) in (None, []):
        return "silu"
    if not isinstance(limits, list) or layer >= len(limits):
        raise fields.error(key, f"write a list with a limit for layer {layer}")
    name = f"{fields.key(key)}[{layer}]"
    entry = Fields({name: limits[layer]})
    return activations.SwigluStep(entry.positive(name)) if entry.number(name, 0) else "silu"


Activations = Callable[[Family, Fields, int], tuple[str | Activation, str | Activation]]


def _for_both(activation: Callable[[Family, Fields], str | Activation]) -> Activations:
    return lambda family, fields, _: (activation(family, fields), activation(family, fields))


ACTIVATIONS: dict[str, Activations] = {
    "named": _for_both(_named),
    "named or situ": _for_both(_named_or_situ),
    "clamped": _for_both(lambda _, fields: activations.ClampedSwiglu(fields.positive("swiglu_limit"))),
    "oai": _for_both(
        lambda _, fields: activations.SwigluOai(
            fields.positive("swiglu_limit"), fields.number("swiglu_alpha")
        )
    ),
    "limit by layer": lambda _, fields, layer: (
        _limit_of_layer(fields, "swiglu_limits", layer),
        _limit_of_layer(fields, "swiglu_limits_shared", layer),
    ),
}
"""By `Family.activation`: those of a layer's routed experts and of its shared expert."""
