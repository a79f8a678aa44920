"""Mosaic GPU kernels for Hopper (H100, H200). Importing this package does not import Mosaic GPU."""

from tpu_moe_kernels.hopper.backend import HopperBackend, backend_for, unavailable_reason
from tpu_moe_kernels.hopper.interpreter import interpret, interpreting

__all__ = ["HopperBackend", "backend_for", "interpret", "interpreting", "unavailable_reason"]
