"""Which scheme a module has under NVIDIA's Model Optimizer."""

import fnmatch
import functools
import re

from tpu_moe.checkpoints import formats
from tpu_moe.checkpoints.fields import REQUIRED, Fields
from tpu_moe.checkpoints.formats import Decoder
from tpu_moe.checkpoints.linear import Linear
from tpu_moe.checkpoints.schemes import Scheme, SchemeFinder, by_any_name, scheme_unless_listed, setting

ALGORITHMS: dict[str, tuple[Decoder, int | None]] = {
    "nvfp4": (formats.model_optimizer_nvfp4, 16),
    "w4a16_nvfp4": (formats.model_optimizer_nvfp4, 16),
    "fp8": (formats.Fp8(formats.PER_TENSOR), None),
    "fp8_per_channel_per_token": (formats.Fp8(formats.PER_CHANNEL), None),
    "mxfp8": (formats.MXFP8, 32),
}
"""The decoder and the group size of each `quant_algo`."""


def model_optimizer(settings: Fields) -> SchemeFinder:
    name = settings.first("ignore", "exclude_modules")
    # Entries are shell wildcards. Older exports name a parent module, or leave out the leading components.
    wildcards = [fnmatch.translate(f"{entry}.*") for entry in settings.list_of(name, str)]
    listed = re.compile(rf"\.(?:{'|'.join(wildcards) or '(?!)'})")
    is_mixed = setting(settings, "quant_algo", [*ALGORITHMS, "mixed_precision"]) == "mixed_precision"
    layers = settings.child("quantized_layers", REQUIRED) if is_mixed else None
    decoder_of = functools.cache(_decoder)
    if layers is None:
        decoder_of(settings)  # an unknown one is refused before any weights are downloaded

    def scheme_of(linear: Linear) -> Scheme:
        own = settings
        if layers is not None:
            if (entry := by_any_name(linear, lookup, layers.path)) is None:
                return Scheme(None, f"the config's {layers.path} omits it")
            own = entry
        may_be_skipped = linear.stack is not None or (
            linear.may_be_floats and any(listed.search(f".{n}.") for n in linear.aliases)
        )
        return scheme_unless_listed(
            decoder_of(own),
            settings.key(name),
            is_listed=listed.search(f".{linear.name}.") is not None,
            may_be_skipped=may_be_skipped,
        )

    @functools.cache
    def lookup(module: str) -> Fields | None:
        """The module's entry, or that of the nearest module around it, such as all the routed experts."""
        if layers is None or not module:
            return None
        return (
            layers.child(module, REQUIRED) if module in layers.values else lookup(module.rpartition(".")[0])
        )

    return scheme_of


def _decoder(settings: Fields) -> Decoder:
    decoder, size = ALGORITHMS[setting(settings, "quant_algo", list(ALGORITHMS))]
    if size is not None:
        groups = settings.child("config_groups")
        for fields in settings, *(groups.child(group).child("weights") for group in groups):
            setting(fields, "group_size", [size], size)
    return decoder
