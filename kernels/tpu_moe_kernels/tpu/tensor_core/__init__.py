"""Pallas kernels for a TPU's TensorCore: the grouped matmul, and the operations on rows around it."""
