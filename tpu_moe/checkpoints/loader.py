"""The steps of `load_moe_block`: config, family, modules, and only then the weights."""

import os
from typing import Any

from tpu_moe import backends
from tpu_moe.checkpoints.block import MoeBlock
from tpu_moe.checkpoints.families import family_of
from tpu_moe.checkpoints.files import Checkpoint
from tpu_moe.checkpoints.formats import decoder_of
from tpu_moe.checkpoints.modules import Expert, find_modules
from tpu_moe.checkpoints.reader import Reader
from tpu_moe.layer import AnyExperts
from tpu_moe.parallel import Parallel, place_from
from tpu_moe.shapes import LayerShape


def load(
    source: str | os.PathLike[str],
    revision: str | None,
    layer: int,
    parallel: Parallel | None,
    activation_dtype: Any,
    dtype: Any,
) -> MoeBlock:
    checkpoint = Checkpoint(source, revision)
    config = checkpoint.config
    family, shape = family_of(config), LayerShape.from_config(config)
    options = family.router_options(config, shape.top_k)
    reader = Reader(decoder_of(checkpoint), family.activation(config), dtype, f"Layer {layer}")
    modules = find_modules(checkpoint, family, shape, layer)

    router, router_bias = reader.floats(modules.router)
    small = {
        "router": router,
        "router_bias": router_bias,
        "choice_bias": None if modules.choice_bias is None else reader.bias(modules.choice_bias),
        "shared_gate": None if modules.shared_gate is None else reader.floats(modules.shared_gate)[0],
    }

    def read(experts: list[Expert], *, shared: bool) -> AnyExperts:
        if parallel is None:
            return reader.experts(experts, pack=True)
        return place_from(
            lambda ids, columns: reader.experts(experts[ids], columns, pack=False),
            parallel,
            num_experts=len(experts),
            intermediate_size=experts[0].down.inputs,
            column_block=reader.column_block(experts[0]) if parallel.tensor_axes else None,
            shared=shared,
            activation_dtype=activation_dtype,
        )

    # As one more expert, a shared one saves the kernels two launches and a pass over the output. XLA would
    # read it again for each small tile, and on a mesh one shard would get all of its work.
    backend = backends.choose(None, ("gmm",), "bfloat16" if dtype is None else dtype, ()).backend
    routed, shared = modules.experts, modules.shared
    if backend.name != "xla" and parallel is None and shared and reader.are_alike(routed[0], shared):
        routed, shared = [*routed, shared], None
    return MoeBlock(
        **(small if parallel is None else parallel.replicate(small)),  # type: ignore[arg-type]
        experts=read(routed, shared=False),
        shared=None if shared is None else read([shared], shared=True),
        options=options,
        on_input=family.on_input,
        shared_is_appended=shared is not modules.shared,
        parallel=parallel,
        activation_dtype=activation_dtype,
    )
