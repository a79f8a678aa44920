"""Sums the gradients of 16-bit arrays over devices and chunks in float32.

JAX gives a cotangent its array's dtype. An array that many devices use would so have its gradient rounded at
each addition, and a float16 part could overflow where the sum fits. So such an array travels with a carrier:
float32 zeros of its shape. Operations read the array, and give their gradient to the carrier. JAX sums the
carrier's cotangents in float32, and the sum is rounded once, where the carrier was attached. Nothing reads a
carrier's value, so XLA never makes it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from tpu_moe_kernels.interface.manual_axes import vary_like, varying_axes


class Carried(NamedTuple):
    array: Array
    carrier: Array

    @property
    def dtype(self) -> jnp.dtype:
        return self.array.dtype


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """`jax.tree.map`, to which a `Carried` is a leaf."""
    return jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, Carried))


def varied(tree: Any, others: Any, uses: int = 1) -> Any:
    """`vary_like`, whose transpose is an all-reduce over the axes that it adds.

    `uses` is how many times each device reads `tree`, and so how many terms it adds to the gradient.
    """
    target = varying_axes(others)

    def attach(leaf: Array | Carried) -> Array | Carried:
        axes = target - varying_axes(leaf)
        return _with_carrier(leaf, uses * math.prod(map(lax.axis_size, axes)))

    return vary_like(map_leaves(attach, tree), others)


def copied(copy: Callable[[Array], Array], leaf: Array | Carried, copies: int) -> Array | Carried:
    """`copy(leaf)`, a collective that hands it to `copies` devices, and whose transpose sums over them."""
    leaf = _with_carrier(leaf, copies)
    if not isinstance(leaf, Carried):
        return copy(leaf)
    array = copy(leaf.array)
    return Carried(array, _copy_carrier(copy, leaf.carrier, array))


def detached(leaf: Array | Carried) -> Array:
    """An ordinary array again, whose cotangent has its own dtype."""
    return _with_tangent_of(*leaf) if isinstance(leaf, Carried) else leaf


def _with_carrier(leaf: Array | Carried, terms: int) -> Array | Carried:
    if isinstance(leaf, Carried):
        return leaf
    # Two bfloat16 terms take one addition, which rounds no more than their float32 sum would.
    if terms > {jnp.dtype(jnp.bfloat16): 2, jnp.dtype(jnp.float16): 1}.get(leaf.dtype, math.inf):
        return Carried(lax.stop_gradient(leaf), _carrier_of(leaf))
    return leaf


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _copy_carrier(copy: Callable[[Array], Array], carrier: Array, like: Array) -> Array:
    """The forward pass sends nothing. Only the derivative uses `copy`, so the backward pass reduces."""
    return jnp.zeros_like(like, jnp.float32)


@jax.custom_jvp
def _carrier_of(array: Array) -> Array:
    return jnp.zeros_like(array, jnp.float32)


@jax.custom_jvp
def _with_tangent_of(array: Array, carrier: Array) -> Array:
    return array


_copy_carrier.defjvp(lambda copy, arrays, tangents: (_copy_carrier(copy, *arrays), copy(tangents[0])))
_carrier_of.defjvp(lambda arrays, tangents: (_carrier_of(*arrays), tangents[0].astype(jnp.float32)))
_with_tangent_of.defjvp(lambda arrays, tangents: (arrays[0], tangents[1].astype(arrays[0].dtype)))
