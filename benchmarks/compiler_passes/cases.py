"""Calls of the layer for the passes to check."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import tpu_moe
from benchmarks.compiler_passes import modules
from tpu_moe.shapes import LayerShape
from tpu_moe_kernels.simulator import chip_mesh

CHIPS = ("v5p", "v6e", "v7x")


@dataclasses.dataclass(frozen=True)
class Case:
    """The layer from router logits to output; with `training`, its backward pass too."""

    shape: LayerShape
    tokens: int
    format: str | None = None
    quantize: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # options of `Experts.quantize`
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of `fused_moe_gmm`
    router: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of `route`
    dtype: Any = jnp.bfloat16
    activation: Any = "silu"
    biases: bool = False
    on_input: bool = False
    training: bool = False
    version: str | None = None

    def arguments(self, chip: str) -> tuple[Any, ...]:
        """x, the experts as they are packed for `chip`, and the logits, all abstract."""
        count, hidden, inner = self.shape.num_experts, self.shape.hidden, self.shape.intermediate

        def build() -> tuple[Any, ...]:
            up, down = (jnp.zeros((count, *size), self.dtype) for size in ((hidden, inner), (inner, hidden)))
            biases: Any = {"gate_bias": up[:, 0], "up_bias": up[:, 0], "down_bias": down[:, 0]}
            experts = tpu_moe.Experts(
                up, up, down, activation=self.activation, **biases if self.biases else {}
            )
            experts = experts.quantize(self.format, **self.quantize) if self.format else experts.pack()
            return jnp.zeros((self.tokens, hidden), self.dtype), experts, jnp.zeros((self.tokens, count))

        with jax.sharding.use_abstract_mesh(chip_mesh(chip)):
            return jax.eval_shape(build)

    def layer(self, x: jax.Array, experts: tpu_moe.Experts, logits: jax.Array) -> jax.Array:
        routing = tpu_moe.route(logits, self.shape.top_k, **self.router)
        routing = dataclasses.replace(routing, on_input=self.on_input)
        return tpu_moe.fused_moe_gmm(x, experts, routing, backend="tpu", **self.options)

    def modules(self, chip: str) -> list[tuple[str, str]]:
        def step(x: jax.Array, experts: tpu_moe.Experts, logits: jax.Array) -> Any:
            if not self.training:
                return self.layer(x, experts, logits)
            if self.format:
                y, backward = jax.vjp(lambda x, logits: self.layer(x, experts, logits), x, logits)
            else:
                y, backward = jax.vjp(self.layer, x, experts, logits)
            return y, backward(y)

        with tpu_moe.kernel_versions(gather=self.version, gather_reduce=self.version):
            return list(modules(step, *self.arguments(chip), chip=chip))


def of_model(shape: LayerShape, tensor_shards: int) -> Iterator[Case]:
    """One tensor shard: decoding and prefill, in the formats that models ship in, and a training step."""
    shape = dataclasses.replace(shape, intermediate=-(-shape.intermediate // tensor_shards))
    fp8_activations = {"activation_dtype": jnp.float8_e4m3fn}
    yield Case(shape, 8192, training=True)
    for tokens in 16, 8192:
        yield from (Case(shape, tokens, format) for format in (None, "fp8", "int4", "mxfp4"))
        yield Case(shape, tokens, "fp8", options=fp8_activations)
