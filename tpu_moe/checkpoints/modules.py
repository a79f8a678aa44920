"""Finds the linear maps of one layer's MoE block among a checkpoint's names."""

import itertools
import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from tpu_moe.checkpoints.config import BlockConfig
from tpu_moe.checkpoints.families import LAYER_PREFIXES, PROJECTIONS, Family
from tpu_moe.checkpoints.files import Checkpoint
from tpu_moe.checkpoints.linear import Linear, Role

_IN_LAYER = re.compile(rf"({'|'.join(map(re.escape, LAYER_PREFIXES))})\.(\d+)\.(.*)")
# A stack's bias and scales follow an underscore and not a dot, as in "experts.down_proj_bias".
_IN_STACK = re.compile(r"(experts\.(?:gate_up|down)_proj)(?:_(\w+))?")


class Expert(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear

    def projections(self) -> dict[str, Linear]:
        return self._asdict()


@dataclass(frozen=True)
class BlockModules:
    router: Linear
    choice_bias: Linear | None  # it has only the part "bias"
    experts: list[Expert]
    shared: Expert | None
    shared_gate: Linear | None

    def linears(self) -> list[Linear]:
        """Every map with a weight. A stack, which all the experts share, comes once."""
        maps = *itertools.chain(*self.experts), *(self.shared or ()), self.shared_gate, self.router
        return list({linear.name: linear for linear in maps if linear is not None}.values())


def find_modules(checkpoint: Checkpoint, config: BlockConfig, layer: int) -> BlockModules:
    family, shape = config.family, config.shape
    prefix, modules = _tensors_of_block(checkpoint, family, layer)
    hidden, intermediate, num_experts = shape.hidden, shape.intermediate, shape.num_experts

    def linear(name: str, role: Role, inputs: int, outputs: int) -> Linear:
        return Linear(
            checkpoint=checkpoint,
            block=prefix,
            name=prefix + name,
            aliases=_aliases(family, prefix, name),
            role=role,
            parts=modules.pop(name, {}),
            inputs=inputs,
            outputs=outputs,
            has_bias=family.has_biases,
        )

    def unstacked(name: str, role: Role, projections: tuple[str, str, str], width: int) -> Expert:
        sizes = (hidden, width), (hidden, width), (width, hidden)
        return Expert._make(
            linear(f"{name}.{projection}", role, *size)
            for projection, size in zip(projections, sizes, strict=True)
        )

    def stacked(gate_up: Linear, down: Linear, expert: int) -> Expert:
        halves = slice(0, intermediate), slice(intermediate, None)
        if family.interleaved:
            halves = slice(0, None, 2), slice(1, None, 2)
        return Expert._make(
            replace(
                whole, columns=columns, stack=(expert, num_experts), input_first=family.stacks_input_first
            )
            for whole, columns in zip((gate_up, gate_up, down), (*halves, None), strict=True)
        )

    router = linear(
        next(filter(modules.__contains__, family.routers), family.routers[0]), "router", hidden, num_experts
    )
    choice_bias = None
    if family.choice_bias is not None:
        name = router.parts.pop(family.choice_bias, None)
        choice_bias = replace(
            router, name=f"{router.name}.{family.choice_bias}", parts={} if name is None else {"bias": name}
        )

    # Both branches check the count first, so that an absurd one costs no time or memory.
    if stack := next((names for names in family.stacks if names[0] in modules), None):
        gate_up = linear(stack[0], "routed", hidden, 2 * intermediate)
        down = linear(stack[1], "routed", intermediate, hidden)
        largest = max(gate_up.parts, key=lambda part: math.prod(gate_up.tensor(part).shape))
        stored = gate_up.tensor(largest).shape
        _check_expert_count(gate_up.parts[largest], stored[0] if stored and all(stored) else 0, num_experts)
        experts = [stacked(gate_up, down, expert) for expert in range(num_experts)]
    else:
        numbers = {name.split(".")[1] for name in modules if name.startswith("experts.")}
        _check_expert_count(f"{prefix}experts", len(numbers), num_experts)
        experts = [
            unstacked(f"experts.{e}", "routed", family.projections, intermediate) for e in range(num_experts)
        ]

    shared = shared_gate = None
    if config.shared_width:
        shared = unstacked(str(family.shared), "shared", PROJECTIONS, config.shared_width)
        shared_gate = None if family.shared_gate is None else linear(family.shared_gate, "router", hidden, 1)
    if modules:
        raise ValueError(
            f"{prefix}{min(modules)} has no place in the block that config.json describes, and the result "
            "would be wrong without it; check that the config belongs to these weights"
        )
    return BlockModules(router, choice_bias, experts, shared, shared_gate)


def _check_expert_count(name: str, found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(
            f"{name} holds {found} experts, but config.json calls for {expected}; "
            "check that it belongs to these weights"
        )


def _aliases(family: Family, prefix: str, module: str) -> tuple[str, ...]:
    """transformers renames modules as it loads and saves them, and quantisers record the names in memory."""
    layers, number, _ = prefix.removesuffix(".").rsplit(".", 2)
    parent, dot, last = module.rpartition(".")
    modules = [module]
    if stack := next((names for names in family.stacks if module in names), None):
        projections = PROJECTIONS[:2] if module == stack[0] else PROJECTIONS[2:]
        modules += [f"experts.0.{projection}" for projection in projections]
    elif last in family.projections:
        modules.append(parent + dot + PROJECTIONS[family.projections.index(last)])
    prefixes = [layers] if layers == LAYER_PREFIXES[0] else LAYER_PREFIXES  # a text model's never changes
    names = map(".".join, itertools.product(prefixes, [number], family.blocks, modules))
    return tuple(name for name in dict.fromkeys(names) if name != prefix + module)


def _tensors_of_block(
    checkpoint: Checkpoint, family: Family, layer: int
) -> tuple[str, dict[str, dict[str, str]]]:
    """The block's prefix, and its tensors' full names by module and part."""
    layers, sparse_layers = set(), set()
    prefix = ""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in checkpoint.names:
        if (match := _IN_LAYER.fullmatch(name)) is None:
            continue
        number, (block, _, rest) = int(match[2]), match[3].partition(".")
        layers.add(number)
        if block not in family.blocks:
            continue
        if rest.startswith(("experts.", *(f"{router}." for router in family.routers))):
            sparse_layers.add(number)
        if number != layer:
            continue
        if prefix not in ("", name.removesuffix(rest)):
            raise ValueError(
                f"{checkpoint.source} holds layer {layer} under two prefixes, {prefix}* and "
                f"{name.removesuffix(rest)}*; remove one of the two"
            )
        prefix = name.removesuffix(rest)
        module, part = _module_and_part(rest)
        if (other := modules[module].setdefault(part, name)) != name:
            raise ValueError(f"{other} and {name} are two names for one tensor; remove one of the two")

    if layer in sparse_layers:
        return prefix, dict(modules)
    if not sparse_layers:
        raise ValueError(
            f"{checkpoint.source} has no tensor named like model.layers.N.{family.blocks[0]}."
            f"{family.routers[0]}.weight; load the model's release in the Hugging Face format"
        )
    fault = "is a dense layer, with no experts" if layer in layers else "does not exist"
    raise ValueError(f"layer {layer} of {checkpoint.source} {fault}; pass one of {_spans(sparse_layers)}")


def _module_and_part(name: str) -> tuple[str, str]:
    if in_stack := _IN_STACK.fullmatch(name):
        part = in_stack[2] or "weight"
        return in_stack[1], f"weight_{part}" if part in ("scale", "scale_inv") else part
    module, _, part = name.rpartition(".")
    return module, part


def _spans(numbers: set[int]) -> str:
    if len(numbers) > 2 and len(numbers) == max(numbers) - min(numbers) + 1:
        return f"{min(numbers)} to {max(numbers)}"
    return ", ".join(map(str, sorted(numbers)))
