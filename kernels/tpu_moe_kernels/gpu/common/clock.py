"""Reads the GPU's clock from inside a program, to time a chain of kernels with no help from the host."""

import jax
import jax.numpy as jnp
from jax import Array

from tpu_moe_kernels.gpu.common import lanes, ptx
from tpu_moe_kernels.gpu.common.lanes import EACH_THREAD, Ref
from tpu_moe_kernels.gpu.common.launch import launch


def nanoseconds_since(start: Array | None) -> Array:
    """The clock as int32[1], minus any earlier reading, which may be up to two seconds old."""

    def body(start_ref: Ref, out_ref: Ref) -> None:
        thread = lanes.thread_index()
        now = ptx.elementwise("mov.u32 $0, %globaltimer_lo;", thread, EACH_THREAD)
        lanes.store(out_ref, (thread,), now - (0 if start_ref is None else start_ref[0]), EACH_THREAD)

    return launch(body, start, name="hopper_clock", out_type=jax.ShapeDtypeStruct((1,), jnp.int32), blocks=1)
