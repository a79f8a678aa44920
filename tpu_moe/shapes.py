"""The size of a model's MoE layer, from the fields of its Hugging Face config.json."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_moe import checks

# Families name the same size differently. The first name that a config has wins.
_FIELDS = {
    "hidden": ("hidden_size",),
    "intermediate": ("moe_intermediate_size", "intermediate_size"),
    "num_experts": ("n_routed_experts", "num_experts", "num_local_experts"),
    "top_k": ("num_experts_per_tok",),
}


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A config.json, with the fields under `text_config` lifted to the top."""
    try:
        config = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}); pass a model's config.json") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds a {type(config).__name__}; pass a model's config.json")
    text = config.get("text_config") or {}
    checks.instance(f"text_config in {path}", text, dict, "pass a model's config.json")
    return config | {name: value for name, value in text.items() if value is not None or name not in config}


@dataclass(frozen=True)
class LayerShape:
    hidden: int
    intermediate: int
    num_experts: int
    top_k: int

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "LayerShape":
        def size(names: tuple[str, ...]) -> int:
            for name in names:
                if config.get(name) is not None:
                    return checks.count(name, config[name])
            raise ValueError(
                f"the config has no {' or '.join(names)}; pass that of a Mixture-of-Experts model"
            )

        return LayerShape(**{field: size(names) for field, names in _FIELDS.items()})

    @staticmethod
    def from_file(path: str | os.PathLike[str]) -> "LayerShape":
        return LayerShape.from_config(read_config(path))
