"""Rounds each row to float16 after a power of two brings its largest magnitude into [2^14, 2^15).

A block keeps its row in registers, and so reads it once.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels.gpu.common import lanes
from tpu_moe_kernels.gpu.common.lanes import EACH_THREAD, Ref
from tpu_moe_kernels.gpu.common.launch import launch
from tpu_moe_kernels.interface.rows import float16_factors
from tpu_moe_kernels.interface.sizes import round_up

NAME = "hopper_narrow_rows"


@jax.jit
def narrow_rows(x: Array) -> tuple[Array, Array]:
    vector = lanes.widest_vector(x.shape[1], x.dtype)
    shape = (round_up(x.shape[1], lanes.THREADS * vector),)
    layout = lanes.strided(shape, vector)

    def body(x_ref: Ref, out_ref: Ref, inverse_ref: Ref) -> None:
        row = lax.axis_index("block")
        index = row, lanes.iota(shape, 0, layout)
        values = lanes.load(x_ref, index, layout).astype(jnp.float32)
        largest = jnp.abs(values).max()
        # Mosaic GPU cannot bitcast a scalar.
        factor, _ = float16_factors(plgpu.layout_cast(jnp.full(shape, largest), layout))
        _, inverse = float16_factors(plgpu.layout_cast(jnp.full(lanes.THREADS, largest), EACH_THREAD))
        lanes.store(out_ref, index, (values * factor).astype(jnp.float16), layout, runs=True)
        lanes.store(inverse_ref, (jnp.where(lanes.thread_index() == 0, row, -1),), inverse, EACH_THREAD)

    out_type = jax.ShapeDtypeStruct(x.shape, jnp.float16), jax.ShapeDtypeStruct(x.shape[:1], jnp.float32)
    return launch(body, x, name=NAME, out_type=out_type, blocks=len(x))
