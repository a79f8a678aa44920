"""The families of models that load."""

from tpu_moe.checkpoints.family import PROJECTIONS, STACKED, Family, Layout

LAYER_PREFIXES = (
    "model.layers",
    "model.language_model.layers",
    "language_model.model.layers",
    "language_model.model.blocks",  # as transformers saves Kimi-K2.5
    "language_model.layers",
    "backbone.layers",
    "layers",
)
"""Where the text model's layers are. Vision towers and draft heads have `layers` too."""

NUMBERED: Layout = ("w1", "w3", "w2")


def _sizes(intermediate: str, *num_experts: str) -> dict[str, tuple[str, ...]]:
    return {"intermediate": (intermediate,), "num_experts": num_experts}


QWEN3_VL = Family(
    stacks_input_first=(True, False),
    keys=_sizes("moe_intermediate_size", "num_local_experts", "num_experts"),
    fixed={"norm_topk_prob": (True,)},
    layer_keys=("mlp_only_layers", "decoder_sparse_step"),
)
QWEN3 = Family(keys=QWEN3_VL.keys, settings={"norm_topk_prob": False}, layer_keys=QWEN3_VL.layer_keys)
MELLUM = QWEN3.but(
    draft_prefix="mtp.layers", settings={"norm_topk_prob": True}, layer_keys=("mlp_layer_types",)
)
OLMOE = QWEN3.but(keys={"intermediate": ("intermediate_size",)}, layer_keys=())
QWEN3_5 = Family(
    draft_prefix="mtp.layers",
    shared_experts=("shared_expert",),
    shared_gate="shared_expert_gate",
    keys=_sizes("moe_intermediate_size", "num_experts")
    | {"shared_width": ("shared_expert_intermediate_size",)},
    settings={"shared_width": 512},
)
QWEN4 = QWEN3_5.but(settings={"norm_topk_prob": True})
QWEN3_NEXT = QWEN4.but(layer_keys=QWEN3.layer_keys)
QWEN2 = QWEN3_NEXT.but(draft_prefix=None, settings={"norm_topk_prob": False, "shared_width": 5632})

