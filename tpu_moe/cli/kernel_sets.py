"""The sets of kernels that `check` and `bench` go through."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import tpu_moe
from tpu_moe import backends


@dataclass(frozen=True)
class KernelSet:
    backend: str
    version: str | None = None
    simulated_chip: str | None = None

    def __str__(self) -> str:
        name = f"simulated {self.simulated_chip}" if self.simulated_chip else self.backend
        return f"{name} {self.version}" if self.version else name

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        chip = self.simulated_chip
        with (
            tpu_moe.kernel_versions(gather=self.version, gather_reduce=self.version),
            tpu_moe.simulate(chip) if chip else contextlib.nullcontext(),
        ):
            yield


def kernel_sets_of(backend: str, simulated_chip: str | None = None) -> list[KernelSet]:
    """One for each version of the back end's kernels."""
    versions = backends.VERSIONS if backend == "tpu" else [None]
    return [KernelSet(backend, version, simulated_chip) for version in versions]
