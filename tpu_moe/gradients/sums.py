"""Sums gradients over devices and chunks in float32.

JAX gives a gradient its array's dtype, so the gradients of a 16-bit array that is used in many places would
round at each addition, and float16 ones could overflow. So the array travels with a float32 stand-in.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import DTypeLike

from tpu_moe.transforms import Rule
from tpu_moe_kernels.xla import vary_like, varying_axes

UNROUNDED = "unrounded"
"""In a rule's `wanted`, for True: the gradient is one float16 part of a sum, and may not fit that dtype."""


class Held(NamedTuple):
    """A leaf whose gradient goes to `holder`: float32 zeros that nothing reads, so XLA never makes them."""

    array: Array
    holder: Array

    @property
    def dtype(self) -> jnp.dtype:
        return self.array.dtype


def part_dtype(wanted: Any, dtype: DTypeLike) -> DTypeLike:
    """The dtype in which a rule makes the gradients that some of its `wanted` flags ask for."""
    return jnp.float32 if UNROUNDED in jax.tree.leaves(wanted) else dtype


def varied(tree: Any, others: Any, uses: int = 1) -> Any:
    """`vary_like`, whose transpose sums over the axes that it adds. Leaves that need it become `Held`."""
    target = varying_axes(others)

    def hold(leaf: Array | Held) -> Array | Held:
        axes = target - varying_axes(leaf)
        return _held(leaf, uses * math.prod(map(lax.axis_size, axes)))

    return vary_like(_map(hold, tree), others)


def copied(copy: Callable[[Array], Array], leaf: Array | Held, copies: int) -> Array | Held:
    """`copy(leaf)`, which hands it to `copies` devices, and whose transpose sums their gradients."""
    leaf = _held(leaf, copies)
    if not isinstance(leaf, Held):
        return copy(leaf)
    array = copy(leaf.array)
    return Held(array, _copied_holder(copy, leaf.holder, array))


def plain(tree: Any) -> Any:
    """With an ordinary array for each `Held`. Its gradient is rounded to its own dtype."""
    return _map(lambda leaf: _with_tangent_of(*leaf) if isinstance(leaf, Held) else leaf, tree)


def accepting_held(function: Callable[..., Any], rule: Rule | str) -> tuple[Callable[..., Any], Rule | str]:
    """An operation's function and rule, for arguments whose leaves may be `Held`."""

    def arrays(tree: Any) -> Any:
        return _map(lambda leaf: leaf.array if isinstance(leaf, Held) else leaf, tree)

    def flag(leaf: Any, wanted: Any) -> Any:
        if not isinstance(leaf, Held):
            return wanted
        return UNROUNDED if wanted.holder and leaf.dtype == jnp.float16 else wanted.holder

    def held_rule(wanted: Any, *arguments: Any) -> tuple[Any, Partial]:
        assert not isinstance(rule, str)
        result, backward = rule(_map(flag, arguments, wanted), *arrays(arguments))

        def place(flags: Any, gradient: Any) -> Any:
            return Held(None, gradient) if isinstance(flags, Held) else gradient  # type: ignore[arg-type]

        def held_backward(backward: Partial, cotangents: Any) -> list[Any]:
            pairs = zip(wanted, backward(cotangents), strict=True)
            return [None if gradient is None else _map(place, flags, gradient) for flags, gradient in pairs]

        return result, Partial(held_backward, backward)

    return lambda *arguments: function(*arrays(arguments)), rule if isinstance(rule, str) else held_rule


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, Held))


def _held(leaf: Array | Held, terms: int) -> Array | Held:
    if isinstance(leaf, Held):
        return leaf
    # Two bfloat16 terms take one addition, which rounds no more than their float32 sum would.
    if terms > {jnp.dtype(jnp.bfloat16): 2, jnp.dtype(jnp.float16): 1}.get(leaf.dtype, math.inf):
        return Held(lax.stop_gradient(leaf), _tangent_holder(leaf))
    return leaf


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _copied_holder(copy: Callable[[Array], Array], holder: Array, like: Array) -> Array:
    """Only its tangent travels."""
    return jnp.zeros_like(like, jnp.float32)


@jax.custom_jvp
def _tangent_holder(array: Array) -> Array:
    return jnp.zeros_like(array, jnp.float32)


@jax.custom_jvp
def _with_tangent_of(array: Array, holder: Array) -> Array:
    return array


_copied_holder.defjvp(lambda copy, arrays, tangents: (_copied_holder(copy, *arrays), copy(tangents[0])))
_tangent_holder.defjvp(lambda arrays, tangents: (_tangent_holder(*arrays), tangents[0].astype(jnp.float32)))
_with_tangent_of.defjvp(lambda arrays, tangents: (arrays[0], tangents[1].astype(arrays[0].dtype)))
