"""Sums gradients over devices and chunks in float32.

JAX gives a gradient its array's dtype, so the gradients of a 16-bit array that is used in many places would
round at each addition. Here the array's tangent passes through float32, and the array itself is left alone.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from tpu_moe_kernels.xla import vary_like, varying_axes

Tree = TypeVar("Tree")


def copied(copy: Callable[[Array], Array], array: Array, copies: int) -> Array:
    """`copy(array)`, which hands it to `copies` devices, and whose transpose sums their gradients."""
    return _copied(copy, array) if _needs_float32(array, copies) else copy(array)


def varied(tree: Tree, others: Any) -> Tree:
    """`vary_like`, whose transpose is a sum over the axes that it adds."""

    def vary(array: Array) -> Array:
        axes = _missing_axes(array, others)
        if not axes:
            return array
        return copied(functools.partial(lax.pcast, axis_name=axes, to="varying"), array, _size(axes))

    return jax.tree.map(vary, tree)


def for_many_uses(tree: Tree, others: Any, uses: int) -> Callable[[], Tree]:
    """Gives `varied(tree, others)` to each use. Their gradients are summed, and then sent once."""

    def share(array: Array) -> Callable[[], Array]:
        if uses == 1 or not _needs_float32(array, uses * _size(_missing_axes(array, others))):
            array = varied(array, others)
            return lambda: array
        return functools.partial(
            _with_tangent_of, *vary_like((lax.stop_gradient(array), _tangent_holder(array)), others)
        )

    shared = jax.tree.map(share, tree)
    return lambda: jax.tree.map(lambda use: use(), shared)


def _needs_float32(array: Array, terms: int) -> bool:
    # Two terms take one addition, which rounds no more than their float32 sum would.
    return terms > 2 and array.dtype in (jnp.bfloat16, jnp.float16)


def _missing_axes(array: Array, others: Any) -> tuple[Any, ...]:
    return tuple(sorted(varying_axes(others) - varying_axes(array), key=str))


def _size(axes: tuple[Any, ...]) -> int:
    return math.prod(map(lax.axis_size, axes))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _copied(copy: Callable[[Array], Array], array: Array) -> Array:
    return copy(array)


@_copied.defjvp
def _copy_tangent(
    copy: Callable[[Array], Array], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return copy(primals[0]), copy(tangents[0].astype(jnp.float32)).astype(tangents[0].dtype)


@jax.custom_jvp
def _tangent_holder(array: Array) -> Array:
    """Float32 zeros with the array's tangent. Nothing reads them, so XLA never makes them."""
    return jnp.zeros_like(array, jnp.float32)


@jax.custom_jvp
def _with_tangent_of(array: Array, holder: Array) -> Array:
    return array


_tangent_holder.defjvp(lambda arrays, tangents: (_tangent_holder(*arrays), tangents[0].astype(jnp.float32)))
_with_tangent_of.defjvp(lambda arrays, tangents: (arrays[0], tangents[1].astype(arrays[0].dtype)))
