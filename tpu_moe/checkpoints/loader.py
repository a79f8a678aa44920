"""The steps of `load_moe_block`: config, modules, their schemes, and only then the weights."""

import os
from collections.abc import Mapping
from typing import Any

from tpu_moe import backends
from tpu_moe.checkpoints.block import MoeBlock
from tpu_moe.checkpoints.config import block_config
from tpu_moe.checkpoints.files import Checkpoint
from tpu_moe.checkpoints.methods import scheme_finder
from tpu_moe.checkpoints.modules import Expert, find_modules
from tpu_moe.checkpoints.orientation import oriented
from tpu_moe.checkpoints.reader import Reader
from tpu_moe.checkpoints.schemes import Scheme
from tpu_moe.layer import AnyExperts
from tpu_moe.parallel import Parallel, place_from
from tpu_moe_kernels.interface.backend import Problem


def load(
    source: str | os.PathLike[str],
    revision: str | None,
    layer: int,
    parallel: Parallel | None,
    activation_dtype: Any,
    dtype: Any,
) -> MoeBlock:
    checkpoint = Checkpoint(source, revision)
    config = block_config(checkpoint.config, layer)
    scheme_of = scheme_finder(checkpoint, config)
    modules = find_modules(checkpoint, config, layer)
    schemes = {linear.name: scheme_of(linear) for linear in modules.linears()}
    _check_one_scheme(modules.experts, schemes)
    reader = Reader(schemes, dtype, f"Layer {layer}")

    small: dict[str, Any] = dict.fromkeys(("choice_bias", "shared_gate"))
    small["router"], small["router_bias"] = reader.floats(modules.maps["router"])
    small |= {name: reader.floats(linear)[0] for name, linear in modules.maps.items() if name != "router"}
    small |= {name: reader.vector(v, is_bias=name == "choice_bias") for name, v in modules.vectors.items()}
    if modules.expert_table is not None:
        small["expert_table"] = reader.expert_table(modules.expert_table, config.shape.num_experts)

    def read(experts: list[Expert], *, shared: bool) -> AnyExperts:
        activation = config.shared_activation if shared else config.activation
        if parallel is None:
            return reader.experts(experts, activation, pack=True)
        return place_from(
            lambda ids, columns: reader.experts(experts[ids], activation, columns, pack=False),
            parallel,
            num_experts=len(experts),
            intermediate_size=experts[0].down.inputs,
            column_block=reader.column_block(experts[0]) if parallel.tensor_axes else None,
            shared=shared,
            activation_dtype=activation_dtype,
        )

    # Appending the shared expert to the routed ones saves two kernel launches and a pass over the output.
    # It does not pay on XLA, which would read it again for each tile, or on a mesh, where one shard would
    # get all of its work.
    backend = backends.choose(None, Problem(("gmm",), "bfloat16" if dtype is None else dtype))
    routed, shared = oriented(modules.experts, config.family, schemes), modules.shared
    may_append = not config.is_latent and config.activation == config.shared_activation
    if (
        backend.name != "xla"
        and parallel is None
        and shared
        and may_append
        and reader.are_alike(routed[0], shared)
    ):
        routed, shared = [*routed, shared], None
    return MoeBlock(
        **(small if parallel is None else parallel.replicate(small)),
        experts=read(routed, shared=False),
        shared=None if shared is None else read([shared], shared=True),
        options=config.options,
        norm_epsilon=config.norm_epsilon,
        on_input=config.family.on_input,
        shared_is_appended=shared is not modules.shared,
        parallel=parallel,
        activation_dtype=activation_dtype,
    )


def _check_one_scheme(experts: list[Expert], schemes: Mapping[str, Scheme]) -> None:
    """From the config alone, since on a mesh no process reads all of the experts."""
    for expert in experts:
        for linear, first in zip(expert, experts[0], strict=True):
            if linear and first and schemes[linear.name].decoder != schemes[first.name].decoder:
                raise ValueError(
                    f"quantization_config gives {linear.name} another scheme than {first.name}; "
                    "load a release whose experts are all stored alike"
                )
