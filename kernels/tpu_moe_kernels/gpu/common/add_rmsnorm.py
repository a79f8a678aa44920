"""The residual add and RMSNorm, in place.

    summed = x + residual
    normed = summed * rsqrt(mean(summed²) + eps) * (weight + weight_offset)

A block takes one row, and keeps its float32 sum in registers.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from tpu_moe_kernels.gpu.common import lanes
from tpu_moe_kernels.gpu.common.lanes import Ref
from tpu_moe_kernels.gpu.common.launch import in_place, launch
from tpu_moe_kernels.interface.sizes import round_up

NAME = "hopper_add_rmsnorm"


@functools.partial(jax.jit, static_argnames=("eps", "weight_offset"))
def add_rmsnorm(
    x: Array, residual: Array, weight: Array, *, eps: float, weight_offset: float
) -> tuple[Array, Array]:
    tokens, width = x.shape
    vector = lanes.widest_vector(width, x.dtype)
    shape = (round_up(width, lanes.THREADS * vector),)
    layout = lanes.strided(shape, vector)

    def body(x_ref: Ref, residual_ref: Ref, weight_ref: Ref) -> None:
        index = lax.axis_index("block"), lanes.iota(shape, 0, layout)
        x, residual = (lanes.load(ref, index, layout) for ref in (x_ref, residual_ref))
        gain = lanes.load(weight_ref, index[1:], layout)
        summed = x.astype(jnp.float32) + residual.astype(jnp.float32)
        lanes.store(residual_ref, index, summed.astype(x.dtype), layout, runs=True)
        normed = summed * lax.rsqrt(jnp.sum(summed * summed) / width + eps)
        normed *= gain.astype(jnp.float32) + weight_offset
        lanes.store(x_ref, index, normed.astype(x.dtype), layout, runs=True)

    return in_place(lambda refs: launch(body, *refs, weight, name=NAME, blocks=tokens), (x, residual))
