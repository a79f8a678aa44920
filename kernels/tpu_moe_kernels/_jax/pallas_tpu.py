"""What the TensorCore kernels need to ask of Pallas that it does not publish."""

from jax._src.pallas.mosaic import lowering
from jax._src.pallas.mosaic.tpu_info import chip_version_from_device_kind
from jax.experimental.pallas import tpu as pltpu

__all__ = ["chip_version_from_device_kind", "tensor_core_primitives"]


def tensor_core_primitives() -> set[str]:
    """The names of the primitives that Pallas can lower for a TensorCore."""
    return {primitive.name for primitive in lowering.lowering_rules[pltpu.CoreType.TC]}
