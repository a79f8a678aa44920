"""Chooses the matmul's tiles from its shape and the device."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

from tpu_moe_kernels.hopper.packing import SLAB, SLICE, round_up

SMEM_PER_SM = 228 * 1024
SMEM_RESERVED = 2 * 1024  # for each block: the driver's kilobyte, and the barriers


@dataclass(frozen=True, kw_only=True)
class Tiles:
    heights: tuple[int, ...]  # ascending; a tile runs at the first that holds its rows
    consumers: int
    slabs: int  # of each weight, for each consumer
    depth: int  # of one step
    blocks: int
    stages: int = 2
    store_buffers: int = 1

    @property
    def rows(self) -> int:
        return self.heights[-1]

    @property
    def columns(self) -> int:
        return self.consumers * self.slabs * SLAB

    @property
    def shares_registers(self) -> bool:
        return self.consumers == 2 and self.rows > 32

    def __str__(self) -> str:
        heights = "/".join(map(str, self.heights))
        return f"{heights} rows × {self.columns} columns × {self.depth} deep, {self.stages} stages, {self.blocks} blocks"


@dataclass(frozen=True, kw_only=True)
class Problem:
    rows: int
    groups: int
    depth: int
    width: int
    weights: int  # two for a gated matmul
    weight_bits: int
    fp8_rows: bool
    fp8_out: bool
    sm_count: int


def fill_smem(tiles: Tiles, budget: int, smem_bytes: Callable[[Tiles], int], most_stages: int = 12) -> Tiles:
    """As many stages as fit, and then as many store buffers."""
    for name, most in ("stages", most_stages), ("store_buffers", math.ceil(tiles.rows / 32)):
        while getattr(tiles, name) < most:
            larger = dataclasses.replace(tiles, **{name: getattr(tiles, name) + 1})
            if smem_bytes(larger) > budget:
                break
            tiles = larger
    return tiles


def choose(problem: Problem, smem_bytes: Callable[[Tiles], int]) -> Tiles:
    mean = problem.rows / problem.groups
    likely_most = min(mean + 2.5 * math.sqrt(mean) + 1, problem.rows)
    quantized = problem.weight_bits < 16
    tallest = 128 if problem.fp8_rows else 160 if quantized else 192
    height = likely_most / math.ceil(likely_most / tallest)
    slabs = 2 // problem.weights
    depth = SLICE if quantized else 64
    if height > 32:
        top = round_up(math.ceil(height), 16)
        heights = tuple(sorted({round_up(top // 2, 16), top - 16, top}))
        tiles = Tiles(heights=heights, consumers=2, slabs=slabs, depth=depth, blocks=problem.sm_count)
        return fill_smem(tiles, SMEM_PER_SM - SMEM_RESERVED, smem_bytes)
    if problem.weight_bits == 4 and round_up(problem.depth, SLICE) % 256 == 0:
        depth = 256
    consumers = 2 if problem.fp8_out and slabs == 1 else 1
    per_sm = 3 - consumers
    tiles = Tiles(heights=(round_up(math.ceil(height), 8),), consumers=consumers, slabs=slabs, depth=depth, blocks=per_sm * problem.sm_count)
    return fill_smem(tiles, SMEM_PER_SM // per_sm - SMEM_RESERVED, smem_bytes)
