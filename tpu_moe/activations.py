"""Activations: `hidden = activation(gate, up)`, or `activation(up)` for ungated experts.

They run inside the matmul kernels, so they use only primitives that Mosaic lowers on TPU and GPU.
"""

import inspect
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from tpu_moe import checks
from tpu_moe_kernels.interface.operands import Activation


def silu(x: Array) -> Array:
    return x * lax.logistic(x)


def gelu(x: Array) -> Array:
    """The exact form, as in transformers."""
    return 0.5 * x * (1.0 + lax.erf(x * math.sqrt(0.5)))


def gelu_tanh(x: Array) -> Array:
    # (1 + tanh(z)) / 2 is logistic(2z), which does not cancel for negative z.
    return x * lax.logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def relu(x: Array) -> Array:
    return jnp.maximum(x, 0.0)


def relu2(x: Array) -> Array:
    return relu(x) * relu(x)


@dataclass(frozen=True)
class Limited:
    """A gated activation with a limit. Equal limits compare equal, so jit compiles them once."""

    name: ClassVar[str]
    limit: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "limit", checks.number("limit", self.limit))
        if self.limit <= 0:
            raise ValueError(f"limit is {self.limit}; pass a positive number")

    def _clip(self, up: Array) -> Array:
        return jnp.minimum(jnp.maximum(up, -self.limit), self.limit)


@dataclass(frozen=True)
class ClampedSwiglu(Limited):
    """`silu(min(gate, limit)) * clip(up, -limit, limit)`, as in DeepSeek-V4 with a limit of 10."""

    name = "clamped_swiglu"

    def __call__(self, gate: Array, up: Array) -> Array:
        return silu(jnp.minimum(gate, self.limit)) * self._clip(up)


@dataclass(frozen=True)
class SwigluStep(Limited):
    """`min(silu(gate), limit) * clip(up, -limit, limit)`."""

    name = "swiglustep"

    def __call__(self, gate: Array, up: Array) -> Array:
        return jnp.minimum(silu(gate), self.limit) * self._clip(up)


@dataclass(frozen=True)
class SwigluOai(Limited):
    """`g * sigmoid(alpha * g) * (clip(up, -limit, limit) + 1)` with `g = min(gate, limit)`, as in gpt-oss."""

    name = "swigluoai"
    limit: float = 7.0
    alpha: float = 1.702

    def __call__(self, gate: Array, up: Array) -> Array:
        gate = jnp.minimum(gate, self.limit)
        return gate * lax.logistic(self.alpha * gate) * (self._clip(up) + 1.0)


@dataclass(frozen=True)
class Situ(Limited):
    """`cap(gate, limit) * sigmoid(gate) * cap(up, up_limit)` with `cap(x, c) = c * tanh(x / c)`.

    Kimi-K3's limits are 4 and 25. With no `up_limit`, up is not capped.
    """

    name = "situ"
    up_limit: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.up_limit is not None:
            object.__setattr__(self, "up_limit", checks.number("up_limit", self.up_limit))
            if self.up_limit <= 0:
                raise ValueError(f"up_limit is {self.up_limit}; pass a positive number, or None")

    def __call__(self, gate: Array, up: Array) -> Array:
        if self.up_limit is not None:
            up = self.up_limit * lax.tanh(up / self.up_limit)
        return self.limit * lax.tanh(gate / self.limit) * lax.logistic(gate) * up


NAMED: dict[str, Activation] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu": relu,
    "reglu": relu,
    "relu2": relu2,
    "swigluoai": SwigluOai(),
}


@dataclass(frozen=True)
class _Gated:
    function: Callable[[Array], Array]

    def __call__(self, gate: Array, up: Array) -> Array:
        return self.function(gate) * up


def resolve(activation: str | Activation, *, gated: bool) -> Activation:
    """The function of (gate, up), or of (up) alone, that `Experts(activation=...)` stands for."""
    if isinstance(activation, str) and activation in NAMED:
        function = NAMED[activation]
    elif callable(activation) and isinstance(activation, Hashable) and not isinstance(activation, type):
        function = activation
    else:
        raise ValueError(
            f"activation is {activation!r}; use one of {', '.join(map(repr, NAMED))}, a hashable function, "
            "or one with a limit, such as tpu_moe.activations.ClampedSwiglu(10.0) or SwigluStep(7.0)"
        )

    if _accepts(function, 1):
        return _Gated(function) if gated else function
    if gated and _accepts(function, 2):
        return function
    takes = (
        "f(gate), which is then multiplied by up, or f(gate, up)" if gated else "f(up), since gate is None"
    )
    raise ValueError(
        f"activation {activation!r} takes the wrong number of arguments; pass a function {takes}"
    )


def survives_rounding(activation: str | Activation) -> bool:
    """Whether its derivative barely moves when its inputs are rounded to 16 bits.

    Rounding can carry a value across a clamp, but never across zero. Of a caller's function nothing is known.
    """
    function = NAMED[activation] if isinstance(activation, str) else activation
    return function in (silu, gelu, gelu_tanh, relu, relu2)


def _accepts(function: Activation, arguments: int) -> bool:
    if isinstance(function, jnp.ufunc):  # its signature is only (*args)
        return function.nin == arguments
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        return False
    return True
