"""For each `quant_method`, which scheme a module has, by the rules of the library that owns the method."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

from tpu_moe.checkpoints import formats
from tpu_moe.checkpoints.compressed_tensors import compressed_tensors
from tpu_moe.checkpoints.config import BlockConfig
from tpu_moe.checkpoints.families import GPT_OSS
from tpu_moe.checkpoints.fields import REQUIRED, Fields
from tpu_moe.checkpoints.files import Checkpoint
from tpu_moe.checkpoints.formats import Decoder
from tpu_moe.checkpoints.linear import FLOATS, Linear, Parts
from tpu_moe.checkpoints.model_optimizer import model_optimizer
from tpu_moe.checkpoints.schemes import (
    UNSUPPORTED,
    Scheme,
    SchemeFinder,
    block_setting,
    by_any_name,
    group_setting,
    scheme_unless_listed,
    setting,
)

# transformers' fp8 experts read these keys in every family, and its float experts do not.
FP8_ACTIVATION_KEYS = ("swiglu_limit", "swiglu_alpha", "mlp_gate_softcap", "hidden_activation")

# Settings that have had several names. The first that a config has wins.
BITS, GROUP_SIZE, FORMAT = ("bits", "w_bit"), ("group_size", "q_group_size"), ("checkpoint_format", "format")
GPTQ_KEYS = BITS, GROUP_SIZE, FORMAT, ("sym",), ("desc_act",), ("dynamic",)

AUTO_ROUND_PACKINGS = {
    "auto": "gptq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def scheme_finder(checkpoint: Checkpoint, config: BlockConfig) -> SchemeFinder:
    method = METHODS[_method_of(config.quantization)] if config.quantization.values else _undeclared
    scheme_of = method(checkpoint, config)

    def unless_passed_over(linear: Linear) -> Scheme:
        # Configs need not exclude a router: in most models it is no nn.Linear, so quantisers pass over it.
        # Kimi-K3's does not exclude its latent projections either.
        if linear.role == "other" and Parts([linear]).dtype("weight") in FLOATS:
            return Scheme(None, "it is no expert")
        return scheme_of(linear)

    return unless_passed_over


def _method_of(settings: Fields) -> str:
    settings.refuse("load_in_4bit", "load_in_8bit", because=UNSUPPORTED)
    method = settings.get("quant_method")
    if method is None and settings.get("quant_algo") is not None:
        method = "modelopt"
    if not isinstance(method, str) or (method := method.lower()) not in METHODS:
        raise ValueError(
            f"the config's {settings.key('quant_method')} is {method!r}, an unknown quantisation; "
            f"load a release of the model in floats, or in one of {', '.join(METHODS)}"
        )
    return method


def _undeclared(checkpoint: Checkpoint, config: BlockConfig) -> SchemeFinder:
    """Floats, unless Model Optimizer has described its quantisation in a file of its own."""
    file = checkpoint.side_config("hf_quant_config.json")
    if file is None or (settings := file.child("quantization")).get("quant_algo") is None:
        return lambda _: Scheme(None, "config.json has no quantization_config")
    scheme_of = model_optimizer(settings)
    # transformers never opens that file, so it may linger beside weights that are floats again.
    return lambda linear: replace(scheme_of(linear), may_be_skipped=True)


def _fp8(checkpoint: Checkpoint, config: BlockConfig) -> SchemeFinder:
    settings = config.quantization
    setting(settings, "scale_fmt", ["float", "ue8m0"], "float")
    scale_dtypes = (*FLOATS, *formats.EXPONENTS)
    if settings.get("weight_block_size") is not None:
        decoder = formats.Fp8(block_setting(settings, "weight_block_size"), scale_dtypes)
    elif "weight_block_size" in settings.values:
        decoder = formats.Fp8(formats.PER_TENSOR, scale_dtypes)
    else:  # transformers' default is blocks, and vLLM's is a scale for the tensor
        decoder = formats.Fp8((128, 128), scale_dtypes, may_be_per_tensor=True)
    others = routed = _fp8_rule(config, decoder)
    owner = settings.over(config.fields) if "expert_dtype" in config.family.settings else settings
    if setting(owner, "expert_dtype", ["fp8", "fp4"], "fp8") == "fp4":
        routed = _fp8_rule(config, formats.deepseek_fp4)
    # Model Optimizer may have quantised some modules again, and left the rest as they were.
    again = None if settings.get("quant_algo") is None else model_optimizer(settings)

    def scheme_of(linear: Linear) -> Scheme:
        if again is not None and (scheme := again(linear)).decoder is not None:
            return scheme
        return (routed if linear.role == "routed" else others)(linear)

    return scheme_of


def _mxfp8(checkpoint: Checkpoint, config: BlockConfig) -> SchemeFinder:
    settings, name = config.quantization, "weight_block_size"
    if settings.get(name) is not None and block_setting(settings, name) != formats.MXFP8.block:
        raise settings.error(name, "MXFP8's is [1, 32]")
    setting(settings, "expert_dtype", ["fp8"], "fp8")
    return _fp8_rule(config, formats.MXFP8)


def _fp8_rule(config: BlockConfig, decoder: Decoder) -> SchemeFinder:
    config.fields.refuse(
        *(name for name in FP8_ACTIVATION_KEYS if name not in config.family.defaults().values),
        because="transformers applies it to this family in fp8 but not in floats, so remove it",
    )
    return _transformers_rule(config.quantization, decoder, "modules_to_not_convert", "ignored_layers")


def _fbgemm_fp8(checkpoint: Checkpoint, config: BlockConfig) -> SchemeFinder:
    decoder = formats.Fp8(formats.PER_CHANNEL)
    scheme_of = _transformers_rule(config.quantization, decoder, "modules_to_not_convert")
    # In most families it converts only nn.Linear, which a stack of experts is not.
    return lambda linear: (
        replace(scheme_of(linear), may_be_skipped=True) if linear.stack else scheme_of(linear)
    )


def _mxfp4(checkpoint: Checkpoint, config: BlockConfig) -> SchemeFinder:
    scheme_of = _transformers_rule(config.quantization, formats.gpt_oss_mxfp4, "modules_to_not_convert")

    def if_routed(linear: Linear) -> Scheme:
        if linear.role != "routed":
            return Scheme(None, "quant_method mxfp4 applies only to routed experts")
        # transformers itself converts only gpt-oss's stacks.
        is_certain = config.family is GPT_OSS and linear.stack is not None
        return scheme_of(linear) if is_certain else replace(scheme_of(linear), may_be_skipped=True)

    return if_routed


def _transformers_rule(settings: Fields, decoder: Decoder, *names: str) -> SchemeFinder:
    """An entry of the list excludes a module if it is a regex for its leading components, or its suffix."""
    name = settings.first(*names)
    entries = tuple(settings.list_of(name, str))
    alternatives = "|".join(f"(?:{entry})" for entry in entries) or "(?!)"
    leading = settings.regex(name, rf"(?:{alternatives})(?:$|(?=\.)|(?<=\.))")

    @functools.cache
    def is_listed(module: str) -> bool:
        return module.endswith(entries) or leading.match(module) is not None

    def scheme_of(linear: Linear) -> Scheme:
        # In transformers, all the routed experts are one module.
        module = linear.all_experts if linear.role == "routed" else linear.name
        return scheme_unless_listed(
            decoder,
            settings.key(name),
            is_listed=is_listed(module) or linear.name in entries,
            may_be_skipped=linear.may_be_floats and any(map(is_listed, (linear.name, *linear.aliases))),
        )

    return scheme_of


def _gptq(checkpoint: Checkpoint, config: BlockConfig) -> SchemeFinder:
    settings = config.quantization
    if (beside := checkpoint.side_config("quantize_config.json")) is not None:
        settings = _merged(settings, beside)

    def decoder_of(own: Fields) -> Decoder:
        own.refuse("is_marlin_format", "adapter", "rotation", because=UNSUPPORTED)
        version = setting(own, own.first(*FORMAT), ["gptq", "gptq_v2"], "gptq")
        return formats.Gptq(
            bits=setting(own, own.first(*BITS), [4, 8]),
            group_size=group_setting(own, own.first(*GROUP_SIZE), 128),
            is_symmetric=own.flag("sym", True),
            has_act_order=own.flag("desc_act", False),
            zeros_less_one=version == "gptq",
        )

    scheme_of, name = _dynamic_rule(settings, decoder_of), "modules_in_block_to_quantize"
    if settings.get(name) is None:
        return scheme_of
    suffixes = tuple(itertools.chain(*settings.list_of(name, list)))
    if not all(isinstance(suffix, str) for suffix in suffixes):
        raise settings.error(name, "write a list of lists of strings")
    omitted = Scheme(None, f"the config's {settings.key(name)} omits it")
    return lambda linear: (
        scheme_of(linear) if any(n.endswith(suffixes) for n in (linear.name, *linear.aliases)) else omitted
    )


def _awq(checkpoint: Checkpoint, config: BlockConfig) -> SchemeFinder:
    settings = config.quantization

    def decoder_of(own: Fields) -> Decoder:
        own.refuse("adapter", "rotation", because=UNSUPPORTED)
        if own.text("backend", None) == "llm-awq":
            raise own.error("backend", UNSUPPORTED)
        setting(own, own.first(*BITS), [4], 4)
        setting(own, own.first("version", *FORMAT), ["gemm"], "gemm")
        setting(own, "zero_point", [True], True)
        return formats.Awq(group_setting(own, own.first(*GROUP_SIZE), 128))

    by_dynamic = _dynamic_rule(settings, decoder_of)
    by_list = _transformers_rule(settings, decoder_of(settings), "modules_to_not_convert")
    return lambda linear: by_dynamic(linear) if (listed := by_list(linear)).decoder else listed


def _dynamic_rule(settings: Fields, decoder_of: Callable[[Fields], Decoder]) -> SchemeFinder:
    """GPTQModel's `dynamic`: any "-:" regex excludes a module; or else the first match overrides settings.

    Which modules are quantised at all is written in the quantiser's code, so any may have been skipped.
    """
    dynamic = settings.child("dynamic")
    exclusions, overrides = [], []
    for key in dynamic:
        if key.startswith("-:"):
            exclusions.append(dynamic.regex(key, key[2:]))
        else:
            overrides.append((dynamic.regex(key, key.removeprefix("+:")), dynamic.child(key).without_nulls()))
    default = decoder_of(settings)

    def override_of(module: str) -> Fields | None:
        return next((fields for pattern, fields in overrides if pattern.match(module)), None)

    def scheme_of(linear: Linear) -> Scheme:
        is_listed = any(pattern.match(linear.name) for pattern in exclusions)
        override = None if is_listed or not overrides else by_any_name(linear, override_of, dynamic.path)
        decoder = default if override is None else decoder_of(override.over(settings))
        return scheme_unless_listed(decoder, dynamic.path, is_listed=is_listed, may_be_skipped=True)

    return scheme_of


def _merged(settings: Fields, beside: Fields) -> Fields:
    """GPTQModel reads its own file and transformers config.json, so where both speak they must agree."""
    for names in GPTQ_KEYS:
        stated, name = settings.get(settings.first(*names)), beside.first(*names)
        if stated is not None and beside.get(name) not in (None, stated):
            raise beside.error(name, f"config.json has {stated!r:.100}, so make the two agree")
    return settings.without_nulls().over(beside)


def _auto_round(checkpoint: Checkpoint, config: BlockConfig) -> SchemeFinder:
    """In `extra_config`, a module's own name wins; or else the first regex that is found in it."""
    settings = config.quantization
    packing = setting(settings, "packing_format", list(AUTO_ROUND_PACKINGS), "auto_round:auto_gptq")
    extra = settings.child("extra_config")
    entries = {key: extra.child(key, REQUIRED).without_nulls() for key in extra}
    patterns = [(extra.regex(key, key), entry) for key, entry in entries.items() if entry.values]

    @functools.cache
    def scheme_for(entry: Fields | None) -> Scheme:
        own = settings if entry is None else entry.over(settings)
        own.refuse("rotation_config", "hadamard_config", "dynamic", because=UNSUPPORTED)
        if own.count("bits") >= 16:
            return Scheme(None, f"the config's {own.key('bits')} excludes it")
        setting(own, "data_type", ["int"], "int")
        group_size, layout = group_setting(own, "group_size", 128), AUTO_ROUND_PACKINGS[packing]
        bits = setting(own, "bits", [4] if layout == "awq" else [4, 8])
        decoder: Decoder = formats.Awq(group_size)
        if layout != "awq":
            decoder = formats.Gptq(bits, group_size, own.flag("sym", True), False, layout == "gptq")
        # Which blocks and modules are quantised at all is partly written in the quantiser's code.
        return Scheme(decoder, f"the config's {extra.path} does not exclude it", may_be_skipped=True)

    def entry_of(module: str) -> Fields | None:
        return entries.get(module) or next(
            (entry for pattern, entry in patterns if pattern.search(module)), None
        )

    scheme_for(None)  # unknown settings are refused before any weights are downloaded
    return lambda linear: scheme_for(entries.get(linear.name) or by_any_name(linear, entry_of, extra.path))


METHODS: dict[str, Callable[[Checkpoint, BlockConfig], SchemeFinder]] = {
    "fp8": _fp8,
    "mxfp8": _mxfp8,
    "fbgemm_fp8": _fbgemm_fp8,
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": lambda _, config: compressed_tensors(config.quantization),
    "mxfp4": _mxfp4,
    "modelopt": lambda _, config: model_optimizer(config.quantization),
    "auto-round": _auto_round,
}
"""By the config's `quant_method`."""
