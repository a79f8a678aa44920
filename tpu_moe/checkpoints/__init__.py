"""One MoE block of a Hugging Face checkpoint, as a pytree."""

from tpu_moe.checkpoints.api import load_moe_block
from tpu_moe.checkpoints.block import MoeBlock

__all__ = ["MoeBlock", "load_moe_block"]
