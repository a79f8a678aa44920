"""`moe_sum_reduce`."""

import numbers
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tpu_moe import backends, checks
from tpu_moe.operation import operation
from tpu_moe_kernels.interface.backend import Backend, Problem


def moe_sum_reduce(
    x: ArrayLike, routed_scaling_factor: ArrayLike = 1.0, *, backend: str | None = None
) -> Array:
    """The float32 sum of `x[T, K, H]` over K, times the factor, rounded once to x's dtype."""
    x = checks.floats("x", x)
    checks.axes("x", x, "[T, K, H]", 3, 3)
    chosen = backends.choose(backend, Problem(("sum_reduce",), x.dtype), x)
    if isinstance(routed_scaling_factor, numbers.Real):
        return _sum_reduce(
            chosen, x, None, constant=checks.number("routed_scaling_factor", routed_scaling_factor)
        )
    factor = checks.floats("routed_scaling_factor", routed_scaling_factor)
    checks.shape("routed_scaling_factor", factor, (), meaning="one number")
    return _sum_reduce(chosen, x, factor, constant=1.0)


@operation("moe_sum_reduce", per_token=("x",), feature_axes=2)
def _sum_reduce(backend: Backend, x: Array, factor: Array | None, *, constant: float) -> Array:
    if x.size == 0:
        return jnp.zeros((x.shape[0], x.shape[2]), x.dtype)
    return backend.sum_reduce(x, constant if factor is None else factor.astype(jnp.float32))


def _forward(backend: Backend, wanted: Any, x: Array, factor: Array | None, *, constant: float) -> Any:
    total = None if wanted[1] is None else x.sum(axis=1, dtype=jnp.float32)
    return _sum_reduce.function(backend, x, factor, constant=constant), (total, factor)


def _backward(
    backend: Backend, wanted: Any, residuals: Any, dy: Array, *, constant: float
) -> tuple[Any, ...]:
    (total, factor), dy, dx = residuals, dy.astype(jnp.float32), None
    if wanted[0] is not None:
        row = (dy * (constant if factor is None else factor)).astype(wanted[0].dtype)
        dx = jnp.broadcast_to(row[:, None, :], wanted[0].shape)
    return dx, None if total is None else (total * dy).sum()


_sum_reduce.define_gradient(_forward, _backward)
