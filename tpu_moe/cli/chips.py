"""The chips that `explain` can speak of with none attached, and the rates that set their floor."""

from dataclasses import dataclass

from jax.sharding import AbstractDevice, AbstractMesh

from tpu_moe import benchmarking
from tpu_moe.benchmarking import Ceilings

NAMES = ("v4", "v5e", "v5p", "v6e", "v7x", "h100")
H100_KIND = "NVIDIA H100 80GB HBM3"


@dataclass(frozen=True)
class Chip:
    """As one JAX device."""

    mesh: AbstractMesh  # under it, calls are traced for this chip
    memory_bytes: int
    ceilings: Ceilings
    source: str  # of the ceilings


def by_name(name: str) -> Chip:
    if name == "h100":
        device = AbstractDevice(device_kind=H100_KIND, num_cores=132, platform="gpu")
        mesh = AbstractMesh((), (), abstract_device=device)
        return Chip(mesh, 80 * 2**30, benchmarking.H100, "the best rates measured on an H100")

    from tpu_moe_kernels.simulator import chips

    tpu = chips.find_chip(name, chips.ALL_CHIPS)
    info, cores = tpu.info, tpu.tensor_cores  # JAX gives each figure for one TensorCore
    rates = info.mem_bw_bytes_per_second, info.bf16_ops_per_second, info.fp8_ops_per_second
    bandwidth, flops, fp8_flops = (cores * rate for rate in rates)
    ceilings = Ceilings(bandwidth, flops, max(flops, fp8_flops))
    return Chip(chips.chip_mesh(name), cores * info.hbm_capacity_bytes, ceilings, "JAX's table of peak rates")


def by_device_kind(kind: str) -> Chip | None:
    if kind == H100_KIND:
        return by_name("h100")
    if not kind.startswith("TPU"):
        return None

    from tpu_moe_kernels.simulator import chips
    from tpu_moe_kernels.tpu.tensor_core.chip import chip_info

    version = chip_info(kind).chip_version  # a chip has several spellings
    return next((by_name(tpu.name) for tpu in chips.ALL_CHIPS if tpu.info.chip_version == version), None)
