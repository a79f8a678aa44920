"""The chips, and tracing and lowering for one that is not attached."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType


@dataclass(frozen=True)
class Chip:
    """A TPU generation, as one JAX device presents it."""

    name: str
    device_kind: str
    tensor_cores: int = 1

    @property
    def device(self) -> AbstractDevice:
        return AbstractDevice(device_kind=self.device_kind, num_cores=self.tensor_cores, platform="tpu")

    @property
    def info(self) -> pltpu.TpuInfo:
        """What `pltpu.get_tpu_info()` answers on this chip."""
        version = pltpu.ChipVersion("7x" if self.name == "v7x" else self.name)
        return pltpu.get_tpu_info_for_chip(version, self.tensor_cores)


SPARSE_CORE_CHIPS = (Chip("v5p", "TPU v5p", 2), Chip("v6e", "TPU v6e"), Chip("v7x", "TPU7x"))
ALL_CHIPS = (Chip("v4", "TPU v4", 2), Chip("v5e", "TPU v5e"), *SPARSE_CORE_CHIPS)


def find_chip(name: str, among: tuple[Chip, ...]) -> Chip:
    for chip in among:
        if chip.name == name:
            return chip
    raise ValueError(f"chip={name!r} is not supported; use one of {[chip.name for chip in among]}.")


def chip_mesh(
    chip: str, axes: Mapping[str, int] | None = None, axis_type: AxisType = AxisType.Auto
) -> AbstractMesh:
    """A mesh of chips that need not exist, such as `chip_mesh("v7x", {"expert": 8})`."""
    device, axes = find_chip(chip, ALL_CHIPS).device, axes or {}
    return AbstractMesh(tuple(axes.values()), tuple(axes), (axis_type,) * len(axes), abstract_device=device)


def targeting(chip: str | AbstractMesh) -> Any:
    """The context in which JAX traces and lowers for a chip, or for a `chip_mesh`."""
    return jax.sharding.use_abstract_mesh(chip if isinstance(chip, AbstractMesh) else chip_mesh(chip))


def trace_for_chip(fn: Callable[..., Any], *args: Any, chip: str | AbstractMesh) -> jax.stages.Traced:
    """Traces `fn` as on `chip`, a name or a `chip_mesh`. `args` hold arrays or `ShapeDtypeStruct`s."""
    with targeting(chip):
        return jax.jit(fn).trace(*args)


def lower_for_chip(fn: Callable[..., Any], *args: Any, chip: str | AbstractMesh) -> jax.stages.Lowered:
    """As `trace_for_chip`, then lowers to StableHLO, with each kernel lowered to Mosaic."""
    with targeting(chip):
        return trace_for_chip(fn, *args, chip=chip).lower(lowering_platforms=("tpu",))
