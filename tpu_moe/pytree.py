"""Pytrees whose constructors check their arguments.

JAX rebuilds a pytree around anything: tracers, shardings, None. Rebuilding therefore skips the constructor.
"""

import dataclasses
from typing import Any, TypeVar

import jax

Node = TypeVar("Node")


def assemble(cls: type[Node], **fields: Any) -> Node:
    """An instance of a frozen dataclass with exactly these fields."""
    node = object.__new__(cls)
    vars(node).update(fields)
    return node


def updated(node: Node, **changes: Any) -> Node:
    """`dataclasses.replace` that skips the constructor."""
    return assemble(type(node), **(vars(node) | changes))


def checked_pytree(cls: type[Node]) -> type[Node]:
    """Registers a dataclass that has a constructor of its own."""
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    children = [field.name for field in fields if not field.metadata.get("static")]
    static = [field.name for field in fields if field.metadata.get("static")]

    def flatten(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, name) for name in children], tuple(getattr(node, name) for name in static)

    def flatten_with_keys(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
        values, structure = flatten(node)
        return list(zip(map(jax.tree_util.GetAttrKey, children), values, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], values: Any) -> Node:
        return assemble(cls, **dict(zip(static + children, (*structure, *values), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls
