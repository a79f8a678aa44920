"""The TPU back end: SparseCore gathers around TensorCore matmuls."""

from tpu_moe_kernels.tpu.backend import TpuBackend

__all__ = ["TpuBackend"]
