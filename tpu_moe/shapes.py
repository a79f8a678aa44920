"""The size of a model's MoE layer, from the fields of its Hugging Face config.json."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
    if not isinstance(text, dict):
        raise ValueError(f"text_config in {path} is {text!r}; it should hold the text model's fields")
    return config | {name: value for name, value in text.items() if value is not None or name not in config}


def config_count(name: str, value: Any, *, at_least: int = 1) -> int:
    """The value of a field of config.json that must be a whole number."""
    if type(value) is not int or value < at_least:
        raise ValueError(f"the config's {name} is {value!r}; write an integer, {at_least} or more")
    return value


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
                    return config_count(name, config[name])
            raise ValueError(
                f"the config has no {' or '.join(names)}; pass that of a Mixture-of-Experts model"
            )

        return LayerShape(**{field: size(names) for field, names in _FIELDS.items()})

    @staticmethod
    def from_file(path: str | os.PathLike[str]) -> "LayerShape":
        return LayerShape.from_config(read_config(path))
