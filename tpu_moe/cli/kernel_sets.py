"""The sets of kernels that `check` and the benchmarks go through."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import tpu_moe
from tpu_moe import backends


@dataclass(frozen=True)
class KernelSet:
    backend: str
    gather: str | None = None
    gather_reduce: str | None = None
    simulated_chip: str | None = None

    @property
    def place(self) -> str:
        return f"simulated {self.simulated_chip}" if self.simulated_chip else self.backend

    @property
    def version(self) -> str:
        """Such as "v2", or "v1+v2" for the v1 gather with the v2 gather-reduce. Empty but on a TPU."""
        return "+".join(dict.fromkeys(filter(None, (self.gather, self.gather_reduce))))

    def __str__(self) -> str:
        return f"{self.place} {self.version}".rstrip()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        chip = self.simulated_chip
        with (
            tpu_moe.kernel_versions(gather=self.gather, gather_reduce=self.gather_reduce),
            tpu_moe.simulate(chip) if chip else contextlib.nullcontext(),
        ):
            yield


def kernel_sets_of(backend: str, simulated_chip: str | None = None) -> list[KernelSet]:
    """One for each version of the back end's kernels that the environment variables leave open."""
    if backend != "tpu":
        return [KernelSet(backend)]
    return [KernelSet(backend, *versions, simulated_chip) for versions in backends.versions_to_cover()]
