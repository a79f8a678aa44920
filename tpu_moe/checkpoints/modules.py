"""Finds the linear maps of one layer's MoE block among a checkpoint's names. It opens no shard."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from tpu_moe.checkpoints.families import LAYER_PREFIXES, PROJECTIONS, Family
from tpu_moe.checkpoints.files import Checkpoint
from tpu_moe.checkpoints.linear import Linear
from tpu_moe.shapes import LayerShape

_IN_LAYER = re.compile(rf"({'|'.join(map(re.escape, LAYER_PREFIXES))})\.(\d+)\.(.*)")
# A stack is a bare parameter, so its parts are suffixes: "experts.down_proj_bias".
_IN_STACK = re.compile(r"(experts\.(?:gate_up|down)_proj)(?:_(\w+))?")


class Expert(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class BlockModules:
    router: Linear
    choice_bias: Linear | None  # it has only the part "bias"
    experts: list[Expert]
    shared: Expert | None
    shared_gate: Linear | None


def find_modules(checkpoint: Checkpoint, family: Family, shape: LayerShape, layer: int) -> BlockModules:
    prefix, modules = _modules(checkpoint, family, layer)
    hidden, intermediate, num_experts = shape.hidden, shape.intermediate, shape.num_experts

    def linear(name: str, inputs: int, outputs: int) -> Linear:
        parts = modules.pop(name, {})
        return Linear(checkpoint=checkpoint, name=prefix + name, parts=parts, inputs=inputs, outputs=outputs)

    def unstacked(name: str, projections: tuple[str, str, str], width: int) -> Expert:
        gate, up, down = (f"{name}.{projection}" for projection in projections)
        return Expert(linear(gate, hidden, width), linear(up, hidden, width), linear(down, width, hidden))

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
        next(filter(modules.__contains__, family.routers), family.routers[0]), hidden, num_experts
    )
    choice_bias = None
    if family.choice_bias is not None:
        name = router.parts.pop(family.choice_bias, None)
        choice_bias = replace(
            router, name=f"{router.name}.{family.choice_bias}", parts={} if name is None else {"bias": name}
        )

    if stack := next((names for names in family.stacks if names[0] in modules), None):
        wholes = linear(stack[0], hidden, 2 * intermediate), linear(stack[1], intermediate, hidden)
        experts = [stacked(*wholes, expert) for expert in range(num_experts)]
    else:
        # A wrong count fails here, before it can cost time or memory.
        found = len({name.split(".")[1] for name in modules if name.startswith("experts.")})
        if found != num_experts:
            raise ValueError(
                f"{prefix}experts holds {found} experts, but config.json calls for {num_experts}; "
                "check that it belongs to these weights"
            )
        experts = [unstacked(f"experts.{e}", family.projections, intermediate) for e in range(num_experts)]

    shared = shared_gate = None
    if shared_width := family.shared_width(checkpoint.config, intermediate):
        shared = unstacked(str(family.shared), PROJECTIONS, shared_width)
        shared_gate = None if family.shared_gate is None else linear(family.shared_gate, hidden, 1)
    if modules:
        raise ValueError(
            f"{prefix}{min(modules)} has no place in the block that config.json describes, and the result "
            "would be wrong without it; check that the config belongs to these weights"
        )
    return BlockModules(router, choice_bias, experts, shared, shared_gate)


def _modules(checkpoint: Checkpoint, family: Family, layer: int) -> tuple[str, dict[str, dict[str, str]]]:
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
        if number == layer:
            prefix = name.removesuffix(rest)
            module, _, part = rest.rpartition(".")
            if in_stack := _IN_STACK.fullmatch(rest):
                module, part = in_stack[1], in_stack[2] or "weight"
                part = f"weight_{part}" if part in ("scale", "scale_inv") else part
            modules[module][part] = name

    if layer in sparse_layers:
        return prefix, dict(modules)
    if not sparse_layers:
        raise ValueError(
            f"{checkpoint.source} has no tensor named like model.layers.N.{family.blocks[0]}."
            f"{family.routers[0]}.weight; load the model's release in the Hugging Face format"
        )
    fault = "is a dense layer, with no experts" if layer in layers else "does not exist"
    raise ValueError(f"layer {layer} of {checkpoint.source} {fault}; pass one of {_spans(sparse_layers)}")


def _spans(numbers: set[int]) -> str:
    if len(numbers) > 2 and len(numbers) == max(numbers) - min(numbers) + 1:
        return f"{min(numbers)} to {max(numbers)}"
    return ", ".join(map(str, sorted(numbers)))
