"""The grouped matmul, for every weight format.

    rows = lhs[gather[r] // gather_divisor] if gather else lhs[r]
    out[r] = activation(*[row_scale[r] * (rows @ w.matrix(g)) + w.bias(g) for w in weights])

It computes the transpose: a slab of 64 weight columns is wgmma's first operand and the tokens are
its N, which may be any multiple of 8. So a tile is about as tall as its expert's rows, each weight
is read once, and quantised weights can be decoded in registers.

Blocks are persistent. In each, one producer warpgroup fills a ring of stages, weights by TMA and
rows by `cp.async`, and runs ahead into the next tile. One or two consumer warpgroups share the rows,
multiply their own slabs, and store the results.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.hopper import async_gather, lanes, ptx, smem
from tpu_moe_kernels.hopper.gmm import activation as activations
from tpu_moe_kernels.hopper.gmm import stores
from tpu_moe_kernels.hopper.gmm import weights as weight_formats
from tpu_moe_kernels.hopper.gmm.schedule import Schedule, Tables, Tile
from tpu_moe_kernels.hopper.gmm.tiles import Tiles
from tpu_moe_kernels.hopper.gmm.weights import WeightReader
from tpu_moe_kernels.hopper.lanes import Ref
from tpu_moe_kernels.hopper.launch import launch
from tpu_moe_kernels.hopper.packing import SLAB, round_up
from tpu_moe_kernels.hopper.quantize_rows import scaled_rows_type
from tpu_moe_kernels.operands import Activation, Rows, ScaledRows, Weight
from tpu_moe_kernels.xla import FP8

NAME = "hopper_gmm"
EACH_ROW = plgpu.Layout.WGMMA.reduce(0)


class Inputs(NamedTuple):
    """The matmul's arrays; inside the kernel, their refs. The rows of `lhs` are multiples of 16 bytes."""

    lhs: Rows
    weights: tuple[Weight, ...]  # packed
    group_sizes: Array
    first_row: Array | None = None  # int32[1]
    row_scale: Array | None = None
    gather: Array | None = None

    @property
    def lhs_values(self) -> Array:
        return self.lhs.values if isinstance(self.lhs, ScaledRows) else self.lhs

    @property
    def rows(self) -> int:
        return (self.lhs_values if self.gather is None else self.gather).shape[0]


class Ring(NamedTuple):
    """The stages in SMEM. The producer signals `full` and the consumers `empty`."""

    rows: Ref  # [stages, parts, rows, 128 bytes]
    row_scales: Ref | None  # [stages, parts, rows], with fp8 rows
    weights: list[dict[str, Ref]]
    full: Ref
    empty: Ref


