"""Times the layer as a model pays for it. `python -m tpu_moe bench` and `benchmarks/` share this."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tpu_moe import reference
from tpu_moe.layer import fused_moe_gmm
from tpu_moe.routing import Routing, route
from tpu_moe.shapes import LayerShape
from tpu_moe.weights.experts import Experts
from tpu_moe_kernels.gpu import hopper
from tpu_moe_kernels.interface.backend import Problem

RUNS = 5  # after one to warm up. A GPU slows under sustained load, so there are few.
HOST_TIMED_SECONDS = 0.05  # long enough to dwarf the host's time to wake up


class Chain:
    """One program that calls `function(*fixed, varying)` for each of `rotating`, one after another.

    Its time includes the gaps between launches, but not the host's time to call a jitted function.
    Building it compiles it, and needs only the arguments' shapes.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        fixed: Sequence[Any],
        rotating: Sequence[Any],
        in_place: bool = False,
    ) -> None:
        """With `in_place`, each call updates its `varying`, and returns it."""
        self._in_place = in_place
        self._has_clock = hopper.unavailable_reason(jax.devices()[0]) is None

        def program(last: Any, fixed: Sequence[Any], rotating: Sequence[Any]) -> tuple[list[Any], Any]:
            outputs: list[Any] = []
            start = self._clock(None)
            for varying in last[0] if in_place else rotating:
                # The barrier keeps the calls in order, and stops XLA from sharing work between them.
                fixed, varying, outputs, start = lax.optimization_barrier((fixed, varying, outputs, start))
                outputs.append(function(*fixed, varying))
            outputs, start = lax.optimization_barrier((outputs, start))
            return outputs, self._clock(start)

        # Each run writes over the outputs of the last, so that XLA can replay one CUDA graph.
        self._output_types = jax.eval_shape(program, (rotating, None), fixed, rotating)
        jitted = jax.jit(program, donate_argnums=0, keep_unused=True)
        self._program = jitted.lower(self._output_types, fixed, rotating).compile()

    @property
    def workspace_bytes(self) -> int:
        """The program's memory beyond its arguments and results."""
        analysis: Any = self._program.memory_analysis()
        return analysis.temp_size_in_bytes

    def _clock(self, start: Array | None) -> Any:
        if not self._has_clock:
            return None
        from tpu_moe_kernels.gpu.common.clock import nanoseconds_since

        return nanoseconds_since(start)

    def measure(self, fixed: Sequence[Any], rotating: Sequence[Any]) -> tuple[float, Any]:
        """The median seconds for one call, and the first call's result."""
        state = jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype), self._output_types)
        if self._in_place:
            state = jax.tree.map(jnp.copy, list(rotating)), state[1]

        def seconds_per_run(runs: int) -> float:
            nonlocal state
            start = time.perf_counter()
            for _ in range(runs):
                state = self._program(state, fixed, rotating)
            jax.block_until_ready(state)
            return state[1].item() * 1e-9 if self._has_clock else (time.perf_counter() - start) / runs

        seconds_per_run(1)
        runs = 1 if self._has_clock else math.ceil(HOST_TIMED_SECONDS / seconds_per_run(1))
        return statistics.median(seconds_per_run(runs) for _ in range(RUNS)) / len(rotating), state[0][0]


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops: float
    fp8_flops: float


H100 = Ceilings(bytes_per_second=3.2e12, flops=794e12, fp8_flops=1430e12)
"""The best rates measured on an H100 80GB HBM3, in short bursts."""


