"""The steps of `load_moe_block`: config, modules, their schemes, and only then the weights."""

import os
from collections.abc import Mapping
from typing import Any

from tpu_moe import backends
from tpu_moe.checkpoints.block import MoeBlock
from tpu_moe.checkpoints.config import block_config, check_has_experts
from tpu_moe.checkpoints.files import Checkpoint
from tpu_moe.checkpoints.methods import scheme_finder
from tpu_moe.checkpoints.modules import Expert, find_modules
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
    check_has_experts(config, layer)
    schemes = {linear.name: scheme_of(linear) for linear in modules.linears()}
    _check_one_scheme(modules.experts, schemes)
    reader = Reader(schemes, dtype, f"Layer {layer}")

    router, router_bias = reader.floats(modules.router)
    small = {
        "router": router,
        "router_bias": router_bias,
        "choice_bias": None if modules.choice_bias is None else reader.bias(modules.choice_bias),
        "shared_gate": None if modules.shared_gate is None else reader.floats(modules.shared_gate)[0],
    }

    def read(experts: list[Expert], *, shared: bool) -> AnyExperts:
        if parallel is None:
            return reader.experts(experts, config.activation, pack=True)
        return place_from(
            lambda ids, columns: reader.experts(experts[ids], config.activation, columns, pack=False),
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
    routed, shared = modules.experts, modules.shared
    if backend.name != "xla" and parallel is None and shared and reader.are_alike(routed[0], shared):
        routed, shared = [*routed, shared], None
    return MoeBlock(
        **(small if parallel is None else parallel.replicate(small)),  # type: ignore[arg-type]
        experts=read(routed, shared=False),
        shared=None if shared is None else read([shared], shared=True),
        options=config.options,
        on_input=config.family.on_input,
        shared_is_appended=shared is not modules.shared,
        parallel=parallel,
        activation_dtype=activation_dtype,
    )


def _check_one_scheme(experts: list[Expert], schemes: Mapping[str, Scheme]) -> None:
    """From the config alone, since on a mesh no process reads all of the experts."""
    for expert in experts:
        for linear, first in zip(expert, experts[0], strict=True):
            if schemes[linear.name].decoder != schemes[first.name].decoder:
                raise ValueError(
                    f"quantization_config gives {linear.name} another scheme than {first.name}; "
                    "load a release whose experts are all stored alike"
                )
