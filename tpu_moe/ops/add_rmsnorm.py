"""`fused_add_rmsnorm`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tpu_moe import backends, checks
from tpu_moe.operation import operation
from tpu_moe_kernels.interface.backend import Backend, Problem
from tpu_moe_kernels.xla.backend import rmsnorm


def fused_add_rmsnorm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    backend: str | None = None,
) -> tuple[Array, Array]:
    """Returns `(normed, summed)`, each rounded once to x's dtype. Donated inputs are updated in place.

        summed = x + residual                                                    # in float32
        normed = summed * rsqrt(mean(summed²) + eps) * (weight + weight_offset)

    Args:
        x, residual: `[T, H]`, or with more leading axes.
        weight: `[H]`, in any of the float dtypes.
    """
    x, residual = checks.floats("x", x), checks.floats("residual", residual)
    checks.axes("x", x, "[T, H]", 1)
    checks.shape("residual", residual, x.shape, meaning="an array like x")
    checks.dtype_in("residual.dtype", residual.dtype, [x.dtype])
    weight = checks.floats("weight", weight)
    checks.shape("weight", weight, x.shape[-1:], meaning="one value for each column of x")
    eps, weight_offset = checks.number("eps", eps), checks.number("weight_offset", weight_offset)
    if eps < 0:
        raise ValueError(f"eps is {eps}; pass zero or more")
    chosen = backends.choose(backend, Problem(("add_rmsnorm",), x.dtype, row_width=x.shape[-1]), x)
    return _add_rmsnorm(chosen, x, residual, weight, eps=eps, weight_offset=weight_offset)


@operation("fused_add_rmsnorm", per_token=("x", "residual"), any_token_axes=True)
def _add_rmsnorm(
    backend: Backend, x: Array, residual: Array, weight: Array, *, eps: float, weight_offset: float
) -> tuple[Array, Array]:
    if x.size == 0:
        return x, residual
    flat = (-1, x.shape[-1])
    weight = weight if weight.dtype == x.dtype else weight.astype(jnp.float32)
    normed, summed = backend.add_rmsnorm(x.reshape(flat), residual.reshape(flat), weight, eps, weight_offset)
    return normed.reshape(x.shape), summed.reshape(x.shape)


def _forward(
    backend: Backend, wanted: Any, x: Array, residual: Array, weight: Array, **options: float
) -> Any:
    normed, summed = _add_rmsnorm.function(backend, x, residual, weight, **options)
    return (normed, summed), (summed, weight)


def _backward(backend: Backend, wanted: Any, residuals: Any, d_out: Any, **options: float) -> tuple[Any, ...]:
    (summed, weight), (d_normed, d_summed) = jax.tree.map(jnp.float32, (residuals, d_out))
    dx, d_weight = jax.vjp(lambda x, weight: rmsnorm(x, weight, **options), summed, weight)[1](d_normed)
    return dx + d_summed, dx + d_summed, d_weight


_add_rmsnorm.define_gradient(_forward, _backward)
