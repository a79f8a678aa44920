"""Finds out whether a kernel can run a caller's activation."""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from tpu_moe_kernels.interface.operands import Activation


def primitive_names(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from primitive_names(inner)


def obstacle(activation: Activation | None, operands: int, known: Collection[str]) -> str | None:
    """Why a kernel that has the `known` primitives cannot run `activation`; None if it can."""
    if activation is None:
        return None
    traced = jax.make_jaxpr(activation)(*[jax.ShapeDtypeStruct((64, 8), jnp.float32)] * operands)
    unknown = next((name for name in primitive_names(traced.jaxpr) if name not in known), None)
    what = "a captured array" if traced.consts else unknown
    return what and f"the activation uses {what}, which the matmul cannot run"
