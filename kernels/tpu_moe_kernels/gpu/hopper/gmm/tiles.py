"""Chooses the matmul's tiles with a small cost model, from its shape and the device's SM count.

The rates are an H100's, measured. Only their ratios matter, and those suit the other Hopper chips.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tpu_moe_kernels.gpu.hopper.layout import SLAB, SLICE
from tpu_moe_kernels.interface.operands import ROW_SCALE_WIDTH
from tpu_moe_kernels.interface.sizes import round_up

SMEM_BYTES = 226 * 1024  # of the 227 KiB that a block may have; the barriers take the rest
HBM_BYTES_PER_CYCLE = 1800  # for the whole device
LOAD_BYTES_PER_CYCLE = 48  # into one SM
BYTES_IN_FLIGHT = 8 * 2**20  # for the whole device, to keep HBM busy
LOAD_LATENCY = 1000
DECODE_CYCLES = {1: 200, 2: 115, 3: 108, 4: 100}  # for a 64 by 64 operand, by the number of consumers
BY_ROWS_CYCLES = 170  # for a 64 by 64 fp8 operand and 128 rows
STEP_CYCLES = {False: 80, True: 250}  # by whether it decodes
TILE_CYCLES = 600
STORE_CYCLES = 8  # for each row of a tile
OVERLAP = 4  # an SM's time and HBM's combine as this norm: they overlap well unless they are alike
MOST_STAGES = 4  # more only lengthen HBM's queues
MOST_OPERANDS = 8  # for a consumer in one step, which is unrolled
SHORT = 32  # tiles this short need few registers, so they may have more consumers


@dataclass(frozen=True, kw_only=True)
class Tiles:
    heights: tuple[int, ...]  # ascending; a tile runs at the first that holds its rows
    consumers: int
    splits: int  # how many consumers take different slices of the same slabs
    slabs: int  # of each weight, for each consumer
    depth: int  # of one step
    blocks: int
    stages: int = 2
    store_buffers: int = 1
    by_rows: bool = False  # the consumers take 64 rows each of the same slabs; for fp8 rows only

    @property
    def rows(self) -> int:
        return self.heights[-1]

    @property
    def exact_rows(self) -> int:
        """The height of a tile whose matrix has extreme scales."""
        return min(self.rows, SHORT)

    @property
    def shares(self) -> int:
        """Into how many runs of slabs the consumers cut a tile."""
        return 1 if self.by_rows else self.consumers // self.splits

    @property
    def columns(self) -> int:
        return self.shares * self.slabs * SLAB

    @property
    def sum_order(self) -> tuple[int, ...]:
        """All that the result's bits depend on. One consumer adds along the depth in order, at any step."""
        return (self.by_rows,) if self.splits == 1 else (self.splits, self.depth)

    @property
    def lends_registers(self) -> bool:
        """Whether the producer hands most of its registers to the consumers."""
        return self.consumers == 2 and self.rows > SHORT

    def __str__(self) -> str:
        size = f"{'/'.join(map(str, self.heights))} rows × {self.columns} columns × {self.depth} deep"
        return f"{size}, {self.stages} stages, {self.consumers + 1} warpgroups{', by rows' * self.by_rows}"


@dataclass(frozen=True, kw_only=True)
class Matmul:
    rows: int
    groups: int
    depth: int
    width: int
    weights: int  # two for a gated matmul
    weight_bits: int
    fp8_rows: bool
    fp8_out: bool
    row_shares: tuple[float, ...]  # how many of the rows may turn out to be filled; the tiles must suit each
    whole_steps: int | None  # if given, a step's depth must divide it
    sm_count: int

    @property
    def decodes(self) -> bool:
        return self.weight_bits < 16 and not self.fp8_rows

    @property
    def tallest(self) -> int:
        """The most rows whose accumulators fit beside the scaled product or the decoded operands."""
        return 128 if self.fp8_rows else 160 if self.decodes else 192

    def active_groups(self, share: float = 1.0) -> float:
        return self.groups * (1 - (1 - 1 / self.groups) ** max(share * self.rows, 1))

    def group_size(self, deviations: float, share: float = 1.0) -> float:
        """The rows of a group that is some standard deviations above the mean, under uniform routing."""
        mean = share * self.rows / self.groups
        return min(max(mean + deviations * math.sqrt(mean), 1), self.rows)


def choose(matmul: Matmul, smem_bytes: Callable[[Tiles], int], sums_like: Tiles | None = None) -> Tiles:
    """`smem_bytes` tells what some tiles would need. With `sums_like`, they give the same bits as those."""
    candidates = [t for t in _candidates(matmul) if sums_like is None or t.sum_order == sums_like.sum_order]
    fitted = [fill_smem(tiles, smem_bytes) for tiles in candidates]
    best = min(
        (tiles for tiles in fitted if smem_bytes(tiles) <= SMEM_BYTES),
        key=lambda tiles: (
            tiles.stages < 3,
            sum(_cycles(matmul, tiles, share) for share in matmul.row_shares),
        ),
    )
    return dataclasses.replace(best, stages=min(best.stages, _useful_stages(matmul, best)))


def _useful_stages(matmul: Matmul, tiles: Tiles) -> int:
    """Short tiles only stream weights, and more loads than HBM needs would make the blocks end unevenly."""
    if tiles.rows > 3 * SHORT:
        return MOST_STAGES
    busy = min(matmul.active_groups() * math.ceil(matmul.width / tiles.columns), tiles.blocks)
    stage_bytes = tiles.depth * tiles.columns * matmul.weights * matmul.weight_bits // 8
    return max(round(BYTES_IN_FLIGHT / (busy * stage_bytes)), 2 if tiles.rows <= SHORT else 3)


