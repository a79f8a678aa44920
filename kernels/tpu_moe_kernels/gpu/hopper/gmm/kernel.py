"""The grouped matmul, for every weight format.

    rows = lhs[gather[r] // top_k] if gather else lhs[r]
    pre_activations = [row_scale[r] * (rows @ w.matrix(g)) + w.bias(g) + addend[r] for w in weights]
    out[r] = activation(*pre_activations)

It computes the transpose: a slab of 64 weight columns is wgmma's first operand and the tokens are
its N, which may be any multiple of 8. So a tile is about as tall as its expert's rows, each weight
is read once, and quantised weights can be decoded in registers.

Blocks are persistent. In each, one warpgroup (`producer.py`) fills a ring of stages, and runs ahead
into the next tile. The others (`consumer.py`) share the rows, multiply their own slabs, and store
the results. Tall fp8 tiles are the exception: `row_consumer.py` says why it does not transpose.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.launch import launch
from tpu_moe_kernels.gpu.common.quantize_rows import scaled_rows_type
from tpu_moe_kernels.gpu.hopper.gmm import stores
from tpu_moe_kernels.gpu.hopper.gmm.consumer import Consumer
from tpu_moe_kernels.gpu.hopper.gmm.epilogue import TileEpilogue
from tpu_moe_kernels.gpu.hopper.gmm.producer import Producer
from tpu_moe_kernels.gpu.hopper.gmm.row_consumer import RowConsumer
from tpu_moe_kernels.gpu.hopper.gmm.schedule import GroupSchedule, OneTokenSchedule, Schedule, Tables
from tpu_moe_kernels.gpu.hopper.gmm.stages import RowStages
from tpu_moe_kernels.gpu.hopper.gmm.tiles import Tiles
from tpu_moe_kernels.gpu.hopper.gmm.weights import as_operand, extreme_test, reader_for
from tpu_moe_kernels.gpu.hopper.layout import SLAB
from tpu_moe_kernels.gpu.hopper.ring import Ring
from tpu_moe_kernels.interface.operands import Epilogue, OneToken, Product, Rows, ScaledRows, values_of
from tpu_moe_kernels.interface.rows import FP8
from tpu_moe_kernels.interface.sizes import round_up

NAME = "hopper_gmm"


class Inputs(NamedTuple):
    """The matmul's arrays; inside the kernel, their refs. The rows of `lhs` are multiples of 16 bytes."""

    lhs: Rows
    weights: tuple[Any, ...]  # `Weights`, packed
    groups: Array | OneToken  # their sizes, or one token's routes
    epilogue: Epilogue
    first_row: Array | None = None  # int32[1]
    gather: Array | None = None

    @property
    def lhs_values(self) -> Array:
        return values_of(self.lhs)

    @property
    def rows(self) -> int:
        if isinstance(self.groups, OneToken):
            return self.groups.ids.shape[0]
        return (self.lhs_values if self.gather is None else self.gather).shape[0]

    @property
    def experts(self) -> int:
        return self.groups.num_experts if isinstance(self.groups, OneToken) else self.groups.shape[0]


def scratch_types(inputs: Inputs, tiles: Tiles) -> dict[str, Any]:
    dtype, out_dtype, saved_dtype = (
        inputs.lhs_values.dtype,
        inputs.epilogue.out_dtype,
        inputs.epilogue.saved_dtype,
    )
    shares_staging = saved_dtype is None or saved_dtype == out_dtype
    readers = [reader_for(weight, tiles, dtype) for weight in inputs.weights]
    partial_sums = (tiles.shares, tiles.splits - 1, len(readers) * tiles.slabs, SLAB, tiles.rows)
    writer = RowConsumer if tiles.by_rows else stores.store_for(out_dtype)
    return {
        "rows": RowStages.types(tiles, dtype, pl.cdiv(inputs.weights[0].depth, tiles.depth)),
        "weights": [reader.stage_types() for reader in readers],
        "ring": Ring.types(tiles.stages, sum(reader.tma_copies for reader in readers), tiles.consumers),
        "staging": writer.staging_type(tiles, out_dtype),
        "saving_staging": None if shares_staging else stores.FloatStore.staging_type(tiles, saved_dtype),
        "partial_sums": plgpu.SMEM(partial_sums, jnp.float32) if tiles.splits > 1 else None,
        "meeting": plgpu.Barrier(num_arrivals=tiles.consumers),
        "tables": None if isinstance(inputs.groups, OneToken) else Tables.types(inputs.experts),
    }


