"""Pytrees whose constructors check their arguments, and that `jax.export` can serialise.

JAX rebuilds a pytree around anything: tracers, shardings, None. Rebuilding therefore skips the constructor.
"""

import dataclasses
import importlib
import json
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Node = TypeVar("Node")


def assemble(cls: type[Node], **fields: Any) -> Node:
    """An instance of a frozen dataclass with exactly these fields."""
    node = object.__new__(cls)
    vars(node).update(fields)
    return node


def updated(node: Node, **changes: Any) -> Node:
    """`dataclasses.replace` that skips the constructor."""
    return assemble(type(node), **(vars(node) | changes))


def exportable(cls: type[Node]) -> type[Node]:
    """Lets `jax.export` serialise a pytree's static fields. They are written as JSON, so no code is read."""
    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"tpu_moe.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(_encode(static)).encode(),
        deserialize_auxdata=lambda data: _decode(json.loads(data)),
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _StandIn:
    """For a static value that is not data, such as a caller's activation. It equals that value."""

    description: str

    def __eq__(self, other: object) -> bool:
        return _describe(other) == self.description

    def __hash__(self) -> int:
        return hash(self.description)


def _describe(value: Any) -> str:
    if isinstance(value, _StandIn):
        return value.description
    return f"{value.__module__}.{value.__qualname__}" if hasattr(value, "__qualname__") else repr(value)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("tpu_moe", "tpu_moe_kernels") and "__main__" not in module


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if dataclasses.is_dataclass(value) and _is_ours(type(value).__module__) and type(value) is not _StandIn:
        fields = {name: _encode(field) for name, field in vars(value).items()}
        return {"module": type(value).__module__, "class": type(value).__name__, "fields": fields}
    return {"description": _describe(value)}


def _decode(data: Any) -> Any:
    match data:
        case list():
            return tuple(map(_decode, data))
        case {"dtype": name}:
            return jnp.dtype(name)
        case {"module": module, "class": name, "fields": fields} if _is_ours(module):
            cls = getattr(importlib.import_module(module), name)
            return assemble(cls, **{key: _decode(value) for key, value in fields.items()})
        case {"description": description}:
            return _StandIn(description)
    return data
