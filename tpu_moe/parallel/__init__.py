"""The layer on a mesh of devices. This package alone uses collectives."""

from tpu_moe.mesh import Parallel
from tpu_moe.parallel.placement import place, place_from
from tpu_moe.parallel.sharded import ShardedExperts

__all__ = ["Parallel", "ShardedExperts", "place", "place_from"]