@functools.partial(jax.jit, static_argnames=("tiles", "top_k"))
def gmm(inputs: Inputs, *, tiles: Tiles, top_k: int) -> Product:
    """The results have whole slabs: the columns past the weights' width are unspecified."""
    inputs = inputs._replace(weights=tuple(map(as_operand, inputs.weights)))
    width, steps = inputs.weights[0].width, pl.cdiv(inputs.weights[0].depth, tiles.depth)
    shape, out_dtype, saved_dtype = (
        (inputs.rows, round_up(width, SLAB)),
        inputs.epilogue.out_dtype,
        inputs.epilogue.saved_dtype,
    )

    def body(
        refs: Inputs,
        out: Any,
        *saved: Ref,
        rows: RowStages,
        weights: Sequence[dict[str, Ref]],
        ring: Ring,
        staging: Ref,
        saving_staging: Ref,
        partial_sums: Ref,
        meeting: Ref,
        tables: Tables,
    ) -> None:
        warpgroup = lax.axis_index("warpgroup")
        readers = [
            reader_for(w, tiles, rows.values.dtype, stages)
            for w, stages in zip(refs.weights, weights, strict=True)
        ]

        # Number the tiles. The producer sums the group sizes into tables that all warpgroups read.
        is_producer, column_tiles = warpgroup == tiles.consumers, pl.cdiv(shape[1], tiles.columns)
        is_extreme = extreme_test(refs.weights, rows.values.dtype)
        schedule: Schedule
        if isinstance(refs.groups, OneToken):
            schedule = OneTokenSchedule(tiles, column_tiles, is_extreme, refs.groups)
        else:
            schedule = GroupSchedule(tiles, column_tiles, is_extreme, tables, refs.experts)
            pl.when(is_producer)(functools.partial(schedule.fill, refs.groups, refs.first_row))
            plgpu.barrier_wait(tables.filled)

        # The producer loads each tile's steps into the ring.
        shared: Any = {"readers": readers, "rows": rows, "ring": ring, "tiles": tiles, "steps": steps}
        lhs_scale = refs.lhs.scale if isinstance(refs.lhs, ScaledRows) else None
        producer = Producer(
            **shared,
            lhs=refs.lhs_values,
            lhs_scale=lhs_scale,
            gather=refs.gather,
            top_k=top_k,
            row_count=refs.rows,
        )

        # The consumers multiply them, apply the epilogue and store the tile.
        epilogue = TileEpilogue(readers, refs.epilogue)
        consumer: Consumer | RowConsumer
        if tiles.by_rows:
            consumer = RowConsumer(**shared, epilogue=epilogue, out=out, staging=staging, width=width)
        else:
            store = stores.store_for(out_dtype)(out, staging, meeting, tiles, width)
            buffer = staging if saving_staging is None else saving_staging
            saving = [stores.FloatStore(ref, buffer, meeting, tiles, width) for ref in saved]
            consumer = Consumer(
                **shared, epilogue=epilogue, store=store, saving_stores=saving, partial_sums=partial_sums
            )
        lax.cond(is_producer, lambda: producer.run(schedule), lambda: consumer.run(schedule))

    out_type = scaled_rows_type(*shape) if out_dtype == FP8 else jax.ShapeDtypeStruct(shape, out_dtype)
    saved_types = (
        [] if saved_dtype is None else [jax.ShapeDtypeStruct(shape, saved_dtype)] * len(inputs.weights)
    )
    out, *pre_activations = launch(
        body,
        inputs,
        name=NAME,
        out_type=(out_type, *saved_types),
        blocks=tiles.blocks,
        warpgroups=tiles.consumers + 1,
        scratch=scratch_types(inputs, tiles),
    )
    return Product(out, tuple(pre_activations))
