"""Ragged gathers on a TPU's SparseCores. docs/sparse_core.md describes the kernels."""

from tpu_moe_kernels.tpu.sparse_core.core_map_helper import LOWERINGS, use_lowering
from tpu_moe_kernels.tpu.sparse_core.ops import (
    describe_gather,
    describe_gather_packed,
    describe_gather_reduce,
    gather,
    gather_packed,
    gather_reduce,
    gather_reduce_packed,
)
from tpu_moe_kernels.tpu.sparse_core.routes import MAX_TOP_K
from tpu_moe_kernels.tpu.sparse_core.words import pack_columns, packed_width, unpack_columns

__all__ = [
    "LOWERINGS",
    "MAX_TOP_K",
    "describe_gather",
    "describe_gather_packed",
    "describe_gather_reduce",
    "gather",
    "gather_packed",
    "gather_reduce",
    "gather_reduce_packed",
    "pack_columns",
    "packed_width",
    "unpack_columns",
    "use_lowering",
]
