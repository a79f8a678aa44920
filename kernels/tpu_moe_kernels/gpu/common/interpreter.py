"""Runs the GPU kernels on a CPU, in JAX's GPU interpreter."""

from contextlib import AbstractContextManager

from jax.sharding import AbstractDevice

from tpu_moe_kernels.interface.backend import emulated_device

# Few SMs, so that each block meets several tiles even of a small problem.
_DEVICE = AbstractDevice(device_kind="NVIDIA H100", num_cores=2, platform="gpu")


def interpreting() -> bool:
    return emulated_device.value == _DEVICE


def interpret() -> AbstractContextManager[None]:
    """Makes calls on a CPU take the Hopper path, slowly. Each PTX helper runs as its plain Pallas twin."""
    return emulated_device(_DEVICE)
