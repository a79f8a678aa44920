"""What sets one family of models apart: the names of its tensors, its router and its config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

LAYER_PREFIXES = (
    "model.layers",
    "model.language_model.layers",
    "language_model.model.layers",
    "language_model.layers",
    "layers",
)
"""Where the text model's layers are. Vision towers and draft heads have `layers` too."""

STACKED = ("experts.gate_up_proj", "experts.down_proj")
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, kw_only=True)
class Family:
    """Tensors' names are relative to the block. `blocks`, `routers` and `stacks` list alternatives."""

    blocks: tuple[str, ...] = ("mlp",)
    routers: tuple[str, ...] = ("gate",)
    projections: tuple[str, str, str] = PROJECTIONS  # gate, up and down, under "experts.N"
    stacks: tuple[tuple[str, str], ...] = (STACKED,)  # (gate and up, down), each holding all experts
    stacks_input_first: bool = False  # float stacks are [E, inputs, outputs]
    interleaved: bool = False  # a stack's even outputs are the gate
    shared: str | None = None
    shared_gate: str | None = None
    choice_bias: str | None = None  # under the router
    score: str = "softmax"
    renormalize: bool = True
    on_input: bool = False
    has_biases: bool = False  # on the router and on the experts
    # The config's keys for a size, where families differ. An alias comes first, as it wins in transformers.
    size_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The other keys that this family's block reads in transformers, with their defaults there.
    settings: Mapping[str, Any] = field(default_factory=dict)


def _sizes(intermediate: str, *num_experts: str) -> dict[str, tuple[str, ...]]:
    return {"intermediate": (intermediate,), "num_experts": num_experts}


QWEN_DENSE_LAYERS = {"mlp_only_layers": None, "decoder_sparse_step": None}
QWEN3 = Family(
    size_names=_sizes("moe_intermediate_size", "num_local_experts", "num_experts"),
    settings={"norm_topk_prob": False, **QWEN_DENSE_LAYERS},
)
OLMOE = Family(
    size_names=_sizes("intermediate_size", "num_local_experts", "num_experts"),
    settings={"norm_topk_prob": False},
)
QWEN3_5 = Family(
    shared="shared_expert",
    shared_gate="shared_expert_gate",
    size_names=_sizes("moe_intermediate_size", "num_experts"),
    settings={"shared_expert_intermediate_size": 512},
)
QWEN3_NEXT = replace(QWEN3_5, settings={**QWEN3_5.settings, "norm_topk_prob": True, **QWEN_DENSE_LAYERS})
DEEPSEEK_V3 = Family(
    shared="shared_experts",
    choice_bias="e_score_correction_bias",
    score="sigmoid",
    size_names=_sizes("moe_intermediate_size", "num_local_experts", "n_routed_experts"),
    settings={
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "n_shared_experts": 1,
        "num_mtp_layers": 1,
        "first_k_dense_replace": None,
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
    has_biases=True,
    size_names=_sizes("intermediate_size", "num_experts", "num_local_experts"),
    settings={"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
)
MIXTRAL = Family(
    blocks=("block_sparse_moe", "mlp"),
    projections=("w1", "w3", "w2"),
    size_names=_sizes("intermediate_size", "num_experts", "num_local_experts"),
)
LLAMA4 = Family(
    blocks=("feed_forward",),
    routers=("router",),
    stacks_input_first=True,
    shared="shared_expert",
    score="sigmoid",
    renormalize=False,
    on_input=True,
    size_names=_sizes("intermediate_size", "num_local_experts"),
    settings={"moe_layers": None, "interleave_moe_layer_step": None},
)
GRANITE = Family(
    blocks=("block_sparse_moe",),
    routers=("router.layer", "router"),
    stacks=(("input_linear", "output_linear"), STACKED),
    size_names=_sizes("intermediate_size", "num_local_experts"),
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
    "olmoe": OLMOE,
    "granitemoe": GRANITE,
}
"""By the config's `model_type`."""

MULTIMODAL = ("qwen3_5_moe", "llama4")
"""The types in `FAMILIES` whose text model is described under `text_config`."""
