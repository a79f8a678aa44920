"""Finds the parts of one layer's MoE block among its tensors."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tpu_moe.checkpoints.config import BlockConfig
from tpu_moe.checkpoints.families import LAYER_PREFIXES
from tpu_moe.checkpoints.family import Layout
from tpu_moe.checkpoints.files import Checkpoint
from tpu_moe.checkpoints.layers import check_has_experts
from tpu_moe.checkpoints.linear import Linear, Role
from tpu_moe.checkpoints.names import BlockNames, find_block


class Expert(NamedTuple):
    gate: Linear | None
    up: Linear
    down: Linear

    def projections(self) -> dict[str, Linear]:
        return {name: linear for name, linear in zip(self._fields, self, strict=True) if linear is not None}


@dataclass(frozen=True)
class BlockModules:
    experts: list[Expert]
    shared: Expert | None
    # By their fields of `MoeBlock`. A vector or a table has the one part "weight".
    maps: dict[str, Linear]
    vectors: dict[str, Linear]
    expert_table: Linear | None

    def linears(self) -> list[Linear]:
        """Every map with a weight. A stack, which all the experts share, comes once."""
        maps = [linear for expert in (*self.experts, self.shared or ()) for linear in expert]
        return list({m.name: m for m in (*maps, *self.maps.values()) if m is not None}.values())


def find_modules(checkpoint: Checkpoint, config: BlockConfig, layer: int) -> BlockModules:
    family, shape, hidden = config.family, config.shape, config.model_width
    names = find_block(checkpoint, config, layer)
    modules = names.modules
    common: dict[str, Any] = {
        "checkpoint": checkpoint,
        "block": names.prefixes,
        "has_bias": family.has_biases,
    }

    def linear(name: str, role: Role, inputs: int, outputs: int) -> Linear:
        return Linear(
            **common,
            name=names.full(name),
            find_aliases=functools.partial(names.aliases, name),
            role=role,
            parts=modules.pop(name, {}),
            inputs=inputs,
            outputs=outputs,
        )

    def tensor(alternatives: tuple[str, ...], rows: int, columns: int) -> Linear:
        name, parts = names.pop_tensor(alternatives)
        return Linear(**common, name=name, role="other", parts=parts, inputs=rows, outputs=columns)

    def expert(parent: str, layouts: tuple[Layout, ...], role: Role, inputs: int, width: int) -> Expert:
        gate, up, down = next((each for each in layouts if parent + each[1] in modules), layouts[0])
        last = linear(parent + down, role, width, inputs)
        if gate != up:
            first = None if gate is None else linear(parent + gate, role, inputs, width)
            return Expert(first, linear(parent + up, role, inputs, width), last)
        joined = linear(parent + up, role, inputs, 2 * width)
        halves = slice(0, width), slice(width, None)
        if family.interleaved:
            halves = slice(0, None, 2), slice(1, None, 2)
        return Expert(replace(joined, columns=halves[0]), replace(joined, columns=halves[1]), last)

    # These come first, since some lie among the router's own tensors.
    lengths = {"router_norm": hidden, "input_norm": hidden, "expert_scale": shape.num_experts}
    if config.has_latent_norm:
        lengths["latent_norm"] = shape.hidden
    vectors = {
        key: tensor((name,), 1, lengths[key]) for key, name in family.vectors.items() if key in lengths
    }
    table = None
    if config.hashed_tokens:
        table = tensor((str(family.expert_table),), config.hashed_tokens, shape.top_k)
    elif family.choice_biases:
        vectors["choice_bias"] = tensor(family.choice_biases, 1, shape.num_experts)

    router = next(filter(modules.__contains__, family.routers), family.routers[0])
    maps = {"router": linear(router, "other", hidden, shape.num_experts)}
    if family.latent is not None and config.is_latent:
        maps["to_latent"] = linear(family.latent[0], "other", hidden, shape.hidden)
        maps["from_latent"] = linear(family.latent[1], "other", shape.hidden, hidden)

    # Both branches check the count first, so that an absurd one costs no time or memory.
    count, sizes = shape.num_experts, (shape.hidden, shape.intermediate)
    if any(up in modules for _, up, _ in family.stacks):
        stacks = expert("", family.stacks, "routed", *sizes)
        largest = max(stacks.up.parts, key=lambda part: math.prod(stacks.up.tensors[part].shape))
        stored = stacks.up.tensors[largest].shape
        _check_expert_count(stacks.up.parts[largest], stored[0] if stored and all(stored) else 0, count)
        experts = [Expert._make(s and replace(s, stack=(e, count)) for s in stacks) for e in range(count)]
    else:
        numbers = {name.split(".")[1] for name in modules if name.startswith("experts.")}
        _check_expert_count(names.full("experts"), len(numbers), count)
        experts = [expert(f"experts.{e}.", family.projections, "routed", *sizes) for e in range(count)]

    shared = None
    if config.shared_width:
        parent = _first_parent(names, family.shared_experts)
        shared = expert(f"{parent}.", family.projections, "shared", hidden, config.shared_width)
        if family.shared_gate is not None:
            maps["shared_gate"] = linear(family.shared_gate, "other", hidden, 1)
    if modules:
        raise ValueError(
            f"{min(name for parts in modules.values() for name in parts.values())} has no place in the block "
            "that config.json describes, and the result would be wrong without it; check that the config "
            "belongs to these weights"
        )
    check_has_experts(family, config.fields, layer, is_draft=names.layers not in LAYER_PREFIXES)
    return BlockModules(experts, shared, maps, vectors, table)


def _first_parent(names: BlockNames, alternatives: tuple[str, ...]) -> str:
    present = {module.partition(".")[0] for module in names.modules}
    return next(filter(present.__contains__, alternatives), alternatives[0])


def _check_expert_count(name: str, found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(
            f"{name} holds {found} experts, but config.json calls for {expected}; "
            "check that it belongs to these weights"
        )
