"""The layer on a mesh of devices. This package alone uses `shard_map` and collectives."""

from tpu_moe.parallel.mesh import Parallel
from tpu_moe.parallel.placement import ShardedExperts, place, place_from

__all__ = ["Parallel", "ShardedExperts", "place", "place_from"]
