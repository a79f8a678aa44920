"""The calls that `check` makes. Between them they reach every kernel and every weight format."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import tpu_moe
from tpu_moe import reference
from tpu_moe.weights.formats import FORMATS

# No tile divides the token count, so each kernel meets an edge.
TOKENS, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 50, 512, 256, 8, 3
ROUTES = TOKENS * TOP_K
LONG_BATCH = 4000
DTYPES = ("bfloat16", "float16", "float32")
_VERSIONED_KERNELS = {
    "gather": ("gather",),
    "scatter_scaled": ("gather",),
    "gather_reduce": ("gather_reduce",),
    "gather_gmm": ("gather", "gather_reduce"),  # its cases are whole layers
}


@dataclass(frozen=True)
class Inputs:
    """Seeded arrays in one dtype, and the back end to give them to."""

    backend: str
    dtype: str
    rng: np.random.Generator

    def normal(self, *shape: int, scale: float = 1.0, dtype: str | None = None) -> Array:
        return jnp.asarray(self.rng.normal(0, scale, shape).astype(jnp.dtype(dtype or self.dtype)))

    def integers(self, end: int, *shape: int) -> np.ndarray:
        return self.rng.integers(0, end, shape, np.int32)

    def both(self, operation: str, *args: Any, **options: Any) -> tuple[Any, Any]:
        """The result of the back end, and that of the reference."""
        actual = getattr(tpu_moe, operation)(*args, **options, backend=self.backend)
        return actual, getattr(reference, operation)(*args, **options)

    def experts(self, count: int, **options: Any) -> tpu_moe.Experts:
        shapes = (HIDDEN, INTERMEDIATE), (HIDDEN, INTERMEDIATE), (INTERMEDIATE, HIDDEN)
        gate, up, down = (self.normal(count, *shape, scale=shape[0] ** -0.5) for shape in shapes)
        return tpu_moe.Experts(gate, up, down, **options)

    def layer(self, experts: tpu_moe.Experts, tokens: int = TOKENS, **options: Any) -> tuple[Any, Any]:
        ids, weights = reference.route(self.rng.normal(size=(tokens, EXPERTS)), TOP_K)
        routing = tpu_moe.Routing(jnp.asarray(ids), jnp.asarray(weights.astype(np.float32)))
        x = self.normal(tokens, HIDDEN)
        return self.both("fused_moe_gmm", x, experts.pack(self.backend), routing, **options)


@dataclass(frozen=True)
class Case:
    name: str
    method: str  # of `Backend`, which may have no kernel for the dtype
    run: Callable[[Inputs], tuple[Any, Any]]  # gives the result and the reference
    dtype: str = "bfloat16"
    tolerance: float | None = None  # None is the dtype's

    @property
    def versioned(self) -> tuple[str, ...]:
        """Which of the two kernels that have versions it runs."""
        return _VERSIONED_KERNELS.get(self.method, ())


def _route(inputs: Inputs, **options: Any) -> tuple[Any, Any]:
    routing, (ids, weights) = inputs.both("route", inputs.normal(TOKENS, 64), 6, **options)
    return np.where(np.asarray(routing.ids) == ids, np.asarray(routing.weights), np.nan), weights


def _route_in_groups(inputs: Inputs) -> tuple[Any, Any]:
    return _route(inputs, score="sigmoid", bias=inputs.normal(64, scale=0.1), groups=(8, 3), scale=2.5)


def _gather(inputs: Inputs) -> tuple[Any, Any]:
    x, indices, start, end = inputs.normal(TOKENS, HIDDEN), inputs.integers(TOKENS, ROUTES), 3, ROUTES - 9
    actual, expected = inputs.both("ragged_gather", x, indices, start, end)
    return np.asarray(actual)[start:end], expected[start:end]


def _gather_reduce(inputs: Inputs) -> tuple[Any, Any]:
    x, indices = inputs.normal(ROUTES, HIDDEN), inputs.integers(ROUTES, ROUTES)
    weights, valid = inputs.normal(ROUTES, dtype="float32"), inputs.integers(4, ROUTES) > 0
    return inputs.both("ragged_gather_reduce", x, indices, weights, valid, TOP_K)


def _gmm(inputs: Inputs) -> tuple[Any, Any]:
    sizes = np.array([ROUTES - 20, 0, 1, 19], np.int32)
    return inputs.both("gmm", inputs.normal(ROUTES, HIDDEN), inputs.normal(4, HIDDEN, INTERMEDIATE), sizes)


def _sum_reduce(inputs: Inputs) -> tuple[Any, Any]:
    return inputs.both("moe_sum_reduce", inputs.normal(TOKENS, TOP_K, HIDDEN), 2.5)


def _pre_reorder(inputs: Inputs) -> tuple[Any, Any]:
    rows = inputs.rng.permutation(ROUTES).astype(np.int32).reshape(TOKENS, TOP_K)
    ids, scales = inputs.integers(EXPERTS, TOKENS, TOP_K), inputs.rng.uniform(0.2, 1, 4).astype(np.float32)
    return inputs.both("ep_moe_pre_reorder", inputs.normal(TOKENS, HIDDEN), rows, ids, scales, 2, 5)


def _add_rmsnorm(inputs: Inputs) -> tuple[Any, Any]:
    arrays = inputs.normal(TOKENS, HIDDEN), inputs.normal(TOKENS, HIDDEN), inputs.normal(HIDDEN)
    actual, expected = inputs.both("fused_add_rmsnorm", *arrays)
    return np.concatenate(actual), np.concatenate(expected)


def _layer(inputs: Inputs, **options: Any) -> tuple[Any, Any]:
    return inputs.layer(inputs.experts(EXPERTS), **options)


def _layer_with_extras(inputs: Inputs) -> tuple[Any, Any]:
    widths = {"gate_bias": INTERMEDIATE, "up_bias": INTERMEDIATE, "down_bias": HIDDEN}
    biases = {name: inputs.normal(EXPERTS // 2, width, scale=4) for name, width in widths.items()}
    experts = inputs.experts(EXPERTS // 2, **biases, activation="swigluoai")
    return inputs.layer(experts, expert_offset=2, shared=inputs.experts(1))


def _quantized_layer(
    inputs: Inputs, format: str, zero_point: bool = False, **options: Any
) -> tuple[Any, Any]:
    return inputs.layer(inputs.experts(EXPERTS).quantize(format, zero_point=zero_point), **options)


def all_cases(*, long_batch: bool) -> Iterator[Case]:
    yield Case("route", "route", _route, "float32")
    yield Case("route, in groups", "route", _route_in_groups, "float32")
    for dtype in DTYPES:
        yield Case("ragged_gather", "gather", _gather, dtype, tolerance=0.0)
        yield Case("ragged_gather_reduce", "gather_reduce", _gather_reduce, dtype)
        yield Case("gmm", "gmm", _gmm, dtype)
        yield Case("moe_sum_reduce", "sum_reduce", _sum_reduce, dtype)
        yield Case("ep_moe_pre_reorder", "scatter_scaled", _pre_reorder, dtype)
        yield Case("fused_add_rmsnorm", "add_rmsnorm", _add_rmsnorm, dtype)
        yield Case("layer", "gather_gmm", _layer, dtype)

    layers: dict[str, Callable[..., tuple[Any, Any]]] = {
        "one token": functools.partial(_layer, tokens=1),
        **({f"{LONG_BATCH} tokens": functools.partial(_layer, tokens=LONG_BATCH)} if long_batch else {}),
        "shard, biases, shared": _layer_with_extras,
        **{name: functools.partial(_quantized_layer, format=name) for name in FORMATS},
        "int4, zero points": functools.partial(_quantized_layer, format="int4", zero_point=True),
    }
    for name, run in layers.items():
        yield Case(f"layer, {name}", "gather_gmm", run)
    run = functools.partial(_quantized_layer, format="fp8", activation_dtype=jnp.float8_e4m3fn)
    yield Case("layer, fp8 activations", "gather_gmm", run, tolerance=reference.TOLERANCES["float8_e4m3fn"])
