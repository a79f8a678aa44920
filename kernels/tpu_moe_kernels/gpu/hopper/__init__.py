"""Mosaic GPU kernels for Hopper (H100, H200). Importing this package does not import Mosaic GPU."""

from tpu_moe_kernels.gpu.common.interpreter import interpret
from tpu_moe_kernels.gpu.hopper.backend import HopperBackend, unavailable_reason

__all__ = ["HopperBackend", "interpret", "unavailable_reason"]