@dataclass(frozen=True)
class Workload:
    """A layer, from router logits to output, with softmax top-k and random data."""

    shape: LayerShape
    dtype: Any = jnp.bfloat16
    format: str | None = None  # of `Experts.quantize`
    activation_dtype: Any = None
    shards: int = 1  # it is the first of this many expert shards
    skew: float = 0.0  # an expert's popularity falls as `rank ** -skew`
    router: Mapping[str, Any] = field(default_factory=dict, hash=False)  # options of `route`

    @property
    def local_experts(self) -> int:
        return self.shape.num_experts // self.shards

    @property
    def problem(self) -> Problem:
        return Problem(("gmm",), self.dtype, experts=self.local_experts, top_k=self.shape.top_k)

    def random_experts(self) -> Experts:
        """Made and quantised one at a time. Call it under `jax.jit`, or `jax.eval_shape` for the shapes."""
        hidden, inner = self.shape.hidden, self.shape.intermediate

        def one_expert(key: Array) -> Experts:
            sizes = (hidden, inner), (hidden, inner), (inner, hidden)
            gate, up, down = (
                jax.random.normal(key, (1, *size), self.dtype) * size[0] ** -0.5
                for key, size in zip(jax.random.split(key, 3), sizes, strict=True)
            )
            experts = Experts(gate, up, down)
            experts = experts.pack() if self.format is None else experts.quantize(self.format)
            return jax.tree.map(lambda a: a[0], experts)

        return lax.map(one_expert, jax.random.split(jax.random.key(0), self.local_experts))

    @staticmethod
    def logit_sets(tokens: int) -> int:
        """Few tokens reach few experts, so more routings take turns to keep those out of the cache."""
        return 16 if tokens <= 16 else 2

    def random_logits(self, tokens: int) -> np.ndarray:
        """Several sets. In the first, the last token is the same for every count and visits expert 0."""
        size = self.logit_sets(tokens), tokens, self.shape.num_experts
        logits = np.random.default_rng(tokens).gumbel(size=size).astype(np.float32)
        logits -= self.skew * np.log1p(np.arange(self.shape.num_experts, dtype=np.float32))
        logits[0, -1] = self._last_token[1]
        return logits

    def random_inputs(self, tokens: int) -> tuple[Array, list[Array]]:
        """`x`, and the sets of `random_logits`."""
        x = np.random.default_rng(1).standard_normal((tokens, self.shape.hidden), np.float32)
        x[-1] = self._last_token[0]
        return jnp.asarray(x.astype(self.dtype)), [jnp.asarray(one) for one in self.random_logits(tokens)]

    @functools.cached_property
    def _last_token(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        x, logits = (
            rng.standard_normal(size, np.float32) for size in (self.shape.hidden, self.shape.num_experts)
        )
        logits[0] = logits.max() + 0.5
        return x.astype(self.dtype), logits

    def layer(self, x: Array, experts: Experts, logits: Array, backend: str | None = None) -> Array:
        routing = route(logits, self.shape.top_k, backend=backend, **self.router)
        return fused_moe_gmm(x, experts, routing, activation_dtype=self.activation_dtype, backend=backend)

    def last_row_reference(self, experts: Experts) -> Callable[[], np.ndarray]:
        """What computes the reference's result for the last token. It keeps only that token's experts."""
        x, logits = self._last_token
        ids, weights = map(
            np.asarray, jax.tree.leaves(reference.route(logits[None], self.shape.top_k, **self.router))
        )
        is_local = ids < self.local_experts
        visited = jax.tree.map(lambda a: a[ids[is_local]], experts)
        routing = Routing(jnp.arange(is_local.sum())[None], jnp.asarray(weights[is_local][None]))
        return lambda: reference.fused_moe_gmm(
            x[None], visited, routing, activation_dtype=self.activation_dtype
        )[0]

    @property
    def tolerance(self) -> float:
        return reference.TOLERANCES[jnp.dtype(self.activation_dtype or self.dtype).name]

    def floor_seconds(self, tokens: int, weight_bytes: int, ceilings: Ceilings) -> float:
        """The larger of the time to move the active weights, x, y and the logits, and to multiply.

        It assumes uniform routing.
        """
        shape = self.shape
        active_share = 1 - (1 - shape.top_k / shape.num_experts) ** tokens
        token_bytes = 2 * shape.hidden * jnp.dtype(self.dtype).itemsize + 4 * shape.num_experts
        moved = active_share * weight_bytes + tokens * token_bytes
        work = 6 * shape.hidden * shape.intermediate * tokens * shape.top_k / self.shards
        rate = ceilings.flops if self.activation_dtype is None else ceilings.fp8_flops
        return max(moved / ceilings.bytes_per_second, work / rate)