def fill_smem(tiles: Tiles, smem_bytes: Callable[[Tiles], int]) -> Tiles:
    """As many stages as fit, and then as many store buffers."""
    for name, most in ("stages", MOST_STAGES), ("store_buffers", math.ceil(tiles.rows / 32)):
        while getattr(tiles, name) < most:
            larger = dataclasses.replace(tiles, **{name: getattr(tiles, name) + 1})
            if smem_bytes(larger) > SMEM_BYTES:
                break
            tiles = larger
    return tiles


def _heights(matmul: Matmul) -> tuple[int, ...]:
    """The height of a large group's tiles, that of a typical group's, and one for stragglers."""
    count = math.ceil(matmul.group_size(1) / matmul.tallest)
    large = matmul.group_size(2.5) + (matmul.rows > 1)
    top = min(round_up(math.ceil(large / count), 8), matmul.tallest)
    if top <= SHORT:
        return (top,)
    typical = round_up(math.ceil(matmul.group_size(0.5) / count), 8)
    # Groups of many tiles may be a shard's, and far smaller than they seem, so they get a spread.
    return tuple(sorted({round_up(top // 2, 16), min(typical, top - 24 if count > 4 else top), top}))


def _candidates(matmul: Matmul) -> Iterator[Tiles]:
    if matmul.fp8_rows and matmul.group_size(0) > 64:
        slabs, blocks = 4 // matmul.weights, matmul.sm_count
        yield Tiles(
            heights=(128,), consumers=2, splits=1, slabs=slabs, depth=SLICE, blocks=blocks, by_rows=True
        )
    least_depth = SLICE if matmul.weight_bits < 16 else 64
    depths = [
        depth
        for depth in (64, 128, 256, 384, 512)
        if least_depth <= depth < matmul.depth + least_depth and (matmul.whole_steps or depth) % depth == 0
    ]
    heights = _heights(matmul)
    for depth, slabs in itertools.product(depths, range(1, 2 // matmul.weights + 1)):
        # Decoding a short tile is all issue slots, which more warps fill better.
        is_issue_bound = heights[-1] <= SHORT and matmul.decodes and not matmul.fp8_out
        for shares, splits in itertools.product((1, 2, 4), (1, 2, 3, 4) if is_issue_bound else (1,)):
            tiles = Tiles(
                heights=heights,
                consumers=shares * splits,
                splits=splits,
                slabs=slabs,
                depth=depth,
                blocks=matmul.sm_count,
            )
            if (
                tiles.consumers <= (4 if is_issue_bound else 2)
                and (splits == 1 or depth % (splits * SLICE) == 0)
                and depth // 64 // splits * slabs * matmul.weights <= MOST_OPERANDS
                and tiles.columns <= 256  # TMA's widest copy
                and not (matmul.fp8_out and tiles.columns % ROW_SCALE_WIDTH)
            ):
                yield tiles


def _cycles(matmul: Matmul, tiles: Tiles, share: float) -> float:
    """The time for `share` of the rows."""
    sizes = [matmul.group_size(deviations, share) for deviations in (-1.3, -0.5, 0, 0.5, 1.3)]
    counts = [math.ceil(size / tiles.rows) for size in sizes]
    heights = [
        next(h for h in tiles.heights if h >= size / count) for size, count in zip(sizes, counts, strict=True)
    ]
    row_tiles = sum(counts) / len(counts)
    height = sum(h * count for h, count in zip(heights, counts, strict=True)) / sum(counts)

    steps, column_tiles = math.ceil(matmul.depth / tiles.depth), math.ceil(matmul.width / tiles.columns)
    operands = steps * tiles.depth // 64 * tiles.columns // SLAB * matmul.weights
    weight_bytes = operands * 64 * SLAB * matmul.weight_bits // 8
    row_bytes = height * matmul.depth * (1 if matmul.fp8_rows else 2)

    # One tile on its SM. wgmma takes the longer of its arithmetic and its reads from SMEM.
    operand_cycles = max(2 * height, 64 + 1.6 * height) * (1.3 if tiles.consumers == 1 else 1)
    if matmul.fp8_rows:
        operand_cycles = BY_ROWS_CYCLES if tiles.by_rows else 20 + 2.1 * height  # mostly for the scales
    if matmul.decodes:
        operand_cycles = max(
            2.1 * height, DECODE_CYCLES[tiles.consumers] + max(height / 2, 1.6 * height - 25)
        )
    compute = (
        operands * operand_cycles
        + steps * STEP_CYCLES[matmul.decodes] / max(tiles.consumers / 2, 1)
        + TILE_CYCLES
        + STORE_CYCLES * height
    )
    load = max((weight_bytes + row_bytes) / LOAD_BYTES_PER_CYCLE, steps * LOAD_LATENCY / (tiles.stages - 0.5))
    sm_cycles = max(compute, load) + 0.1 * load

    # Its share of HBM's time. Short runs of a plain weight's rows come a little more slowly.
    scatter = 1 + (0.02 * SLAB / tiles.columns if matmul.weight_bits == 16 else 0)
    hbm_bytes = scatter * weight_bytes / row_tiles + row_bytes / column_tiles + 2 * height * tiles.columns

    def wave(count: float) -> float:
        return (sm_cycles**OVERLAP + (count * hbm_bytes / HBM_BYTES_PER_CYCLE) ** OVERLAP) ** (1 / OVERLAP)

    waves, rest = divmod(round(matmul.active_groups(share) * row_tiles) * column_tiles, tiles.blocks)
    return waves * wave(tiles.blocks) + (wave(rest) if rest else 0)
