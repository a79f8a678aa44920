"""Runs a caller's activation inside a kernel."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from tpu_moe_kernels.gpu.common import ptx
from tpu_moe_kernels.interface.operands import Activation

LAYOUT = plgpu.Layout.WGMMA
CALLS = {"jit", "custom_jvp_call", "custom_vjp_call"}
LOWERED = {"add", "sub", "mul", "div", "neg", "abs", "min", "max", "square", "integer_pow", "sqrt", "rsqrt"}
LOWERED |= {"exp", "log", "tanh", "logistic", "erf", "lt", "le", "gt", "ge", "eq", "ne", "select_n"}
LOWERED |= {"convert_element_type", "broadcast_in_dim"} | CALLS


def apply(activation: Activation, products: Sequence[Array]) -> Array:
    """`activation(*products)`, with nested functions inlined and a faster sigmoid.

    On JAX 0.11, Mosaic GPU cannot lower `erf`, nor a `custom_jvp` function such as `jax.nn.relu`.
    """
    return _evaluate(jax.make_jaxpr(activation)(*products), products)[0].astype(jnp.float32)


def _evaluate(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, read(equation.invars)
        if primitive.name in CALLS:
            outputs = _evaluate(equation.params.get("call_jaxpr") or equation.params["jaxpr"], inputs)
        elif primitive in _REPLACEMENTS and jnp.ndim(inputs[0]) and inputs[0].dtype == jnp.float32:
            outputs = [_REPLACEMENTS[primitive](inputs[0])]
        else:
            outputs = [primitive.bind(*inputs, **equation.params)]
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


@ptx.with_twin(lax.logistic)
def _sigmoid(x: Array) -> Array:
    """Four instructions and good to about 1e-6, relative; an exact division alone takes more."""
    text = ".reg .f32 e; ex2.approx.ftz.f32 e, $1; add.f32 e, e, 1.0; rcp.approx.ftz.f32 $0, e;"
    return ptx.elementwise(text, x * -math.log2(math.e), LAYOUT)


@ptx.with_twin(lax.erf)
def _erf(x: Array) -> Array:
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=LAYOUT)
    return plgpu.inline_mgpu(arg_types=(LAYOUT,), return_type=result)(lambda _, values: values.erf())(x)


_REPLACEMENTS = {lax.logistic_p: _sigmoid, lax.erf_p: _erf}
