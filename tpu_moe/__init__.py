"""Mixture-of-Experts kernels for JAX: TPU SparseCore, Hopper GPUs and XLA."""

from tpu_moe import activations, interop, reference
from tpu_moe.backends import kernel_versions, simulate
from tpu_moe.checkpoints import MoeBlock, load_moe_block
from tpu_moe.experts import Experts
from tpu_moe.layer import explain, fused_moe_gmm
from tpu_moe.losses import load_balancing_loss
from tpu_moe.ops import (
    ep_moe_pre_reorder,
    fused_add_rmsnorm,
    gmm,
    moe_sum_reduce,
    ragged_gather,
    ragged_gather_reduce,
)
from tpu_moe.parallel import Parallel, ShardedExperts, place
from tpu_moe.quantization import Quantized
from tpu_moe.routing import Routing, route

__all__ = [
    "Experts",
    "MoeBlock",
    "Parallel",
    "Quantized",
    "Routing",
    "ShardedExperts",
    "activations",
    "ep_moe_pre_reorder",
    "explain",
    "fused_add_rmsnorm",
    "fused_moe_gmm",
    "gmm",
    "interop",
    "kernel_versions",
    "load_balancing_loss",
    "load_moe_block",
    "moe_sum_reduce",
    "place",
    "ragged_gather",
    "ragged_gather_reduce",
    "reference",
    "route",
    "simulate",
]
