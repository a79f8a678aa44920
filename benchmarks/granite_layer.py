"""Layer 0 of Granite 3.1 1B, run by transformers in float32: real weights, inputs and outputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import tpu_moe

REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "A mixture-of-experts layer sends each token to a few of its many small networks, and adds up what they "
    "return. In Python: def mean(xs): return sum(xs) / len(xs). Der Zug nach Wien fährt um 7:45 Uhr ab."
)


@dataclass(frozen=True)
class GraniteLayer:
    x: np.ndarray  # [T, H], the hidden states that reach the MoE block
    router: np.ndarray  # [H, E]
    top_k: int
    experts: tpu_moe.Experts
    y: np.ndarray  # [T, H], what transformers' block returns


def load() -> GraniteLayer:
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(REPOSITORY, num_hidden_layers=1, dtype=torch.float32)
    block = model.layers[0].block_sparse_moe
    seen: dict[str, Any] = {}
    block.register_forward_hook(lambda _, inputs, output: seen.update(x=inputs[0][0], y=output[0]))
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(REPOSITORY)(TEXT, return_tensors="pt"))

    def transposed(weight: Any) -> np.ndarray:
        return weight.detach().numpy().swapaxes(-1, -2)

    return GraniteLayer(
        x=seen["x"].numpy(),
        router=transposed(block.router.weight),
        top_k=model.config.num_experts_per_tok,
        experts=tpu_moe.Experts.from_fused(
            transposed(block.experts.gate_up_proj), transposed(block.experts.down_proj)
        ),
        y=seen["y"].numpy(),
    )
