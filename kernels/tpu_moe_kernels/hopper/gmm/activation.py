"""Runs a caller's activation inside a kernel."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from tpu_moe_kernels.hopper import ptx
from tpu_moe_kernels.operands import Activation


def apply(activation: Activation, products: Sequence[Array]) -> Array:
    """`activation(*products)`, with nested functions inlined and a faster sigmoid.

    Mosaic GPU cannot lower a `custom_jvp` function, such as `jax.nn.relu`, on JAX 0.11.
    """
    return _evaluate(jax.make_jaxpr(activation)(*products), products)[0].astype(jnp.float32)


def _evaluate(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=False))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, read(equation.invars)
        if primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            outputs = _evaluate(equation.params.get("call_jaxpr") or equation.params["jaxpr"], inputs)
        elif primitive is lax.logistic_p and jnp.ndim(inputs[0]) and inputs[0].dtype == jnp.float32:
            outputs = [_sigmoid(inputs[0])]
        else:
            result = primitive.bind(*inputs, **equation.params)
            outputs = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


@ptx.with_twin(lax.logistic)
def _sigmoid(x: Array) -> Array:
    """Four instructions and good to about 1e-6, relative; an exact division alone takes more."""
    text = ".reg .f32 e; ex2.approx.ftz.f32 e, $1; add.f32 e, e, 1.0; rcp.approx.ftz.f32 $0, e;"
    return ptx.elementwise(text, x * -math.log2(math.e), plgpu.Layout.WGMMA)
