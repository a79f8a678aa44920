"""The operations in plain XLA: the back end for any device, and the base of the others."""

from tpu_moe_kernels.xla.backend import XlaBackend
from tpu_moe_kernels.xla.formats import FP8, FP8_MAX, decode, dequantize_rows
from tpu_moe_kernels.xla.manual_axes import vary_like, varying_axes

__all__ = ["FP8", "FP8_MAX", "XlaBackend", "decode", "dequantize_rows", "vary_like", "varying_axes"]
