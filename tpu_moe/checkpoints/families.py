"""What sets one family of models apart: the names of its tensors, and its router."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tpu_moe import activations, checks
from tpu_moe.shapes import config_count
from tpu_moe_kernels.operands import Activation, RouterOptions

LAYER_PREFIXES = ("model.layers", "model.language_model.layers", "language_model.model.layers", "layers")
"""Where the text model's layers are. Vision towers and draft heads have `layers` too."""

STACKED = ("experts.gate_up_proj", "experts.down_proj")
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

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
class Family:
    """Names are relative to the block. Of several, a checkpoint has one."""

    blocks: tuple[str, ...] = ("mlp",)
    routers: tuple[str, ...] = ("gate",)
    projections: tuple[str, str, str] = PROJECTIONS  # gate, up and down, under "experts.N"
    stacks: tuple[tuple[str, str], ...] = (STACKED,)  # gate with up, and down, each for all experts
    stacks_input_first: bool = False  # float stacks are [E, inputs, outputs]
    interleaved: bool = False  # a stack's even outputs are the gate
    shared: str | None = None
    shared_gate: str | None = None
    choice_bias: str | None = None  # under the router
    score: str = "softmax"
    renormalize: bool = True
    on_input: bool = False
    # The fields of config.json that this family heeds, with the defaults of transformers.
    settings: Mapping[str, Any] = field(default_factory=dict)

    def heeded(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {name: config.get(name, default) for name, default in self.settings.items()}

    def router_options(self, config: Mapping[str, Any], top_k: int) -> RouterOptions:
        settings = self.heeded(config)
        for name in settings.keys() & {"scoring_func", "topk_method"}:
            checks.one_of(f"the config's {name}", settings[name], [self.settings[name]])
        renormalize = settings.get("norm_topk_prob", self.renormalize)
        checks.one_of("the config's norm_topk_prob", renormalize, [True, False, None])
        groups = None
        if settings.get("n_group") is not None:
            count, kept = (config_count(name, settings[name]) for name in ("n_group", "topk_group"))
            groups = count, kept
        return RouterOptions(
            top_k=top_k,
            score=self.score,
            renormalize=bool(renormalize),
            groups=groups,
            scale=checks.number("routed_scaling_factor", settings.get("routed_scaling_factor", 1.0)),
        )

    def activation(self, config: Mapping[str, Any]) -> str | Activation:
        if "swiglu_limit" in (settings := self.heeded(config)):
            return activations.SwigluOai(settings["swiglu_limit"], settings["swiglu_alpha"])
        name = config.get("hidden_act", "silu")
        checks.one_of("the config's hidden_act", name, HIDDEN_ACTS)
        return HIDDEN_ACTS[name]

    def shared_width(self, config: Mapping[str, Any], intermediate: int) -> int:
        if self.shared is None:
            return 0
        settings = self.heeded(config)
        count = config_count("n_shared_experts", settings.get("n_shared_experts", 1) or 0, at_least=0)
        name = "shared_expert_intermediate_size"
        return config_count(name, settings.get(name, count * intermediate), at_least=0)


QWEN3 = Family(settings={"norm_topk_prob": False})
QWEN3_5 = Family(
    shared="shared_expert",
    shared_gate="shared_expert_gate",
    settings={"shared_expert_intermediate_size": 512},
)
QWEN3_NEXT = replace(QWEN3_5, settings={**QWEN3_5.settings, "norm_topk_prob": True})
DEEPSEEK_V3 = Family(
    shared="shared_experts",
    choice_bias="e_score_correction_bias",
    score="sigmoid",
    settings={
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "n_shared_experts": 1,
    },
)
GLM4 = replace(
    DEEPSEEK_V3,
    settings={**DEEPSEEK_V3.settings, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0},
)
GPT_OSS = Family(
    routers=("router",),
    stacks_input_first=True,
    interleaved=True,
    settings={"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
)
MIXTRAL = Family(blocks=("block_sparse_moe", "mlp"), projections=("w1", "w3", "w2"))
LLAMA4 = Family(
    blocks=("feed_forward",),
    routers=("router",),
    stacks_input_first=True,
    shared="shared_expert",
    score="sigmoid",
    renormalize=False,
    on_input=True,
)
GRANITE = Family(
    blocks=("block_sparse_moe",),
    routers=("router.layer", "router"),
    stacks=(("input_linear", "output_linear"), STACKED),
)

FAMILIES = {
    "qwen3_moe": QWEN3,
    "qwen3_next": QWEN3_NEXT,
    "qwen3_5_moe": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5,
    "deepseek_v3": DEEPSEEK_V3,
    "kimi_k2": DEEPSEEK_V3,
    "glm4_moe": GLM4,
    "gpt_oss": GPT_OSS,
    "mixtral": MIXTRAL,
    "llama4": LLAMA4,
    "llama4_text": LLAMA4,
    "olmoe": QWEN3,
    "granitemoe": GRANITE,
}
"""By the config's `model_type`."""


def family_of(config: Mapping[str, Any]) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(
            f"the config's model_type is {model_type!r}, an unknown family; load one of "
            f"{', '.join(FAMILIES)}, or build tpu_moe.Experts from the model's arrays"
        )
    return FAMILIES[model_type]
