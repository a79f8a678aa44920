"""The options that `explain` and `bench` share: which layer, and in what formats."""

import argparse
import dataclasses
import os
from pathlib import Path

import jax.numpy as jnp

from tpu_moe.benchmarking import Workload
from tpu_moe.shapes import LayerShape
from tpu_moe.weights.formats import FORMATS

GRANITE = LayerShape(hidden=1024, intermediate=512, num_experts=32, top_k=8)

# Each limit is far above any released model's, and keeps a mistake from costing minutes or all the memory.
MAX_SHAPE = LayerShape(hidden=2**18, intermediate=2**18, num_experts=2**20, top_k=2**12)
MAX_TOKENS = 2**24
MAX_CONFIG_BYTES = 2**26


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count; pass a whole number, 1 or more")
    return int(text)


def token_count(text: str) -> int:
    if (count := positive(text)) > MAX_TOKENS:
        raise argparse.ArgumentTypeError(f"{count} is over the limit of {MAX_TOKENS}; split the batch")
    return count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        help="a config.json, its folder, or an id on the Hugging Face Hub (default: Granite 3.1 1B's shape)",
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--quantize", choices=list(FORMATS), help="the format of the weights")
    parser.add_argument("--fp8-activations", action="store_true", help="quantise the matmuls' inputs too")
    parser.add_argument("--shards", type=positive, default=1, help="take one of this many expert shards")


def from_arguments(args: argparse.Namespace) -> Workload:
    shape = GRANITE if args.model is None else _read_shape(args.model)
    for name, limit in dataclasses.asdict(MAX_SHAPE).items():
        if (value := getattr(shape, name)) > limit:
            raise ValueError(f"the config gives {name} = {value}, over the limit of {limit}; correct it")
    if shape.num_experts % args.shards:
        raise ValueError(f"--shards is {args.shards}; pass a divisor of the {shape.num_experts} experts")
    if shape.top_k > shape.num_experts:
        raise ValueError(f"the config picks {shape.top_k} of {shape.num_experts} experts; correct it")
    activation_dtype = jnp.float8_e4m3fn if args.fp8_activations else None
    return Workload(shape, jnp.dtype(args.dtype), args.quantize, activation_dtype, args.shards)


def describe(workload: Workload) -> str:
    shape = workload.shape
    parts = [f"H {shape.hidden}, I {shape.intermediate}, top {shape.top_k} of {shape.num_experts} experts"]
    if workload.shards > 1:
        parts.append(f"{workload.local_experts} of them here")
    parts.append(jnp.dtype(workload.dtype).name)
    if workload.format is not None:
        parts.append(f"{workload.format} weights")
    if workload.activation_dtype is not None:
        parts.append("fp8 activations")
    return ", ".join(parts)


def local_config(model: str | None) -> Path | None:
    """The file that the argument `model` names; None for the default, or for an id on the Hub."""
    if model is None:
        return None
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        return path / "config.json"
    return path if path.exists() or path.suffix == ".json" else None


def _read_shape(model: str) -> LayerShape:
    if (path := local_config(model)) is None:
        return _shape_on_hub(model)
    if path.stat().st_size > MAX_CONFIG_BYTES or not path.is_file():
        raise ValueError(
            f"{path} is no regular file of at most {MAX_CONFIG_BYTES >> 20} MiB; pass a model's config.json"
        )
    try:
        return LayerShape.from_file(path)
    except RecursionError as error:
        raise ValueError(f"{path} is nested too deeply to read; pass a model's config.json") from error


def _shape_on_hub(model: str) -> LayerShape:
    try:
        from tpu_moe.checkpoints.files import Checkpoint
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{model} is no file; to look for it on the Hub, install the extra tpu-moe[checkpoints]"
        ) from error
    return LayerShape.from_config(Checkpoint(model).config)
