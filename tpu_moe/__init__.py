"""Mixture-of-Experts kernels for JAX: TPU SparseCore, Hopper GPUs and XLA."""

from tpu_moe import _signals  # noqa: F401  # isort: skip
from tpu_moe import activations, interop, reference
from tpu_moe.backends import kernel_versions, simulate
from tpu_moe.checkpoints import MoeBlock, load_moe_block
from tpu_moe.layer import explain, fused_moe_gmm
from tpu_moe.losses import load_balancing_loss
from tpu_moe.migration import migrate
from tpu_moe.ops.add_rmsnorm import fused_add_rmsnorm
from tpu_moe.ops.gather import ragged_gather, ragged_gather_reduce
from tpu_moe.ops.gmm import gmm
from tpu_moe.ops.pre_reorder import ep_moe_pre_reorder
from tpu_moe.ops.sum_reduce import moe_sum_reduce
from tpu_moe.parallel import Parallel, ShardedExperts, place
from tpu_moe.routing import Routing, route
from tpu_moe.weights.experts import Experts
from tpu_moe.weights.quantized import Quantized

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
    "migrate",
    "moe_sum_reduce",
    "place",
    "ragged_gather",
    "ragged_gather_reduce",
    "reference",
    "route",
    "simulate",
]
