"""`Family`: what sets one family of models apart, in the names of its tensors, its router and its config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tpu_moe.checkpoints.fields import Fields

Layout = tuple[str | None, str, str]
"""The modules of gate, up and down. Ungated experts have no gate, and a name that is repeated holds both."""

PROJECTIONS: Layout = ("gate_proj", "up_proj", "down_proj")
STACKED: Layout = ("experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj")


@dataclass(frozen=True, kw_only=True)
class Family:
    """Tensors' names are relative to the block. A field in the plural lists alternatives."""

    blocks: tuple[str, ...] = ("mlp",)
    beside: tuple[str, ...] = ()  # modules that belong to the block, but lie directly under the layer
    draft_prefix: str | None = None  # where draft layers lie, if they are numbered from 0 again

    projections: tuple[Layout, ...] = (PROJECTIONS,)  # under "experts.N", and under the shared expert
    stacks: tuple[Layout, ...] = (STACKED,)  # each holding all experts
    stacks_input_first: tuple[bool, ...] = (False,)  # whether a float stack is [E, inputs, outputs]
    interleaved: bool = False  # a stack's even outputs are the gate
    has_biases: bool = False  # on the router and on the experts
    activation: str = "named"  # a key of `config.ACTIVATIONS`
    shared_experts: tuple[str, ...] = ()
    shared_gate: str | None = None
    latent: tuple[str, str] | None = None  # the maps to the routed experts' narrower rows, and back

    routers: tuple[str, ...] = ("gate",)
    score: str = "softmax"
    renormalize: bool = True
    on_input: bool = False
    choice_biases: tuple[str, ...] = ()
    expert_table: str | None = None  # in a hash-routed layer, each token id's experts
    vectors: Mapping[str, str] = field(default_factory=dict)  # by their field of `MoeBlock`

    # The settings that this family's block reads, with their defaults in transformers.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # The config's keys for a size or a setting, where families differ. The alias that wins is first.
    keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Keys that would change the block in the model's other implementations, with the values that do not.
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # The keys that say which layers have experts, in transformers' order of precedence.
    layer_keys: tuple[str, ...] = ()

    def key(self, fields: Fields, name: str) -> str:
        """The key under which a config has a setting."""
        return fields.first(*self.keys.get(name, (name,)))

    def defaults(self) -> Fields:
        settings = {"hidden_act": "silu", **self.settings}
        return Fields({self.keys.get(name, (name,))[-1]: value for name, value in settings.items()})

    def but(self, **changes: Any) -> "Family":
        """With these fields replaced, except that mappings are added to."""
        for name in changes.keys() & {"settings", "keys", "fixed"}:
            changes[name] = {**getattr(self, name), **changes[name]}
        return replace(self, **changes)
