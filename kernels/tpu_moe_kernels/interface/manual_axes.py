"""Keeps `shard_map`'s record of which values vary over which mesh axes."""

from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def varying_axes(tree: Any) -> frozenset[Any]:
    """The manual mesh axes that any array of `tree` varies over. Empty outside `shard_map`."""
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def vary_like(tree: Tree, others: Any) -> Tree:
    """`tree`, marked as varying over every axis that `others` does. It costs nothing at run time."""
    axes = varying_axes(others)

    def mark(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(leaf), key=str))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree)
