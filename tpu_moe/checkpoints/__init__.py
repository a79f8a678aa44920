"""One MoE block of a Hugging Face checkpoint, as a pytree."""

from tpu_moe.checkpoints.block import MoeBlock, load_moe_block

__all__ = ["MoeBlock", "load_moe_block"]
