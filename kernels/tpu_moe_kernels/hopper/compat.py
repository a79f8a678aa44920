"""What differs between JAX 0.11.2 and 0.12 in Mosaic GPU."""

from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu


def ref_type(*, write: bool, transforms: tuple[Any, ...] = ()) -> plgpu.RefType:
    """The type of a ref given to `inline_mgpu`. From 0.12 a kernel's inputs must be declared read-only."""
    access = {"write": write} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(transforms, **access)
