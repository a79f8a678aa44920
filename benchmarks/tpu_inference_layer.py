"""tpu-inference 0.32's MoE layer, as one of its expert shards runs it, on one device and with no vLLM.

It is taken from `.peers` (see `sparse_core_peers`), or else from the environment. It needs Python 3.12.
"""

import functools
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
import types
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.sparse_core_peers import FOLDER, INSTALL

PACKAGES = ("tpu_inference", "tokamax")
ROUTE_MULTIPLE = 16  # it takes no other numbers of routes
MOST_ONE_HOT_ROUTES = 2048  # its one-hot path, which is off by default, is meant for no more

# tpu-inference pins a development build of tokamax. Release 0.0.18, which `.peers` has, moved the matmul.
_PINNED_MATMUL = "tokamax._src.ops.experimental.gmm_v2.gmm_v2"
_RELEASED_MATMUL = "tokamax._src.ops.gmm_v2.gmm_v2"


def _search_path() -> list[str]:
    return [str(FOLDER), *sys.path]


def version_of(package: str) -> str | None:
    found = importlib.metadata.distributions(name=package, path=_search_path())
    return next((distribution.version for distribution in found), None)


@functools.cache
def load() -> Any:
    """Its module `fused_moe_gmm`. Raises `ImportError` if that or what it needs is absent."""
    for package in PACKAGES:
        if (spec := importlib.machinery.PathFinder.find_spec(package, _search_path())) is None:
            raise ImportError(f"{package} is not installed; run: {INSTALL}")
        # The package's `__init__` is not run: it imports vLLM or flax, and may query the cloud's metadata.
        sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
    for needs_vllm in ("tpu_inference.logger", "tpu_inference.utils"):
        sys.modules.setdefault(needs_vllm, mock.Mock())
    has_pinned_matmul = importlib.util.find_spec(_PINNED_MATMUL.rpartition(".")[0]) is not None
    if not has_pinned_matmul:
        sys.modules[_PINNED_MATMUL] = importlib.import_module(_RELEASED_MATMUL)
    peer: Any = importlib.import_module("tpu_inference.layers.common.fused_moe_gmm")
    if not has_pinned_matmul:  # the peer's wrapper of the default tiling has the older signature
        peer._safe_calculate_tiling = sys.modules[_PINNED_MATMUL].calculate_tiling_from_request
    return peer


def layer(logits: Array, x: Array, w1: Array, w2: Array, *, top_k: int, one_hot: bool) -> Array:
    """The first shard's part of the output, before the all-reduce. `w1[E, H, 2I]` and `w2` are its own."""
    peer, num_experts = load(), logits.shape[1]
    shards = num_experts // len(w1)
    options = {"activation": "silu", "topk": top_k, "defer_all_reduce": True}
    options["onehot_moe_permute_threshold"] = len(x) * top_k if one_hot else 0
    no_extras = dict.fromkeys(("w1_scale", "w1_bias", "w2_scale", "w2_bias"))

    # The peer gives every shard's weights to a `shard_map`. These two stand in for its mesh of shards.
    def axis_size(mesh: Any, axis: Any) -> int:
        return shards if axis == peer.ShardingAxisName.EXPERT else 1

    def first_shard(rows: Array, *arguments: Any, **_: Any) -> Array:
        *_weights, group_sizes, row_of_route, route_weights = arguments
        routes = group_sizes, jnp.zeros(1, jnp.int32), row_of_route, route_weights
        return peer.moe_gmm_local(rows, w1, None, None, w2, None, None, *routes, parallelism="ep", **options)

    mesh = jax.sharding.Mesh([jax.local_devices()[:1]], ("data", "model"))
    with mock.patch.multiple(peer, get_mesh_shape_product=axis_size, expert_parallel_gmm=first_shard):
        return peer.fused_moe_func.__wrapped__(
            x,
            w1 if shards == 1 else types.SimpleNamespace(shape=(num_experts, *w1.shape[1:])),
            w2,
            gating_output=logits,
            scoring_fn="softmax",
            renormalize=True,
            mesh=mesh,
            use_ep=shards > 1,
            **no_extras,
            **options,
        )
