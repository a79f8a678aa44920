"""Finds the tensors of one layer's MoE block among a checkpoint's names."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass

from tpu_moe.checkpoints.config import BlockConfig
from tpu_moe.checkpoints.families import LAYER_PREFIXES
from tpu_moe.checkpoints.family import PROJECTIONS, Family
from tpu_moe.checkpoints.files import Checkpoint
from tpu_moe.checkpoints.layers import count_layers

# A stack's bias and scales follow an underscore and not a dot, as in "experts.down_proj_bias".
_IN_STACK = re.compile(r"(experts\.(?:gate_up|up|down)_proj)(?:_(\w+))?")


@dataclass(frozen=True)
class BlockNames:
    """A module's name is relative to the block, or for one of `Family.beside` to the layer."""

    family: Family
    layers: str  # such as "model.layers"
    number: str
    block: str  # such as "mlp."; empty if every module lies beside it
    modules: dict[str, dict[str, str]]  # the tensors' full names, by module and part

    @functools.cached_property
    def prefixes(self) -> tuple[str, ...]:
        """What the names of the block's tensors start with. That of the routed experts is first."""
        own = self.block or "experts.", *(f"{module}." for module in self.family.beside)
        return tuple(f"{self.layers}.{self.number}.{name}" for name in own)

    def full(self, module: str) -> str:
        block = "" if module.partition(".")[0] in self.family.beside else self.block
        return f"{self.layers}.{self.number}.{block}{module}"

    def aliases(self, module: str) -> tuple[str, ...]:
        """transformers renames modules as it loads and saves them, and quantisers record those in memory."""
        family, (parent, dot, last) = self.family, module.rpartition(".")
        modules = [module]
        for layouts, name, within in (
            (family.stacks, module, "experts.0."),
            (family.projections, last, parent + dot),
        ):
            for layout in layouts:
                if name in layout:
                    modules += [
                        f"{within}{usual}"
                        for usual, own in zip(PROJECTIONS, layout, strict=True)
                        if own == name
                    ]
        is_beside = module.partition(".")[0] in family.beside
        blocks = [""] if is_beside else [f"{block}." for block in family.blocks]
        # A text model's prefix never changes, and nor does a draft's.
        prefixes = LAYER_PREFIXES if self.layers in LAYER_PREFIXES[1:] else [self.layers]
        names = {f"{p}.{self.number}.{b}{m}": None for p in prefixes for b in blocks for m in modules}
        del names[self.full(module)]
        return tuple(names)

    def pop_tensor(self, alternatives: tuple[str, ...]) -> tuple[str, dict[str, str]]:
        """Takes out a tensor that is no module's weight. Gives its name, and it as the part "weight"."""
        for name in alternatives:
            module, part = _module_and_part(name)
            if part in (parts := self.modules.get(module, {})):
                found = parts.pop(part)
                if not parts:
                    del self.modules[module]
                return found, {"weight": found}
        return self.full(alternatives[0]), {}


def find_block(checkpoint: Checkpoint, config: BlockConfig, layer: int) -> BlockNames:
    family, count = config.family, count_layers(config.family, config.fields)
    first_layers = dict.fromkeys(LAYER_PREFIXES, 0)
    if family.draft_prefix is not None and count is not None:
        first_layers |= dict.fromkeys((family.draft_prefix, f"model.{family.draft_prefix}"), count)
    in_layer = re.compile(rf"({'|'.join(map(re.escape, first_layers))})\.(\d+)\.(([^.]*)\.?(.*))")
    marks_experts = ("experts.", *(f"{router}." for router in family.routers))

    layers, sparse_layers = set(), set()
    places: dict[tuple[str, str], None] = {}
    blocks: dict[str, None] = {}
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in checkpoint.names:
        if (match := in_layer.fullmatch(name)) is None:
            continue
        prefix, digits, in_the_layer, block, rest = match.groups()
        number = first_layers[prefix] + int(digits)
        layers.add(number)
        if block in family.beside:
            block, rest = "", in_the_layer
        elif block not in family.blocks:
            continue
        if rest.startswith(marks_experts):
            sparse_layers.add(number)
        if number != layer:
            continue
        places[prefix, digits] = None
        if block:
            blocks[f"{block}."] = None
        if len(places) > 1 or len(blocks) > 1:
            first = ".".join((*next(iter(places)), next(iter(blocks), "")))
            raise ValueError(
                f"{checkpoint.source} holds layer {layer} under two prefixes, {first}* and "
                f"{name.removesuffix(rest)}*; remove one of the two"
            )
        module, part = _module_and_part(rest)
        if (other := modules[module].setdefault(part, name)) != name:
            raise ValueError(f"{other} and {name} are two names for one tensor; remove one of the two")

    if layer in sparse_layers:
        return BlockNames(family, *next(iter(places)), next(iter(blocks), ""), dict(modules))
    if not sparse_layers:
        router = ".".join((*family.blocks[:1], family.routers[0]))
        raise ValueError(
            f"{checkpoint.source} has no tensor named like model.layers.N.{router}.weight; "
            "load the model's release in the Hugging Face format"
        )
    fault = "is a dense layer, with no experts" if layer in layers else "does not exist"
    raise ValueError(f"layer {layer} of {checkpoint.source} {fault}; pass one of {_spans(sparse_layers)}")


def _module_and_part(name: str) -> tuple[str, str]:
    if in_stack := _IN_STACK.fullmatch(name):
        part = in_stack[2] or "weight"
        return in_stack[1], f"weight_{part}" if part in ("scale", "scale_inv") else part
    module, dot, part = name.rpartition(".")
    return (module, part) if dot else (name, "weight")


def _spans(numbers: set[int]) -> str:
    if len(numbers) > 2 and len(numbers) == max(numbers) - min(numbers) + 1:
        return f"{min(numbers)} to {max(numbers)}"
    return ", ".join(map(str, sorted(numbers)))
