"""What each primitive without effects computes.

A rule takes an equation and returns a function of NumPy values. Those may have extra leading axes,
for the iterations of loops that run at once, so rules count axes from the end.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from tpu_moe_kernels.simulator.bits import bit_width, bitcast, from_bits, interleave, to_bits

Function = Callable[..., Any]

_WRAP = "((%s) + 0x80000000 & 0xFFFFFFFF) - 0x80000000"

# Pipelines are mostly index arithmetic, which runs many times faster on Python's own integers.
INT32_EXPRESSIONS = {
    "add": _WRAP % "{0} + {1}",
    "sub": _WRAP % "{0} - {1}",
    "mul": _WRAP % "{0} * {1}",
    "div": _WRAP % "int({0} / {1}) if {1} else -1",
    "rem": "{0} - {1} * int({0} / {1}) if {1} else {0}",
    "sign": "({0} > 0) - ({0} < 0)",
    "max": "{0} if {0} > {1} else {1}",
    "min": "{0} if {0} < {1} else {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}


def _is_integer(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.integer)


def _divide(x: Any, y: Any) -> Any:
    if x.dtype.kind not in "iu":
        return x / y
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _remainder(x: Any, y: Any) -> Any:
    return np.where(y == 0, x, np.fmod(x, y)) if x.dtype.kind in "iu" else np.fmod(x, y)


def _shift_right(kind: str) -> Function:
    return lambda x, y: (x.view(f"{kind}{x.itemsize}") >> y.view(f"{kind}{x.itemsize}")).view(x.dtype)


def _select(which: Any, *cases: Any) -> Any:
    return np.where(which, cases[1], cases[0]) if len(cases) == 2 else np.choose(which, cases, mode="clip")


ELEMENTWISE: dict[str, Function] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "div": _divide,
    "eq": np.equal,
    "exp": np.exp,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "log": np.log,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rem": _remainder,
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "select_n": _select,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": _shift_right("i"),
    "shift_right_logical": _shift_right("u"),
    "sign": np.sign,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
    "xor": np.bitwise_xor,
}


def _rank(eqn: Any) -> int:
    return eqn.invars[0].aval.ndim


def _result(eqn: Any) -> Any:
    return eqn.outvars[0].aval


def _convert(eqn: Any) -> Function:
    dtype = _result(eqn).dtype
    if _is_integer(dtype) and jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.floating):
        limits = jnp.iinfo(dtype)
        return lambda x: np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max).astype(dtype)
    return lambda x: x.astype(dtype)


def _reshape(eqn: Any) -> Function:
    rank, shape = _rank(eqn), _result(eqn).shape
    return lambda x: x.reshape(x.shape[: x.ndim - rank] + shape)


def _broadcast(eqn: Any) -> Function:
    rank, shape = _rank(eqn), _result(eqn).shape
    kept = eqn.params["broadcast_dimensions"]
    spread = (..., *(slice(None) if axis in kept else None for axis in range(len(shape))))

    def broadcast(x: Any) -> Any:
        result = np.empty(x.shape[: x.ndim - rank] + shape, x.dtype)
        result[...] = x[spread]
        return result

    return broadcast


def _slice(eqn: Any) -> Function:
    strides = eqn.params["strides"] or (1,) * _rank(eqn)
    key = (..., *map(slice, eqn.params["start_indices"], eqn.params["limit_indices"], strides))
    return lambda x: x[key]


def _concatenate(eqn: Any) -> Function:
    rank = _rank(eqn)

    def concatenate(*parts: Any) -> Any:
        leading = np.broadcast_shapes(*(part.shape[:-rank] for part in parts))
        whole = [np.broadcast_to(part, leading + part.shape[-rank:]) for part in parts]
        return np.concatenate(whole, eqn.params["dimension"] - rank)

    return concatenate


def _stack(eqn: Any) -> Function:
    return lambda *parts: np.stack(np.broadcast_arrays(*parts), eqn.params["axis"] - _rank(eqn) - 1)


def _transpose(eqn: Any) -> Function:
    rank = _rank(eqn)
    return lambda x: np.moveaxis(x, [axis - rank for axis in eqn.params["permutation"]], range(-rank, 0))


def _iota(eqn: Any) -> Function:
    values = np.indices(_result(eqn).shape)[eqn.params["dimension"]].astype(_result(eqn).dtype)
    return lambda: values


def _reduce(operation: np.ufunc, eqn: Any) -> Function:
    axes = tuple(axis - _rank(eqn) for axis in eqn.params["axes"])
    return lambda x: operation.reduce(x, axes, x.dtype)


def _scan(operation: np.ufunc, eqn: Any) -> Function:
    axis = eqn.params["axis"] - _rank(eqn)
    order = np.flip if eqn.params["reverse"] else lambda x, _: x
    return lambda x: order(operation.accumulate(order(x, axis), axis, x.dtype), axis)


def _masked_cumsum(x: Any, mask: Any) -> Any:
    return np.cumsum(np.where(mask, x, 0), -1, x.dtype)


def _masked_extreme(operation: np.ufunc, x: Any, mask: Any) -> Any:
    """Lanes before the first valid one pass through."""
    x, mask = np.broadcast_arrays(x, mask)
    first = np.take_along_axis(x, mask.argmax(-1, keepdims=True), -1)
    running = operation.accumulate(np.where(mask, x, first), -1)
    return np.where(np.logical_or.accumulate(mask, -1), running, x)


def _scan_count(x: Any, mask: Any) -> tuple[Any, Any]:
    same = (x[..., :, None] == x[..., None, :]) & mask[..., None, :]
    return np.tril(same).sum(-1, np.int32), mask & ~np.triu(same, 1).any(-1)


def _sorted_by_first(arrays: Any, descending: bool = False, mask: Any = True) -> list[Any]:
    *arrays, mask = np.broadcast_arrays(*arrays, mask)
    keys = arrays[0].astype(np.float64)
    order = np.lexsort((np.where(mask, -keys if descending else keys, 0), ~mask))
    return [np.take_along_axis(array, order, -1) for array in arrays]


def _masked_sort(eqn: Any) -> Function:
    return lambda *arrays: _sorted_by_first(arrays, eqn.params["descending"], *arrays[2:])


def _across_lanes(summary: Function, eqn: Any) -> Function:
    return lambda mask: np.repeat(summary(mask)[..., None].astype(np.int32), _result(eqn).shape[0], -1)


def _first_set(mask: Any) -> Any:
    return (~np.logical_or.accumulate(mask, -1)).sum(-1)


def _take_along_axis(eqn: Any) -> Function:
    rank, [axis] = _rank(eqn), eqn.params["dimension_numbers"].collapsed_slice_dims

    def take(x: Any, indices: Any) -> Any:
        indices = indices[..., 0] % x.shape[axis - rank]
        ndim = max(x.ndim, indices.ndim)
        return np.take_along_axis(np.array(x, ndmin=ndim), np.array(indices, ndmin=ndim), axis - rank)

    return take


def _split(eqn: Any) -> Function:
    return lambda x: np.split(x, np.cumsum(eqn.params["sizes"])[:-1], eqn.params["axis"] - _rank(eqn))


def _bitcast(eqn: Any) -> Function:
    # pltpu.bitcast, whose parameter is `ty`, joins rows unless told otherwise; plsc.bitcast joins columns.
    axis = eqn.params.get("dim", -2 if "ty" in eqn.params else -1)
    return functools.partial(bitcast, dtype=_result(eqn).dtype, axis=axis if axis < 0 else axis - _rank(eqn))


def _bitcast_convert(eqn: Any) -> Function:
    dtype, added_axes = _result(eqn).dtype, _result(eqn).ndim - _rank(eqn)
    if added_axes > 0:
        return lambda x: bitcast(x[..., None], dtype, -1)
    return lambda x: bitcast(x, dtype, -1)[..., 0] if added_axes else x.view(dtype)


def _pack(eqn: Any) -> Function:
    dtype = _result(eqn).dtype
    if _result(eqn).ndim == 1:
        return lambda *pair: interleave(list(pair), -1).astype(dtype)
    return lambda *pair: np.stack(np.broadcast_arrays(*pair), -1).astype(dtype)


def _unpack(eqn: Any) -> Function:
    halves = (slice(0, None, 2), slice(1, None, 2)) if _rank(eqn) == 1 else (0, 1)
    return lambda x: [x[..., half].astype(_result(eqn).dtype) for half in halves]


def _pack_elementwise(eqn: Any) -> Function:
    dtype = np.dtype(eqn.params["packed_dtype"])

    def pack(*parts: Any) -> Any:
        shifted = (to_bits(part.astype(dtype)) << i * bit_width(dtype) for i, part in enumerate(parts))
        return from_bits(functools.reduce(np.bitwise_or, shifted), _result(eqn).dtype)

    return pack


def _unpack_elementwise(eqn: Any) -> Function:
    dtype = np.dtype(eqn.params["packed_dtype"])
    shift = eqn.params["index"] * bit_width(dtype)
    return lambda x: from_bits(to_bits(x) >> shift, dtype).astype(_result(eqn).dtype)


def _always(function: Function) -> Callable[[Any], Function]:
    return lambda eqn: function


RULES: dict[str, Callable[[Any], Function]] = {
    **{name: _always(function) for name, function in ELEMENTWISE.items()},
    "all_reduce_ffs": functools.partial(_across_lanes, _first_set),
    "all_reduce_population_count": functools.partial(_across_lanes, lambda mask: mask.sum(-1)),
    "bitcast": _bitcast,
    "bitcast_convert_type": _bitcast_convert,
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "convert_element_type": _convert,
    "cummax": functools.partial(_scan, np.maximum),
    "cummin": functools.partial(_scan, np.minimum),
    "cumsum": functools.partial(_scan, np.add),
    "gather": _take_along_axis,
    "integer_pow": lambda eqn: lambda x: (x ** eqn.params["y"]).astype(x.dtype),
    "iota": _iota,
    "masked_cummax": _always(functools.partial(_masked_extreme, np.maximum)),
    "masked_cummin": _always(functools.partial(_masked_extreme, np.minimum)),
    "masked_cumsum": _always(_masked_cumsum),
    "masked_sort": _masked_sort,
    "pack": _pack,
    "pack_elementwise": _pack_elementwise,
    "reduce_and": functools.partial(_reduce, np.bitwise_and),
    "reduce_max": functools.partial(_reduce, np.maximum),
    "reduce_min": functools.partial(_reduce, np.minimum),
    "reduce_or": functools.partial(_reduce, np.bitwise_or),
    "reduce_sum": functools.partial(_reduce, np.add),
    "reshape": _reshape,
    "rev": lambda eqn: lambda x: np.flip(x, tuple(axis - _rank(eqn) for axis in eqn.params["dimensions"])),
    "scan_count": _always(_scan_count),
    "slice": _slice,
    "sort": _always(lambda *arrays: _sorted_by_first(arrays)),
    "split": _split,
    "squeeze": _reshape,
    "stack": _stack,
    "transpose": _transpose,
    "unique": _always(_scan_count),
    "unpack": _unpack,
    "unpack_elementwise": _unpack_elementwise,
    "unstack": lambda eqn: lambda x: np.moveaxis(x, eqn.params["axis"] - _rank(eqn), 0),
}

# These rename bits and move none, so they count as no instruction.
FREE = frozenset({"bitcast", "bitcast_convert_type", "reshape", "squeeze"})


def _is_take_along_axis(eqn: Any) -> bool:
    numbers = eqn.params["dimension_numbers"]
    one_axis = not numbers.offset_dims and len(numbers.collapsed_slice_dims) == 1
    return one_axis and _result(eqn).ndim == _rank(eqn) == len(numbers.operand_batching_dims) + 1


def rule_for(eqn: Any) -> Callable[[Any], Function] | None:
    """The rule for `eqn`, unless it has effects or takes a form that SparseCores do not have."""
    name, params = eqn.primitive.name, eqn.params
    if eqn.effects or name not in RULES:
        return None
    if name == "gather" and not _is_take_along_axis(eqn):
        return None
    if name == "sort" and (params["num_keys"], _rank(eqn)) != (1, 1):
        return None
    return None if name == "reshape" and params["dimensions"] is not None else RULES[name]
