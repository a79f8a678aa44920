"""The Mixture-of-Experts layer: `api.py` checks a call, and `forward.py` and `backward.py` compute it."""

from tpu_moe.layer.api import AnyExperts, Shared, explain, fused_moe_gmm

__all__ = ["AnyExperts", "Shared", "explain", "fused_moe_gmm"]