def scratch_types(inputs: Inputs, tiles: Tiles, out_dtype: Any) -> dict[str, Any]:
    dtype = inputs.lhs_values.dtype
    part_depth = async_gather.SWIZZLE_BYTES // dtype.itemsize
    shape = (tiles.stages, tiles.depth // part_depth, tiles.rows)
    ring = Ring(
        rows=plgpu.SMEM((*shape, part_depth), dtype, transforms=async_gather.swizzled(dtype)),
        row_scales=plgpu.SMEM(shape, jnp.float32) if dtype == FP8 else None,
        weights=[weight_formats.stage_types(weight, tiles) for weight in inputs.weights],
        full=plgpu.Barrier(
            num_arrivals=1 + sum(map(weight_formats.tma_copies, inputs.weights)), num_barriers=tiles.stages
        ),
        empty=plgpu.Barrier(num_arrivals=tiles.consumers, num_barriers=tiles.stages),
    )
    return dict(
        ring=ring,
        staging=stores.store_for(out_dtype).staging_types(tiles, out_dtype),
        tables=Tables.types(inputs.group_sizes.shape[0]),
        scheduled=plgpu.Barrier(),
    )


@functools.partial(jax.jit, static_argnames=("tiles", "out_dtype", "activation", "gather_divisor"))
def gmm(
    inputs: Inputs, *, tiles: Tiles, out_dtype: Any, activation: Activation | None, gather_divisor: int = 1
) -> Rows:
    """The result has whole slabs: the columns past the weights' width are unspecified."""
    inputs = inputs._replace(weights=tuple(map(weight_formats.as_operand, inputs.weights)))
    shape = (inputs.rows, round_up(inputs.weights[0].width, SLAB))

    def body(refs: Inputs, out: Any, *, ring: Ring, staging: dict[str, Ref], tables: Tables, scheduled: Ref) -> None:
        warpgroup = lax.axis_index("warpgroup")
        schedule = Schedule(tables, tiles, pl.cdiv(shape[1], tiles.columns), tiles.blocks)
        readers = [
            WeightReader(weight, stages, tiles, 0 if weight.first_expert is None else weight.first_expert[0])
            for weight, stages in zip(refs.weights, ring.weights, strict=True)
        ]

        @pl.when(warpgroup == 0)
        def _() -> None:
            schedule.fill(refs.group_sizes, 0 if refs.first_row is None else refs.first_row[0])
            plgpu.barrier_arrive(scheduled)

        plgpu.barrier_wait(scheduled)
        store = stores.store_for(out_dtype)(out, staging, tiles, warpgroup, refs.weights[0].width)
        lax.cond(
            warpgroup == tiles.consumers,
            lambda: Producer(refs, ring, readers, tiles, gather_divisor).run(schedule),
            lambda: Consumer(refs, ring, readers, tiles, warpgroup, activation, store).run(schedule),
        )

    return launch(
        body,
        inputs,
        name=NAME,
        out_type=scaled_rows_type(*shape) if out_dtype == FP8 else jax.ShapeDtypeStruct(shape, out_dtype),
        blocks=tiles.blocks,
        warpgroups=tiles.consumers + 1,
        scratch=scratch_types(inputs, tiles, out_dtype),
    )


@dataclass(frozen=True)
class Role:
    inputs: Inputs
    ring: Ring
    readers: Sequence[WeightReader]
    tiles: Tiles

    @property
    def steps(self) -> int:
        return pl.cdiv(self.inputs.weights[0].depth, self.tiles.depth)

    def slot_after(self, slot: Array, steps: int = 1) -> Array:
        later = slot + steps % self.tiles.stages
        return jnp.where(later >= self.tiles.stages, later - self.tiles.stages, later)


@dataclass(frozen=True)
class Producer(Role):
    gather_divisor: int

    def run(self, schedule: Schedule) -> None:
        if self.tiles.shares_registers:
            plgpu.set_max_registers(40, action="decrease")
        _, started = schedule.for_each_tile(self._load_tile, (jnp.int32(0), jnp.int32(0)))
        pl.loop(0, jnp.minimum(started, self.tiles.stages))(lambda slot: plgpu.barrier_wait(self.ring.empty.at[slot]))

    def _source_rows(self, tile: Tile, repeats: int) -> Array:
        """The row of `lhs` for each row of the tile, `repeats` times over; -1 past its end."""
        shape = (round_up(self.tiles.rows * repeats, lanes.THREADS),)
        in_tile = lanes.iota(shape, 0, lanes.strided(shape)) >> (repeats.bit_length() - 1)
        rows = tile.first_row + in_tile
        wanted = (in_tile < tile.rows) & (rows < self.inputs.rows)
        if self.inputs.gather is not None:
            rows = lax.div(lanes.load(self.inputs.gather, (rows,), lanes.strided(shape)), jnp.int32(self.gather_divisor))
        return jnp.where(wanted, rows, -1)

    def _load_tile(self, tile: Tile, position: tuple[Array, Array]) -> tuple[Array, Array]:
        ring, tiles, lhs = self.ring, self.tiles, self.inputs.lhs
        rows = self._source_rows(tile, async_gather.THREADS_PER_ROW)
        scale_rows = self._source_rows(tile, 1) if isinstance(lhs, ScaledRows) else None

        def load_step(step: Array, position: tuple[Array, Array]) -> tuple[Array, Array]:
            slot, started = position
            pl.when(started >= tiles.stages)(lambda: plgpu.barrier_wait(ring.empty.at[slot]))
            for reader in self.readers:
                reader.start_copy(tile, step, slot, ring.full.at[slot])
            async_gather.start_rows(self.inputs.lhs_values, rows, step * tiles.depth, ring.rows, slot)
            if scale_rows is not None:
                async_gather.start_scales(lhs.scale, scale_rows, step * ring.rows.shape[1], ring.row_scales, slot)
            async_gather.arrive_when_done(ring.full, slot)
            return self.slot_after(slot), started + 1

        return lax.fori_loop(0, self.steps, load_step, position)


@dataclass(frozen=True)
class Consumer(Role):
    index: Array
    activation: Activation | None
    store: stores.FloatStore | stores.QuantizingStore

    def run(self, schedule: Schedule) -> None:
        if self.tiles.shares_registers:
            plgpu.set_max_registers(232, action="increase")

        def compute_tile(tile: Tile, slot: Array) -> Array:
            # wgmma's N is fixed in the instruction, so there is a copy of the loop for each height.
            def choose(heights: Sequence[int]) -> None:
                if len(heights) == 1:
                    self._compute(tile, slot, heights[0])
                else:
                    lax.cond(tile.rows <= heights[0], lambda: choose(heights[:1]), lambda: choose(heights[1:]))

            choose(self.tiles.heights)
            return self.slot_after(slot, self.steps)

        schedule.for_each_tile(compute_tile, jnp.int32(0))
        self.store.drain()

    @property
    def _products(self) -> list[tuple[WeightReader, Array]]:
        """The weight and the slab of each accumulator."""
        first = self.index * self.tiles.slabs
        return [(reader, first + slab) for slab in range(self.tiles.slabs) for reader in self.readers]

    def _compute(self, tile: Tile, slot: Array, height: int) -> None:
        multiply = self._multiply if self.ring.row_scales is None else self._multiply_fp8
        products = multiply(slot, height)

        finishers = [reader.finisher(tile, slab) for reader, slab in self._products]

        # A piece at a time, as the accumulators leave few registers free.
        def results(first_row: int) -> list[Array]:
            pieces = [product[:, first_row : first_row + stores.PIECE] for product in products]
            if self.inputs.row_scale is not None:
                rows = tile.first_row + first_row + lanes.iota(pieces[0].shape[1:], 0, EACH_ROW)
                scale = lanes.load(self.inputs.row_scale, (rows,), EACH_ROW, consecutive=False)
                pieces = [piece * lax.broadcast_in_dim(scale, piece.shape, (1,)) for piece in pieces]
            pieces = [finish(piece) for finish, piece in zip(finishers, pieces, strict=True)]
            if self.activation is None:
                return pieces
            count = len(self.readers)
            return [activations.apply(self.activation, pieces[i : i + count]) for i in range(0, len(pieces), count)]

        self.store(results, height, tile)
        # Left to merge the heights' equal endings, the compiler would tangle their accumulators.
        ptx.mark(f"the end of a tile of {height} rows")

    def _rows(self, slot: Array, part: int, height: int) -> Ref:
        return self.ring.rows.at[slot, part, pl.ds(0, height)].transpose((1, 0))

    def _for_each_step(self, step: Callable[[Array, Any], Any], slot: Array, carry: Any) -> Any:
        """Folds `step(slot, carry)` over a tile's stages. No wgmma may be in flight when it returns."""

        def use_stage(_: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            slot, carry = state
            plgpu.barrier_wait(self.ring.full.at[slot])
            async_gather.show_to_wgmma()
            carry = step(slot, carry)
            plgpu.barrier_arrive(self.ring.empty.at[slot])
            return self.slot_after(slot), carry

        return lax.fori_loop(0, self.steps, use_stage, (slot, carry))[1]

    def _multiply(self, first_slot: Array, height: int) -> list[Array]:
        def accumulate(*accumulators: Ref) -> list[Array]:
            def step(slot: Array, _: None) -> None:
                for part in range(self.ring.rows.shape[1]):
                    for accumulator, (reader, slab) in zip(accumulators, self._products, strict=True):
                        operand = reader.operand(slot, slab, part, self.ring.rows.dtype)
                        plgpu.wgmma(accumulator, operand, self._rows(slot, part, height))
                        if reader.decodes:
                            plgpu.wgmma_wait(1)  # frees the registers of the operand before
                # The other consumer keeps the matrix units busy meanwhile. If a register operand were
                # still in flight here, ptxas would run every wgmma of the kernel one at a time.
                plgpu.wgmma_wait(0)
                if any(reader.decodes for reader in self.readers):
                    plgpu.commit_smem()  # orders the decoders' reads before TMA's next writes

            self._for_each_step(step, first_slot, None)
            return [accumulator[...] for accumulator in accumulators]

        return pl.run_scoped(accumulate, *[plgpu.ACC((SLAB, height), jnp.float32)] * len(self._products))

    def _multiply_fp8(self, first_slot: Array, height: int) -> list[Array]:
        """Each slice is multiplied on its own, then scaled and added, while the other consumer multiplies."""
        ring, shape = self.ring, (SLAB, height)

        def slice_product(reader: WeightReader, slab: Array, slot: Array, part: int) -> Array:
            def multiply(accumulator: Ref) -> Array:
                plgpu.wgmma(accumulator, reader.fp8_operand(slot, slab, part), self._rows(slot, part, height))
                scale = smem.read(ring.row_scales, (slot, part, pl.ds(0, height)), EACH_ROW)
                if (slab_scale := reader.slab_scale(slot, slab, part)) is not None:
                    scale *= slab_scale
                return accumulator[...] * lax.broadcast_in_dim(scale, shape, (1,))

            return pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))

        def step(slot: Array, totals: list[Array]) -> list[Array]:
            for part in range(ring.rows.shape[1]):
                totals = [
                    total + slice_product(reader, slab, slot, part)
                    for total, (reader, slab) in zip(totals, self._products, strict=True)
                ]
            return totals

        zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)
        return self._for_each_step(step, first_slot, [zeros] * len(self._products))
