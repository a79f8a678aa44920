"""The size of a model's MoE layer, from the fields of its Hugging Face config.json."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SIZE_NAMES = {
    "hidden": ("moe_latent_size", "routed_expert_hidden_size", "hidden_size"),
    "intermediate": ("moe_intermediate_size", "intermediate_size"),
    "num_experts": ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"),
    "top_k": ("num_experts_per_tok", "num_experts_per_token", "moe_top_k", "top_k_experts"),
}
"""What the families call each size.

The names of a width are no synonyms: beside a narrower one, the last is the model's or a dense layer's.
"""

LARGEST_COUNT = 2**31 - 1


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The JSON object in a file such as config.json."""
    try:
        config = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}); pass a model's config.json") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds a {type(config).__name__}; pass a model's config.json")
    return config


def config_count(name: str, value: Any, *, at_least: int = 1) -> int:
    """The value of a field of config.json that must be a whole number."""
    if type(value) is not int or value < at_least:
        raise ValueError(f"the config's {name} is {value!r}; write an integer, {at_least} or more")
    if value > LARGEST_COUNT:
        raise ValueError(f"the config's {name} is {value}, over the limit of {LARGEST_COUNT}; correct it")
    return value


@dataclass(frozen=True)
class LayerShape:
    hidden: int
    intermediate: int
    num_experts: int
    top_k: int

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "LayerShape":
        """The one shape of the model's MoE layers. The fields under `text_config` come first."""
        text = _object("text_config", config.get("text_config"))
        fields = {name: value for part in (config, text) for name, value in part.items() if value is not None}

        def size(names: tuple[str, ...]) -> int:
            given = [name for name in names if name in fields]
            if not given:
                raise ValueError(
                    f"the config has no {' or '.join(names)}; pass that of a Mixture-of-Experts model"
                )
            name, value = given[0], config_count(given[0], fields[given[0]])
            synonyms = (name,) if names in (SIZE_NAMES["hidden"], SIZE_NAMES["intermediate"]) else names
            for path, other in _restatements(fields, synonyms):
                if other != value:
                    raise ValueError(
                        f"the config's {name} is {value}, but its {path} is {other!r}; "
                        "pass a config with the one size that you mean"
                    )
            return value

        return LayerShape(**{field: size(names) for field, names in SIZE_NAMES.items()})

    @staticmethod
    def from_file(path: str | os.PathLike[str]) -> "LayerShape":
        return LayerShape.from_config(read_config(path))


def _restatements(fields: Mapping[str, Any], names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Each key and value that gives a size under one of its names, for the model or for one layer."""
    yield from ((name, fields[name]) for name in names if name in fields)
    for layer, overrides in _object("per_layer_config", fields.get("per_layer_config")).items():
        path = f"per_layer_config.{layer}"
        yield from ((f"{path}.{name}", overrides[name]) for name in names if name in _object(path, overrides))


def _object(name: str, value: Any) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ValueError(f"the config's {name} is {value!r}; write an object")
    return value or {}