GROUPED = Family(
    score="sigmoid",
    choice_biases=("gate.e_score_correction_bias",),
    keys=_sizes("moe_intermediate_size", "num_local_experts", "n_routed_experts"),
    settings={"norm_topk_prob": True, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0},
    fixed={"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
)
MIMO_V2 = GROUPED.but(layer_keys=("mlp_layer_types", "moe_layer_freq"))
SOLAR_OPEN = GROUPED.but(shared_experts=("shared_experts",), settings={"n_shared_experts": 1})
DOTS1 = SOLAR_OPEN.but(
    settings={"norm_topk_prob": False, "n_shared_experts": None}, layer_keys=("first_k_dense_replace",)
)
GLM4 = SOLAR_OPEN.but(
    keys={"draft_layers": ("num_nextn_predict_layers", "num_mtp_layers")},
    settings={"draft_layers": 1},
    layer_keys=DOTS1.layer_keys,
)
GLM4_LITE = GLM4.but(settings={"routed_scaling_factor": 1.8}, layer_keys=("mlp_layer_types",))
GLM5 = GLM4.but(
    keys={"num_experts": ("num_local_experts", "num_experts", "n_routed_experts")},
    settings={"routed_scaling_factor": 2.5},
    layer_keys=("mlp_layer_types", "first_k_dense_replace"),
)
DEEPSEEK_V3 = GLM4.but(settings={"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5})
DEEPSEEK_V3_2 = GLM5.but(settings=DEEPSEEK_V3.settings)
DEEPSEEK_V4 = Family(
    blocks=("ffn", "mlp"),
    draft_prefix="mtp",
    projections=(NUMBERED, PROJECTIONS),
    activation="clamped",
    shared_experts=("shared_experts",),
    score="sqrtsoftplus",
    choice_biases=("gate.bias", "gate.e_score_correction_bias"),
    expert_table="gate.tid2eid",
    keys={**GROUPED.keys, "intermediate": ("intermediate_size", "moe_intermediate_size")},
    settings={"routed_scaling_factor": 1.5, "swiglu_limit": 10.0, "num_hash_layers": 3, "expert_dtype": None},
    fixed={
        "scoring_func": ("sqrtsoftplus",),
        "topk_method": ("noaux_tc",),
        "norm_topk_prob": (True,),
        "n_shared_experts": (1,),
        "hidden_act": ("silu",),
        "mlp_bias": (False,),
    },
)
KIMI_LINEAR = SOLAR_OPEN.but(
    blocks=("block_sparse_moe", "mlp"),
    projections=(NUMBERED, PROJECTIONS),
    activation="named or situ",
    latent=("routed_expert_down_proj", "routed_expert_up_proj"),
    vectors={"latent_norm": "routed_expert_norm.weight"},
    keys={
        "num_experts": ("num_experts", "num_local_experts"),
        "top_k": ("num_experts_per_token", "num_experts_per_tok"),
        "norm_topk_prob": ("moe_renormalize", "norm_topk_prob"),
        "n_group": ("num_expert_group", "n_group"),
        "n_shared_experts": ("num_shared_experts", "n_shared_experts"),
        "latent_width": ("routed_expert_hidden_size",),
    },
    settings={"routed_scaling_factor": 2.446, "rms_norm_eps": 1e-5},
    fixed={"moe_router_activation_func": ("sigmoid",), "use_grouped_topk": (True,)},
    layer_keys=GLM5.layer_keys,
)
NEMOTRON_H = GROUPED.but(
    blocks=("mixer",),
    draft_prefix="mtp.layers",
    projections=((None, "up_proj", "down_proj"),),
    stacks=((None, "experts.up_proj", "experts.down_proj"),),
    shared_experts=("shared_experts",),
    latent=("fc1_latent_proj", "fc2_latent_proj"),
    keys={
        "hidden_act": ("mlp_hidden_act",),
        "shared_width": ("moe_shared_expert_intermediate_size",),
        "latent_width": ("moe_latent_size",),
    },
    settings={"hidden_act": "relu2", "shared_width": 7688},
    fixed={"mlp_bias": (False,), "n_shared_experts": (1,)},
    layer_keys=("layer_types", "layers_block_type", "hybrid_override_pattern"),
)

MIXTRAL = Family(
    blocks=("block_sparse_moe", "mlp"),
    projections=(NUMBERED, PROJECTIONS),
    keys=_sizes("intermediate_size", "num_experts", "num_local_experts"),
)
MINIMAX_M2 = MIXTRAL.but(
    score="sigmoid",
    choice_biases=("e_score_correction_bias",),
    fixed={"scoring_func": ("sigmoid",), "use_routing_bias": (True,)},
)
MINIMAX_M3 = MINIMAX_M2.but(
    projections=(NUMBERED, PROJECTIONS, ("gate_up_proj", "gate_up_proj", "down_proj")),
    activation="oai",
    shared_experts=("shared_experts",),
    choice_biases=("e_score_correction_bias", "gate.e_score_correction_bias"),
    keys={"shared_width": ("shared_intermediate_size",)},
    settings={"shared_width": 3072, "routed_scaling_factor": 2.0, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    fixed={"hidden_act": ("swigluoai", "silu"), "n_shared_experts": (1,)},
    layer_keys=MIMO_V2.layer_keys,
)
STEP = Family(
    blocks=("moe", "mlp"),
    beside=("share_expert",),
    stacks=(PROJECTIONS, STACKED),
    activation="limit by layer",
    shared_experts=("share_expert", "shared_experts"),
    score="sigmoid",
    choice_biases=("router_bias", "gate.e_score_correction_bias"),
    keys={
        **_sizes("moe_intermediate_size", "moe_num_experts", "n_routed_experts"),
        "top_k": ("moe_top_k", "num_experts_per_tok"),
        "shared_width": ("share_expert_dims", "share_expert_dim"),
        "routed_scaling_factor": ("moe_router_scaling_factor",),
    },
    settings={"shared_width": 1280, "routed_scaling_factor": 1.0},
    fixed={
        "moe_router_activation": ("sigmoid",),
        "scoring_func": ("sigmoid",),
        "use_moe_router_bias": (True,),
        "norm_expert_weight": (True,),
        "hidden_act": ("silu",),
        "mlp_bias": (False,),
    },
    layer_keys=("mlp_layer_types", "moe_layers_enum", "moe_layer_freq"),
)

GPT_OSS = Family(
    stacks_input_first=(True,),
    interleaved=True,
    has_biases=True,
    activation="oai",
    routers=("router",),
    keys=MIXTRAL.keys,
    settings={"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
)
LLAMA4 = Family(
    blocks=("feed_forward",),
    stacks_input_first=(True,),
    shared_experts=("shared_expert",),
    routers=("router",),
    score="sigmoid",
    renormalize=False,
    on_input=True,
    keys=_sizes("intermediate_size", "num_local_experts"),
    layer_keys=("moe_layers", "interleave_moe_layer_step"),
)
GEMMA4 = Family(
    blocks=(),
    beside=("router", "experts", "pre_feedforward_layernorm_2"),
    routers=("router.proj",),
    vectors={
        "router_norm": "router.scale",
        "input_norm": "pre_feedforward_layernorm_2.weight",
        "expert_scale": "router.per_expert_scale",
    },
    keys={
        **_sizes("moe_intermediate_size", "num_experts"),
        "top_k": ("top_k_experts",),
        "hidden_act": ("hidden_activation",),
    },
    settings={"hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "enable_moe_block": False},
    layer_keys=("enable_moe_block",),
)
GRANITE_LINEARS: Layout = ("input_linear", "input_linear", "output_linear")
GRANITE = Family(
    blocks=("block_sparse_moe",),
    stacks=(GRANITE_LINEARS, STACKED),
    routers=("router.layer", "router"),
    keys=LLAMA4.keys,
)
GRANITE_SHARED = GRANITE.but(
    beside=("shared_mlp",),
    projections=(PROJECTIONS, GRANITE_LINEARS),
    shared_experts=("shared_mlp",),
    keys={"shared_width": ("shared_intermediate_size",)},
    settings={"shared_width": 0},
)

TEXT_MODELS = {
    "qwen3_moe": QWEN3,
    "qwen2_moe": QWEN2,
    "qwen3_next": QWEN3_NEXT,
    "qwen3_vl_moe_text": QWEN3_VL,
    "qwen3_5_moe_text": QWEN3_5,
    "qwen4_moe_text": QWEN4,
    "qwen4_exp_text": QWEN4,
    "mellum": MELLUM,
    "olmoe": OLMOE,
    "flex_olmo": OLMOE,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v32": DEEPSEEK_V3_2,
    "deepseek_v4": DEEPSEEK_V4,
    "kimi_k2": DEEPSEEK_V3,
    "kimi_linear": KIMI_LINEAR,
    "glm4_moe": GLM4,
    "glm4v_moe_text": GLM4,
    "glm4_moe_lite": GLM4_LITE,
    "glm_moe_dsa": GLM5,
    "dots1": DOTS1,
    "solar_open": SOLAR_OPEN,
    "mimo_v2_flash": MIMO_V2,
    "nemotron_h": NEMOTRON_H,
    "mixtral": MIXTRAL,
    "minimax": MIXTRAL,
    "minimax_m2": MINIMAX_M2,
    "minimax_m3_vl_text": MINIMAX_M3,
    "step3p5": STEP,
    "gpt_oss": GPT_OSS,
    "llama4_text": LLAMA4,
    "gemma4_text": GEMMA4,
    "granitemoe": GRANITE,
    "granitemoeshared": GRANITE_SHARED,
    "granitemoe_swa": GRANITE_SHARED,
    "granitemoehybrid": GRANITE_SHARED.but(settings={"shared_width": 1024}),
}
MULTIMODAL = {
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen4_moe": "qwen4_moe_text",
    "qwen4_exp": "qwen4_exp_text",
    "kimi_k25": "deepseek_v3",
    "kimi_k3": "kimi_linear",
    "glm4v_moe": "glm4v_moe_text",
    "minimax_m3_vl": "minimax_m3_vl_text",
    "step3p7": "step3p5",
    "llama4": "llama4_text",
    "gemma4": "gemma4_text",
}
"""The type of the text model that each describes under `text_config`."""

FAMILIES = TEXT_MODELS | {outer: TEXT_MODELS[text] for outer, text in MULTIMODAL.items()}
"""By the config's `model_type`."""
