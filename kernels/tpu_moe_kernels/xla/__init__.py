"""The operations in plain XLA: the back end for any device."""

from tpu_moe_kernels.xla.backend import XlaBackend

__all__ = ["XlaBackend"]
