"""Granite 3.1 1B-A400M in plain JAX, generating text through `fused_moe_gmm` and `fused_add_rmsnorm`.

pip install ".[checkpoints]" tokenizers
python examples/granite.py "Why is the sky blue?" --quantize int8
"""

import argparse
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import safetensors
import tokenizers
from jax import Array, lax
from jax.typing import DTypeLike

import tpu_moe
from tpu_moe.weights.formats import FORMATS

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHAT = "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"

Weights = dict[str, Any]
Cache = tuple[Array, Array]  # keys and values, [layers, positions, key heads, head width]


@dataclass(frozen=True)
class Config:
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    num_experts_per_tok: int
    embedding_multiplier: float
    attention_multiplier: float
    residual_multiplier: float
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int


def download(*files: str) -> Path:
    """The model's folder, with these files in it; by default, those that `load` reads."""
    patterns = list(files or ("config.json", "model.safetensors"))
    return Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=patterns))


def load_tokenizer(file: Path) -> tuple[Callable[[str], Any], Callable[[int], str | None]]:
    """A function that encodes text, and one that gives the text that each further token completes."""
    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    if tokenizers.__version__.startswith("0."):  # which an environment with transformers has
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        return tokenizer.encode, functools.partial(stream.step, tokenizer)
    compiled = tokenizer.compile()
    return compiled.encode, compiled.decode_stream(skip_special_tokens=True).step


def load(folder: Path, dtype: DTypeLike, quantize: str | None = None) -> tuple[Config, Weights]:
    """Every layer's weights are stacked along a leading axis, for `lax.scan`."""
    stored = json.loads((folder / "config.json").read_bytes())
    config = Config(**{field.name: stored[field.name] for field in fields(Config)})

    with safetensors.safe_open(folder / "model.safetensors", "numpy") as file:

        def read(name: str) -> Array:
            return jnp.asarray(file.get_tensor(f"model.{name}.weight"), dtype)

        def read_layer(index: int) -> tuple[Weights, tpu_moe.Experts]:
            block = tpu_moe.load_moe_block(folder, index, dtype=dtype)
            layer = {name: read(f"layers.{index}.self_attn.{name}_proj").T for name in "qkvo"}
            layer["attention_norm"] = read(f"layers.{index}.input_layernorm")
            layer["moe_norm"] = read(f"layers.{index}.post_attention_layernorm")
            layer["router"] = block.router.astype(dtype)
            assert isinstance(block.experts, tpu_moe.Experts)
            return layer, block.experts.quantize(quantize) if quantize else block.experts

        layers, experts = jax.tree.map(
            lambda *a: jnp.stack(a), *map(read_layer, range(config.num_hidden_layers))
        )
        return config, {
            "embedding": read("embed_tokens"),
            "norm": read("norm"),
            "layers": layers,
            "experts": experts,
        }


def rotate(x: Array, positions: Array, theta: float) -> Array:
    """Rotary embedding of `x[T, heads, width]`."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * theta ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def attend(
    config: Config, layer: Weights, index: Array, x: Array, start: Array, cache: Cache
) -> tuple[Array, Cache]:
    positions = start + jnp.arange(len(x))
    q, k, v = ((x @ layer[name]).reshape(len(x), -1, cache[0].shape[-1]) for name in "qkv")
    q, k = rotate(q, positions, config.rope_theta), rotate(k, positions, config.rope_theta)
    keys = lax.dynamic_update_slice(cache[0], k[None], (index, start, 0, 0))
    values = lax.dynamic_update_slice(cache[1], v[None], (index, start, 0, 0))
    visible = jnp.arange(keys.shape[1]) <= positions[:, None]
    out = jax.nn.dot_product_attention(
        q, keys[index], values[index], mask=visible, scale=config.attention_multiplier
    )
    return out.reshape(x.shape) @ layer["o"], (keys, values)


@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def next_token(
    config: Config, weights: Weights, tokens: Array, start: Array, cache: Cache
) -> tuple[Array, Cache]:
    """The likeliest token after `tokens`, which begin at position `start`."""
    add_and_norm = functools.partial(tpu_moe.fused_add_rmsnorm, eps=config.rms_norm_eps)

    def run_layer(carry: Any, step: tuple[Array, Weights]) -> tuple[Any, None]:
        (x, residual, cache), (index, layer) = carry, step
        x, residual = add_and_norm(x, residual, layer["attention_norm"])
        x, cache = attend(config, layer, index, x, start, cache)
        x, residual = add_and_norm(x * config.residual_multiplier, residual, layer["moe_norm"])
        logits = jnp.matmul(x, layer["router"], preferred_element_type=jnp.float32)
        routing = tpu_moe.route(logits, config.num_experts_per_tok)
        # The experts stay out of scan's inputs, where each step would copy its slice of them.
        x = tpu_moe.fused_moe_gmm(x, weights["experts"].layer(index), routing)
        return (x * config.residual_multiplier, residual, cache), None

    x = weights["embedding"][tokens] * config.embedding_multiplier
    steps = jnp.arange(config.num_hidden_layers), weights["layers"]
    (x, residual, cache), _ = lax.scan(run_layer, (x, jnp.zeros_like(x), cache), steps)
    x, _ = add_and_norm(x[-1:], residual[-1:], weights["norm"])
    logits = jnp.einsum("th,vh->tv", x, weights["embedding"], preferred_element_type=jnp.float32)
    return logits.argmax(axis=-1), cache


def empty_cache(config: Config, positions: int, dtype: DTypeLike) -> Cache:
    width = config.hidden_size // config.num_attention_heads
    shape = config.num_hidden_layers, positions, config.num_key_value_heads, width
    return jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)


def generate(config: Config, weights: Weights, prompt: list[int], count: int) -> Iterator[int]:
    """Up to `count` greedy tokens."""
    # Rounded up, so that prompts of about one length share the compiled step.
    cache = empty_cache(config, -(-(len(prompt) + count) // 128) * 128, weights["embedding"].dtype)
    tokens, start = jnp.array(prompt), 0
    for _ in range(count):
        following, cache = next_token(config, weights, tokens, start, cache)
        yield (token := following.item())
        if token == config.eos_token_id:
            return
        tokens, start = following, start + len(tokens)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Asks Granite 3.1 1B a question. It downloads 2.7 GB once.")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate (default: %(default)s)")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--quantize", choices=list(FORMATS), help="the experts' format")
    args = parser.parse_args(argv)
    if args.tokens < 1:
        parser.error(f"--tokens is {args.tokens}; pass 1 or more")

    # Whatever can fail without the weights comes before their download.
    folder = download("config.json", "tokenizer.json")
    encode, decode_next = load_tokenizer(folder / "tokenizer.json")
    prompt = encode(CHAT.format(args.prompt)).ids
    positions = json.loads((folder / "config.json").read_bytes())["max_position_embeddings"]
    if len(prompt) + args.tokens > positions:
        parser.error(
            f"the prompt and --tokens need {len(prompt) + args.tokens} positions; use {positions} at most"
        )

    config, weights = load(download(), args.dtype, args.quantize)
    for token in generate(config, weights, prompt, args.tokens):
        print(decode_next(token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
