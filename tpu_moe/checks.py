"""Checks of arguments. Each error names the argument, its value and the fix."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

FLOAT_DTYPES = tuple(jnp.dtype(name) for name in ("bfloat16", "float16", "float32"))
INT32_MAX = 2**31 - 1


def array(name: str, value: Any) -> Array:
    """`value` as a JAX array. A `ShapeDtypeStruct` passes too, for `explain` and for lowering."""
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return value  # type: ignore[return-value]
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"{name} is a {type(value).__name__}; pass a JAX or NumPy array of numbers"
        ) from error


def floats(name: str, value: Any) -> Array:
    value = array(name, value)
    dtype_in(f"{name}.dtype", value.dtype, FLOAT_DTYPES)
    return value


def integers(name: str, value: Any) -> Array:
    """An array of any integer dtype. Turn it into int32 with `as_int32`."""
    # JAX would drop the high bits, or refuse them.
    if type(value) is int:
        value = min(max(value, -INT32_MAX), INT32_MAX)
    elif isinstance(value, np.ndarray | np.integer) and value.dtype in (np.int64, np.uint64):
        value = value.clip(-INT32_MAX if value.dtype == np.int64 else 0, INT32_MAX)
    value = array(name, value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {value.dtype}; pass integers, such as {name}.astype(jnp.int32)")
    return value


def as_int32(value: Array) -> Array:
    """Saturates, so that an id that is out of range stays so."""
    if jnp.iinfo(value.dtype).max > INT32_MAX:
        value = jnp.clip(value, max(jnp.iinfo(value.dtype).min, -INT32_MAX), INT32_MAX)
    return value.astype(jnp.int32)


def mask(name: str, value: Any) -> Array:
    value = array(name, value)
    if value.dtype != jnp.bool_:
        raise TypeError(f"{name} has dtype {value.dtype}; pass booleans, such as {name} != 0")
    return value


def index(name: str, value: Any, *, at_least: int | None = None) -> Array:
    """An int32 scalar, from an int, a scalar or a `[1]` array."""
    if at_least is not None and isinstance(value, numbers.Integral) and int(value) < at_least:
        raise ValueError(f"{name} is {value}; pass {at_least} or more")
    value = integers(name, value)
    shape(name, value, (), (1,), meaning="one integer")
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.update(shape=(), dtype=jnp.int32)
    return as_int32(value).reshape(())


def count(name: str, value: Any, *, at_least: int = 1) -> int:
    """An int that sets a shape, and so cannot be traced."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; pass a Python int (under jit, make it a static argument)")
    if int(value) < at_least:
        raise ValueError(f"{name} is {value}; pass {at_least} or more")
    return int(value)


def number(name: str, value: Any) -> float:
    """A float that is compiled into the kernel, and so cannot be traced."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; pass a Python number (under jit, make it a static argument)")
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value}; pass a finite number")
    return float(value)


def shape(name: str, value: Any, *allowed: tuple[int, ...], meaning: str) -> None:
    if value.shape not in allowed:
        shapes = " or ".join(map(str, dict.fromkeys(allowed)))
        raise ValueError(f"{name} has shape {value.shape}; pass {meaning}, of shape {shapes}")


def axes(name: str, value: Any, meaning: str, least: int, most: int | None = None) -> None:
    if not least <= len(value.shape) <= (len(value.shape) if most is None else most):
        raise ValueError(f"{name} has shape {value.shape}; pass an array of shape {meaning}")


def one_of(name: str, value: Any, options: Collection[Any]) -> None:
    if not any(isinstance(value, type(option)) and value == option for option in options):
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, options))}")


def dtype_in(name: str, value: Any, options: Collection[DTypeLike]) -> np.dtype:
    allowed = list(dict.fromkeys(jnp.dtype(option) for option in options))
    try:
        value = jnp.dtype(value)
    except TypeError:
        value = repr(value)
    if not isinstance(value, np.dtype) or value not in allowed:
        raise TypeError(f"{name} is {value}; use {' or '.join(map(str, allowed))}")
    return value


def instance(name: str, value: Any, cls: type, fix: str) -> None:
    if not isinstance(value, cls):
        raise TypeError(f"{name} is a {type(value).__name__}; {fix}")


def replicated(name: str, tree: Any) -> None:
    for leaf in jax.tree.leaves(tree):
        if any(spec := jax.typeof(leaf).sharding.spec):
            raise ValueError(
                f"{name} is sharded as {spec}, but parallel is None; pass parallel=Parallel(mesh, ...)"
            )


def route_count(name: str, routes: int) -> None:
    if routes > INT32_MAX:
        raise ValueError(f"{name} holds {routes} routes, and rows are numbered in int32; split the batch")
