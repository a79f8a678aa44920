"""Prints the tables of docs/parallel.md: the bytes that a device sends and holds. Calculated, not timed.

The layer is Qwen3.5-397B-A17B-FP8, with data-parallel attention and its experts split over all the devices.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from tpu_moe import Parallel
from tpu_moe.parallel.layer import reduction_dtype
from tpu_moe.shapes import LayerShape

SHAPE = LayerShape.from_file(Path(__file__).parents[1] / "configs" / "Qwen3.5-397B-A17B.json")
OWN_TOKENS = 1024
SCALE_BLOCK = 128
TORI = {8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4), 64: (4, 4, 4), 128: (4, 4, 8), 256: (4, 8, 8)}


@dataclass(frozen=True)
class Deployment:
    """Each figure is in bytes, for one device and one layer."""

    devices: int

    @property
    def parallel(self) -> Parallel:
        return Parallel(AbstractMesh((self.devices,), ("e",)), token_axis="e", expert_axis="e")

    @property
    def chunks(self) -> tuple[int, int]:
        return self.parallel.chunks(self.devices * OWN_TOKENS)

    def gathered_row(self, fp8: bool = False) -> int:
        routes_and_gate = 4 * (2 * SHAPE.top_k + 1)
        return routes_and_gate + (SHAPE.hidden + 4 * SHAPE.hidden // SCALE_BLOCK if fp8 else 2 * SHAPE.hidden)

    @property
    def reduced_row(self) -> int:
        return (
            SHAPE.hidden * jnp.dtype(reduction_dtype(self.parallel, SHAPE.top_k, True, jnp.bfloat16)).itemsize
        )

    def sent(self, fp8: bool = False) -> int:
        """In a ring, each device passes on the tokens of all devices but one, and then their sums."""
        return (self.devices - 1) * OWN_TOKENS * (self.gathered_row(fp8) + self.reduced_row)

    def all_to_all(self, on_torus: bool) -> float:
        """Each route's bfloat16 row, out and back, with its id and weight. A torus carries it on each hop."""
        mean_hops = sum(side / 4 for side in TORI[self.devices])
        links = mean_hops if on_torus else (self.devices - 1) / self.devices
        return links * OWN_TOKENS * SHAPE.top_k * (2 * 2 * SHAPE.hidden + 8)

    @property
    def weights(self) -> int:
        """Its routed experts and the shared one, in fp8 with float32 block scales."""
        values = (math.ceil(SHAPE.num_experts / self.devices) + 1) * 3 * SHAPE.hidden * SHAPE.intermediate
        return values + 4 * values // SCALE_BLOCK**2

    @property
    def workspace(self) -> int:
        """A chunk's three buffers of T·K rows, and the tokens and parts of the chunks in flight."""
        count, own = self.chunks
        in_flight = min(count, 2) * (self.gathered_row() + self.reduced_row)
        return own * self.devices * (in_flight + SHAPE.top_k * 2 * (2 * SHAPE.hidden + SHAPE.intermediate))


def table(header: list[str], rows: list[list[float]]) -> str:
    cells = [header, ["---:"] * len(header), *([f"{value:,.0f}" for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def tables() -> list[str]:
    deployments = [Deployment(devices) for devices in TORI]

    def in_mib(*sizes: float) -> list[float]:
        return [size / 2**20 for size in sizes]

    return [
        table(
            ["Devices", "Tokens", "Chunks", "Weights, MiB", "Workspace, MiB"],
            [
                [d.devices, d.devices * OWN_TOKENS, d.chunks[0], *in_mib(d.weights, d.workspace)]
                for d in deployments
            ],
        ),
        table(
            ["Devices", "Sent, MiB", "With an fp8 gather", "All-to-all on a switch", "All-to-all on a torus"],
            [
                [d.devices, *in_mib(d.sent(), d.sent(fp8=True), d.all_to_all(False), d.all_to_all(True))]
                for d in deployments
            ],
        ),
    ]


if __name__ == "__main__":
    print("\n\n".join(tables()))
